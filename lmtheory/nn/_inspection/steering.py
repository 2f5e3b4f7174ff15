"""Moving the residual stream until a probe reads another belief."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ..._arguments.limits import choice, count, require
from ..._arguments.parameters import as_laws, lawful
from ..._arguments.tables import on_device
from ..._execution.compiling import compiled
from ..._interface.process import count_beliefs
from ..._interface.wrapped import bare
from ..._language.factors import showing
from ..._language.language import Language
from ..._predictors.parts import in_parts
from ..._predictors.predictor import relative_entropy
from ..._tasks.product import ProductTasks
from ..._text.tokens import PAD, lengths
from ..._text.vocabulary import Text
from ...extend import Request, Solver, Steps
from .._models.model import AbstractModel, require_model, streams, texts_at_once
from .._models.sites import AnyLength
from .._training.data import same_vocabulary
from .editing import edited
from .probe import Probe


class Steering(NamedTuple):
    """Mean KL divergences, in nats, from the exact reader's prediction for the wanted belief."""

    before: float
    """To the model as it is."""
    steered: float
    """To the model with its stream moved, so that the probe reads the wanted belief."""
    control: float
    """To the model with its stream moved as far, along random directions."""
    floor: float
    """To the model on the text that really leads to that belief."""


def steer(
    model: AbstractModel,
    language: Language,
    probe: Probe,
    tokens: Text,
    *,
    depth: int = -1,
    factor: int | None = None,
    move: Literal["shortest", "likeliest"] = "likeliest",
    seed: int = 0,
) -> Steering:
    """Test whether a model uses the belief that a probe reads, by changing it.

    Each text is paired with another. At its last position, the residual stream is moved until the
    probe reads the other's belief. If the model uses what the probe reads, it now predicts what
    the exact reader does after the other text. Call it outside `jit`.

    Args:
        model: The model.
        language: The language whose beliefs were probed.
        probe: Fitted from `model.activations(texts)[:, depth]` to `language.beliefs(texts)`.
        tokens: Texts `[num, time]`, best not those of the fit. Those that have ended, as with
            `eos`, have no next token to predict and are left out.
        depth: Which of the `activations` to move.
        factor: In a product, the factor whose beliefs the probe reads. Only that factor's belief is
            then taken from the other text, and the texts must have one length. In a chained
            product no text leads to the result, so the `floor` is NaN.
        move: Many moves change the probe's reading alike. "shortest" goes along the probe's own
            weights, which can point where the stream hardly varies. "likeliest" goes along the
            directions in which the stream varies with that reading.
        seed: Fixes the pairs and the random directions.

    Returns:
        The divergence before and after the move, beside a control and the best to hope for.
    """
    require_model(model)
    require(probe, Probe, "probe")
    require(language, Language, "language")
    choice(move, "move", "shortest", "likeliest")
    ids = np.asarray(same_vocabulary(language, model.vocab_size).encode(tokens))
    if ids.ndim != 2 or len(ids) < 2:
        raise ValueError(
            f"tokens must be two or more texts, [num, time], but has shape {ids.shape}."
        )
    if count(depth, "depth", -model.depth - 1) > model.depth:
        raise ValueError(f"depth is {depth}, and the model's streams run from 0 to {model.depth}.")
    family = language.tasks if factor is None else showing(language.tasks, factor)[0]
    try:
        count_beliefs(family)
    except TypeError as error:
        raise TypeError(f"steer needs a probe of language.beliefs. {error}") from None
    at_once = texts_at_once(model, ids.shape[1], language.execution)

    def last_rows(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
        def read(part: np.ndarray) -> np.ndarray:
            return np.asarray(function(*(x[part] for x in arrays)))[:, -1].astype(np.float64)

        return in_parts(read, len(arrays[0]), at_once)

    log_p = last_rows(language.next_log_probs, ids)
    going_on = (log_p > -np.inf).any(axis=1)
    if going_on.sum() < 2:
        raise ValueError(
            f"{np.sum(~going_on)} of the {len(ids)} texts have ended, and steering needs two with "
            "a next token. Pass shorter texts."
        )
    ids, log_p = ids[going_on], log_p[going_on]
    beliefs = last_rows(partial(language.beliefs, factor=factor), ids).reshape(len(ids), -1)
    if probe.weights.shape != (model.width, beliefs.shape[1]):
        raise ValueError(
            f"The probe maps {probe.weights.shape}, but this model's width and this language's "
            f"beliefs are {model.width, beliefs.shape[1]}. "
            "For the probe of one factor, pass factor=."
        )
    rng = np.random.default_rng(count(seed, "seed"))
    order = rng.permutation(len(ids))
    # One cycle through all the texts, so that none is paired with itself.
    other = np.roll(order, 1)[np.argsort(order)]
    last, covariance = _stream(model, np.split(ids, range(at_once, len(ids), at_once)), depth)
    read = last @ probe.weights + probe.bias
    # Factors of one size give probes of one shape, so only a bad reading shows a mix-up.
    misses = np.square(beliefs - read).mean() > beliefs.var(axis=0).mean() > 0
    if factor is not None and misses and probe.r2 > 0.5 and len(ids) >= 64:
        raise ValueError(
            f"The probe reads factor {factor} worse than a constant does. Was it fitted to another "
            "factor, or at another depth?"
        )
    wanted = beliefs[other] - read
    directions = covariance @ probe.weights if move == "likeliest" else probe.weights
    # Beliefs sum to 1, so the probe has a direction fewer than it has columns.
    shift = wanted @ np.linalg.pinv(directions.T @ probe.weights, rcond=1e-8) @ directions.T
    # A direction for each text. Under one rotation for all, the control would hang on its luck.
    aside = rng.normal(size=shift.shape)
    aside *= (np.linalg.norm(shift, axis=1) / np.linalg.norm(aside, axis=1))[:, None]

    def moved(ids: np.ndarray, shift: np.ndarray) -> Any:
        is_last = (np.arange(ids.shape[1] + 1) == lengths(ids)[:, None])[..., None]
        added = on_device((is_last * shift[:, None]).astype(model.embedding.dtype))
        edit = AnyLength(jax.tree_util.Partial(jnp.add, added))
        return edited(model, {streams(model)[depth]: edit}).next_log_probs(ids)

    plain, *others = (last_rows(moved, ids, x) for x in (0 * shift, shift, aside))
    log_p, floor = log_p[other], plain[other]
    product = None if factor is None else _product(language, ids)
    if product and factor is not None and product.chained:
        log_p = np.asarray(_swapped(product, language.log_prior, ids, other, factor), np.float64)
        floor = None
    elif product and factor is not None:
        # A token's digits are its factors' tokens. Swapping one digit gives a text with that
        # belief.
        own = np.asarray(product.split(ids))[..., factor]
        place = math.prod(x.vocab_size for x in product.families[factor + 1 :])
        spliced = ids + np.where(ids == PAD, 0, (own[other] - own) * place)
        log_p = last_rows(language.next_log_probs, spliced)
        floor = last_rows(moved, spliced, 0 * shift)
    laws = plain, *others, floor
    return Steering(
        *(np.nan if x is None else float(relative_entropy(log_p, x).mean()) for x in laws)
    )


def _product(language: Language, ids: np.ndarray) -> ProductTasks:
    if not isinstance(tasks := bare(language.tasks), ProductTasks) or np.ptp(lengths(ids)):
        raise ValueError("factor= needs ProductTasks with no delimiter, and texts of one length.")
    return tasks


@compiled
def _swapped(tasks: ProductTasks, log_prior: Any, ids: Any, other: Any, factor: int) -> Any:
    """A chain's next law, with one factor's state from the other text. The first has the tasks."""
    sized = lawful(tasks.sized_for(ids.shape[1] + 1))
    sums, states, *_ = Solver(sized).solve(Request("states", Steps.of_tokens(ids)))
    states = list(states)
    states[factor] = jax.tree.map(lambda x: x[other], states[factor])
    log_joint = (sums.value[other] if factor == 0 else sums.value) + as_laws(log_prior)[None]
    return jax.vmap(sized.next_law)(tuple(states), None).mixed(log_joint).log_probs


def _stream(
    model: AbstractModel, parts: list[Int[np.ndarray, "_ time"]], depth: int
) -> tuple[Float[np.ndarray, "text width"], Float[np.ndarray, "width width"]]:
    """The stream at each text's end, and its covariance over the rows that follow a token."""
    last, moments = [], np.zeros((model.width + 1, model.width + 1))
    for ids in parts:
        stream = np.asarray(model.activations(ids))[:, depth]
        last.append(stream[:, -1].astype(np.float64))
        rows = stream[:, 1:][ids != PAD].astype(np.float64)
        rows = np.pad(rows, [(0, 0), (0, 1)], constant_values=1)  # It sums and counts the rows too.
        moments += rows.T @ rows
    moments /= max(moments[-1, -1], 1)
    return np.concatenate(last), moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
