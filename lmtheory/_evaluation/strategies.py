"""Which of several algorithms a model follows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .._arguments.tables import is_traced
from .._language.language import Language, TaskIds
from .._language.masks import Where, counted_rows, require_counted
from .._predictors.predictor import Predictor, kl, mass_outside, predictions
from .._statistics import simplex
from .._statistics.intervals import with_intervals
from .._text.columns import Columns, combine
from .._text.labelled import require_same_tokens
from .._text.tokens import Tokens, as_batch, as_tokens
from .._text.vocabulary import Text


class StrategyWeights(NamedTuple):
    """The mixture of strategies that is nearest to a model."""

    weights: dict[str, float]
    """They sum to 1."""
    kl: float
    """The mean KL(model || mixture) that is left, in nats. If it is large, no strategy fits."""
    low: dict[str, float]
    """With `high`, a 95% interval for each weight, over the texts. NaN for fewer than 16."""
    high: dict[str, float]
    outside: float | None = None
    """The mean probability that a pretrained model gave to tokens that are not the language's. The
    fit is to what is left, scaled up, and means little if this is large. For others it is None."""


def kl_curves(
    reference: Predictor,
    predictors: Mapping[str, Predictor],
    tokens: Text,
    *,
    where: Where = None,
    task: TaskIds | None = None,
    confidence: float = 0.95,
) -> Columns:
    """How far each predictor is from a reference as the context grows. Call it outside `jit`.

    Args:
        reference: Usually a language, which stands for its Bayes reader.
        predictors: Each by a name.
        tokens: Texts to average over, which may differ in length.
        where: Which tokens count, as in `kl`. A position where none does has no row.
        task: The task to tell the reference, or one for each text, as in `kl`.
        confidence: The level of the intervals.

    Returns:
        A table with the columns `predictor`, `position` (the tokens read), `kl` in nats, `kl_low`
        and `kl_high`. `lt.plot.curves(table, "kl", x="position", by="predictor")` draws it.
        The ends are NaN at a position that fewer than 16 texts reach. With a pretrained model
        there is also `outside`, its mean probability of tokens that are not the language's.

    Example:
        ```python
        pool = lt.zoo.markov_pool(4, 3)
        tokens = pool.sample(jax.random.key(0), 64, 32).tokens
        table = lt.kl_curves(pool, {"counting": lt.DirichletPredictor(3, 1, 1.0)}, tokens)
        print(list(table))
        # ['predictor', 'position', 'kl', 'kl_low', 'kl_high']
        ```
    """
    (ids, language), tables = _texts(reference, named(predictors), tokens), {}
    # Any of the predictors may be the one that knows the layout, so the mask is found once.
    mask = require_counted(where, ids, language)
    options: Any = {"where": None if where is None else lambda _: mask, "task": task}
    found = {name: kl(reference, x, ids, **options) for name, x in predictors.items()}
    for name, divergence in found.items():
        divergence = jax.tree.map(lambda x: np.asarray(x).reshape(-1, x.shape[-1]), divergence)
        kept = divergence.mask.any(axis=0)
        nats, counts = divergence.nats.T[kept], divergence.mask.T[kept]
        tables[name] = {"position": np.flatnonzero(kept)}
        tables[name] |= with_intervals("kl", nats, confidence, counts)
        if any(each.outside is not None for each in found.values()):
            outside = 0.0 if divergence.outside is None else divergence.outside
            outside = np.broadcast_to(outside, divergence.mask.shape).T[kept]
            tables[name]["outside"] = outside.mean(axis=1, dtype=np.float64, where=counts)
    return combine("predictor", tables)


def strategy_weights(
    model: Predictor, predictors: Mapping[str, Predictor], tokens: Text, *, where: Where = None
) -> StrategyWeights:
    """Explain a model's predictions as a mixture of known strategies (Park et al., 2025).

    The weights minimise the mean of KL(model || sum of weight * predictor) over every position of
    the texts. If some strategies agree so well that their weights could be swapped, their intervals
    run from 0 to all that they share, and a warning names them. Call it outside `jit`.

    Args:
        model: The predictor to explain.
        predictors: The strategies, each by a name, such as `zoo.markov_readers(pool)`.
        tokens: Texts, which may differ in length.
        where: Which tokens count, as in `kl`.

    Returns:
        The weights with their intervals, and the divergence that they leave unexplained.

    Example:
        ```python
        pool = lt.zoo.markov_pool(4, 3)
        tokens = pool.sample(jax.random.key(0), 64, 32).tokens
        fit = lt.strategy_weights(pool, lt.zoo.markov_readers(pool), tokens)
        print(round(fit.weights["bigram retrieval"], 3))
        # 1.0
        ```
    """
    ids, language = _texts(model, named(predictors), tokens)
    real = counted_rows(where, ids, language).reshape(-1, ids.shape[-1] + 1)
    ids = ids.reshape(len(real), ids.shape[-1])
    log_p = np.asarray(predictions(model, ids, None, throw=True), np.float64)
    cells = np.asarray(real)[..., None] & (np.exp(log_p) > 0)
    if np.isnan(log_p[real]).any() or not cells.any():
        raise ValueError("The model's predictions hold NaN, or give no token any probability.")
    each = {}
    for name, predictor in predictors.items():
        require_same_tokens(model, predictor, "the model", repr(name))
        log_q = np.asarray(predictions(predictor, ids, log_p.shape[-1]), np.float64)[cells]
        if np.isnan(log_q).any() and not isinstance(predictor, Language):
            raise ValueError(f"The predictions of {name!r} hold NaN.")
        each[name] = np.where(np.isnan(log_q), -np.inf, log_q)  # It had ruled the text out.
    found = nearest_mixture(log_p, cells, each, "token", "a DirichletPredictor")
    if (outside := mass_outside(ids, model, *predictors.values())) is None:
        return found
    return found._replace(outside=float(outside[cells.any(axis=2)].mean(dtype=np.float64)))


def nearest_mixture(
    log_p: Float[np.ndarray, "text row outcome"],
    cells: Bool[np.ndarray, "text row outcome"],
    rules: Mapping[str, Float[np.ndarray, " cell"]],
    outcome: str,
    example: str,
) -> StrategyWeights:
    """`rules` has the log-probabilities of the cells that count. The two words are for an error."""
    each = np.array(list(rules.values()))
    top = np.max(each, axis=0)
    if np.isneginf(top).any():
        raise ValueError(
            f"Every strategy rules out a {outcome} that the model allows, so each mixture is "
            f"infinitely far from it. Add one that allows all {outcome}s, such as {example}."
        )
    # Each cell is scaled by its best strategy, so no mixture underflows. `starts` cuts the cells
    # into texts, which are the independent samples.
    q, starts = np.exp(each - top), np.unique(np.nonzero(cells)[0], return_index=True)[1]
    p, log_ratio = np.exp(log_p[cells]) / cells.any(axis=2).sum(), log_p[cells] - top

    def loss(weights: np.ndarray) -> float:
        with np.errstate(divide="ignore"):
            return float(p @ (log_ratio - np.log(weights @ q)))

    def local(weights: np.ndarray) -> simplex.Local:
        ratios = q / (weights @ q)
        # The 1 is the same for every strategy, so it changes nothing on the simplex. It keeps the
        # slopes near 0 at the optimum.
        slopes = np.add.reduceat(p * (1 - ratios), starts, axis=1).T
        parts = np.split(ratios * np.sqrt(p), starts[1:], axis=1)
        return simplex.Local(slopes, np.array([part @ part.T for part in parts]))

    weights, value, low, high = simplex.fit(list(rules), loss, local)
    return StrategyWeights(weights, max(value, 0.0), low, high)


def named(predictors: Any) -> list[Any]:
    if not isinstance(predictors, Mapping) or not predictors:
        raise TypeError('predictors must be a dict with at least one entry: {"name": predictor}.')
    return list(predictors.values())


def _texts(first: Any, others: list[Any], tokens: Text) -> tuple[np.ndarray, Language | None]:
    language = next((x for x in (first, *others) if isinstance(x, Language)), None)
    ids = as_tokens(as_batch(tokens), 2**31 - 1) if language is None else language.encode(tokens)
    refusal = "This returns numbers on the host. Call it outside jit, or use lt.kl."
    return on_host(ids, (first, others), refusal), language


def on_host(ids: Tokens, predictors: Any, refusal: str) -> np.ndarray:
    """Texts to average over with NumPy, which can read nothing that is traced."""
    if is_traced((ids, predictors)):
        raise TypeError(refusal)
    if 0 in ids.shape[:-1]:
        raise ValueError("There are no texts to average over.")
    return np.asarray(ids)
