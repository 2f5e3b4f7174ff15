"""Population risk, empirical risk, and the largest gap between them.

A hypothesis G is a table `[c1, ..., cn, token]`, and a class is a stack of them. `risk` defines the
losses.
"""

from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .._arguments.limits import check_size, choice, count, require
from .._arguments.tables import Table, TableLike, as_table, namespace, normalized
from .._numerics.logspace import HIGHEST, float_dtype
from .._predictors.predictor import Predictor, predictions
from .._text.axes import aligned, rank_of
from .._text.labelled import by_name, require_same_tokens
from ._fitting import all_contexts, check_table
from ._shift import MAX_ENTRIES
from ._source import Source, Start
from ._windows import Windows, as_windows, frequencies

Loss: TypeAlias = Literal["brier", "shifted", "distance"]


def risk(
    source: Source,
    hypotheses: TableLike | Any,
    n: int | None = None,
    *,
    loss: Loss = "brier",
    start: Start = None,
) -> Float[Table, " *class"]:
    """er(f, g): the exact expected loss under the stationary law.

    The three losses of a hypothesis's law G have the same minimisers.

    - "brier" is |G - the next token as a unit vector|^2.
    - "distance" is |F - G|^2, where F is the source's own law. It is the paper's first form.
    - "shifted" is |G|^2 - 2 G(next token), which needs only the text. It is from Observation 2 of
      Snoeck (2025).

    Args:
        source: The target.
        hypotheses: A table `[c1, ..., cn, token]` or a stack of them. Or a model: a `Predictor`,
            or a function from n ids to logits.
        n: The context length, which is needed for a stack or a model.
        loss: "brier", "shifted" or "distance". With two tokens, the last two compare only the
            probability of token 1, as the paper does. So "distance" is then half of |F - G|^2.
        start: As for `Source.stationary`.

    Returns:
        One number for each hypothesis.
    """
    require(source, Source, "source")
    inferred = n is None
    tables, n = as_hypotheses(hypotheses, n, source)
    if inferred and n > source.order:
        raise ValueError(
            f"hypotheses could be a stack, or one table with a context of {n}, so pass n."
        )
    law = source.window_law(n + 1, start).reshape(-1, source.vocab_size)
    if choice(loss, "loss", "brier", "shifted", "distance") != "distance":
        return expected(law, losses(tables, loss))
    return _distance(source.window_law(max(n, source.order), start).ravel(), source, tables)


def empirical_risk(
    windows: Windows,
    hypotheses: TableLike | Any,
    n: int | None = None,
    *,
    loss: Loss = "brier",
    source: Source | None = None,
) -> Float[Table, " *batch_then_class"]:
    """The mean loss over windows `[..., window, token]`, for each text and each hypothesis.

    A hypothesis reads the last n tokens of a window's context, by default all. The loss "distance"
    needs the `source`, and windows that hold its whole context.

    Args:
        windows: From `windows`: `[..., window, token]`.
        hypotheses: A table `[c1, ..., cn, token]` or a model, or a stack of tables.
        n: The tokens of context that a predictor reads.
        loss: "brier", "distance" or "shifted".
        source: The source of the text.

    Returns:
        One number for each text and hypothesis.
    """
    tokens = as_windows(windows)
    context = tokens.shape[-1] - 1
    tables, n = as_hypotheses(hypotheses, context if n is None else n, source)
    if n > context:
        raise ValueError(f"n is {n}, but the windows have a context of {context} tokens.")
    if choice(loss, "loss", "brier", "shifted", "distance") != "distance":
        return expected(
            frequencies(tokens[..., context - n :], tables.shape[-1]), losses(tables, loss)
        )
    if source is None or source.order > context:
        raise ValueError("The loss 'distance' needs source=, and windows with its whole context.")
    needed = tokens[..., context - max(n, source.order) :]
    return _distance(frequencies(needed, source.vocab_size).sum(axis=-1), source, tables)


def largest_deviation(
    source: Source,
    windows: Windows,
    hypotheses: TableLike | None = None,
    *,
    loss: Literal["brier", "shifted"] = "brier",
    start: Start = None,
) -> Float[Table, " *batch"]:
    """The most that any hypothesis's loss on a text differs from its true risk.

    This is what uniform convergence bounds.

    The supremum is over a stack of tables, or by default, exactly, over all tables.

    Args:
        source: The source of the text.
        windows: From `windows`: `[..., window, token]`.
        hypotheses: A table `[c1, ..., cn, token]` or a model, or a stack of tables.
        loss: "brier" or "shifted".
        start: The law of the first context, or one context. It is needed where the chain has
            several recurrent classes.

    Returns:
        One number for each text.
    """
    require(source, Source, "source")
    tokens, size = as_windows(windows), source.vocab_size
    choice(loss, "loss", "brier", "shifted")
    seen = frequencies(tokens, size)
    law = source.window_law(tokens.shape[-1], start).reshape((1,) * (seen.ndim - 2) + (-1, size))
    # Both risks are linear in the law of the windows, so only the difference of the two laws
    # matters.
    gaps = seen - law.astype(seen.dtype)
    xp = namespace(gaps, hypotheses)
    if hypotheses is not None:
        tables, _ = as_hypotheses(hypotheses, tokens.shape[-1] - 1, source)
        return xp.abs(expected(gaps, losses(tables.reshape(-1, *gaps.shape[-2:]), loss))).max(-1)
    # Each context adds a |G|^2 - 2 gaps . G, which is extreme at a vertex or nearest to gaps / a.
    total = gaps.sum(axis=-1, keepdims=True)
    nearest = _onto_simplex(gaps / xp.where(total == 0, 1.0, total))
    inside = (gaps * losses(nearest, loss)).sum(axis=-1, keepdims=True)
    vertices = _contract("...y,vy->...v", gaps, losses(np.eye(size), loss))
    candidates = xp.concatenate([inside, vertices], axis=-1)
    return xp.maximum(candidates.max(axis=-1).sum(axis=-1), -candidates.min(axis=-1).sum(axis=-1))


def as_hypotheses(
    hypotheses: Any, n: int | None, source: Source | None
) -> tuple[Float[Table, "*class context token"], int]:
    """Tables with their contexts on one axis, and n."""
    require_same_tokens(source, hypotheses, "the source", "the model")
    if isinstance(hypotheses, Predictor) or callable(hypotheses):
        if n is None:
            raise ValueError("A model does not fix its context length, so pass n.")
        size = model_laws(hypotheses, np.zeros((1, count(n, "n")), np.int32)).shape[-1]
        check_table(size, n, "Lower n.")
        hypotheses = model_laws(hypotheses, all_contexts(size, n)).reshape((size,) * (n + 1))
    inferred = n is None
    n = max(rank_of(hypotheses) - 1, 0) if inferred else count(n, "n")
    if source is None:  # The ids are then those of the first table with labels.
        kinds = [None] * (rank_of(hypotheses) - n - 1) + ["token"] * (n + 1)
        (hypotheses,), _ = aligned({"hypotheses": (hypotheses, kinds)})
    else:
        names = source.vocabulary
        hypotheses = by_name(hypotheses, names, len(names), "token", "hypotheses", n + 1)
    tables = as_table(hypotheses, "hypotheses")
    size = source.vocab_size if source else (tables.shape[-1] if tables.ndim else 0)
    if tables.ndim <= n or tables.shape[-n - 1 :] != (size,) * (n + 1):
        raise ValueError(
            f"With a context of {n} and {size} tokens, hypotheses must end in {n + 1} axes of size "
            f"{size}, but has shape {tables.shape}."
            + (" For a stack of tables, pass n." if inferred else "")
        )
    tables = normalized(tables, "hypotheses")
    return tables.reshape(*tables.shape[: -n - 1], -1, size), n


def model_laws(model: Any, contexts: np.ndarray) -> Float[Table, "context token"]:
    if isinstance(model, Predictor):
        log_probs = predictions(model, contexts, None)[:, -1]
        return namespace(log_probs).exp(log_probs)
    return jax.nn.softmax(jax.vmap(model)(jnp.asarray(contexts)).astype(float_dtype()))


def losses(tables: Float[Table, "*rest token"], loss: str) -> Float[Table, "*rest token"]:
    """The loss of each law if each token follows."""
    xp, scored = namespace(tables), _scored(tables) if loss == "shifted" else tables
    # A token that is not scored, which is token 0 in the paper's form, has no linear term.
    linear = xp.concatenate([xp.zeros_like(tables[..., scored.shape[-1] :]), scored], axis=-1)
    return (scored**2).sum(axis=-1, keepdims=True) - 2 * linear + float(loss == "brier")


def expected(
    weights: Float[Table, "*batch context token"], values: Float[Table, "*class context token"]
) -> Float[Table, " *batch_then_class"]:
    shape = weights.shape[:-2] + values.shape[:-2]
    check_size(shape, "The risks", "Pass fewer texts or hypotheses at a time.", MAX_ENTRIES)
    flat = (x.reshape(-1, x.shape[-2] * x.shape[-1]) for x in (weights, values))
    return _contract("bw,hw->bh", *flat).reshape(shape)[()]


def _distance(weights: Float[Table, "*batch context"], source: Source, tables: Table) -> Table:
    """E |F - G|^2 = E |F - B|^2 + E |B - G|^2, where B is the mean of F given G's context."""
    xp, contexts = namespace(weights, tables), tables.shape[-2]
    truth = source.transitions.reshape(-1, source.vocab_size)
    # A context that is longer than the source's has the law of its last m tokens, the lowest
    # digits.
    truth = _scored(truth[np.arange(weights.shape[-1]) % len(truth)])
    batch, classes = weights.shape[:-1], tables.shape[:-2]
    weights = weights.reshape(-1, len(truth) // contexts, contexts, 1)
    truth, guesses = truth.reshape(1, *weights.shape[1:3], -1), _scored(tables)
    guesses = guesses.reshape(1, -1, *guesses.shape[-2:])
    if xp is jnp:
        weights, truth, guesses = (jnp.asarray(x, float_dtype()) for x in (weights, truth, guesses))
    shape = len(weights), max(guesses.size, truth.size)
    check_size(shape, "The distances", "Pass fewer texts or hypotheses at a time.", MAX_ENTRIES)
    shares = weights.sum(axis=1, keepdims=True)
    means = (weights * truth).sum(axis=1, keepdims=True) / xp.where(shares == 0, 1.0, shares)
    unavoidable = (weights * (truth - means) ** 2).sum(axis=(1, 2, 3))[:, None]
    excess = (shares * (means - guesses) ** 2).sum(axis=(2, 3))
    return (unavoidable + excess).reshape(batch + classes)[()]


def _scored(laws: Table) -> Table:
    return laws[..., 1:] if laws.shape[-1] == 2 else laws


def _contract(subscripts: str, a: Table, b: Table) -> Table:
    if namespace(a, b) is np:
        return np.einsum(subscripts, a, b, optimize=True)
    return jnp.einsum(
        subscripts, *(jnp.asarray(x, float_dtype()) for x in (a, b)), precision=HIGHEST
    )


def _onto_simplex(points: Table) -> Table:
    """The nearest law to each point: it is lowered by one amount, and cut off at zero."""
    xp = namespace(points)
    points = points - points.max(axis=-1, keepdims=True)
    sums = xp.cumsum(xp.flip(xp.sort(points, axis=-1), axis=-1), axis=-1)
    ranks = xp.cumsum(xp.ones_like(points), axis=-1)
    return xp.maximum(points - ((sums - 1) / ranks).max(axis=-1, keepdims=True), 0.0)
