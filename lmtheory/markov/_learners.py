"""Empirical risk minimisers: the learners of Definition 1 of Snoeck (2025)."""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from .._arguments.limits import count
from .._arguments.tables import Table, TableLike, conditional, is_traced
from .._numerics.arrays import select
from .._numerics.logspace import float_dtype
from .._numerics.optimize import State, initial_moments, update
from .._numerics.ties import first_maximum
from ._risk import empirical_risk, losses, model_laws
from ._windows import Windows, as_windows, frequencies

Model = TypeVar("Model")


def fit_class(windows: Windows, hypotheses: TableLike) -> Int[Table, " *batch"]:
    """The index of the best table in a stack, for each text. Ties go to the lowest.

    Args:
        windows: From `windows`: `[..., window, token]`.
        hypotheses: A stack of tables, `[hypothesis, c1, ..., cn, token]`.

    Returns:
        One index for each text.
    """
    risks = empirical_risk(windows, hypotheses)
    if risks.ndim != as_windows(windows).ndim - 1:
        raise ValueError("hypotheses must be a stack of tables, [hypothesis, c1, ..., cn, token].")
    # A risk is a sum of terms of about 1, whose rounding sets what ties, however small the sum.
    return first_maximum(-risks, 1.0).astype(int)


def fit_table(windows: Windows, vocab_size: int) -> Float[Table, "*batch_then_context token"]:
    """The best of all tables, for each text: its frequencies, and uniform after unseen contexts.

    Args:
        windows: From `windows`: `[..., window, token]`.
        vocab_size: The number of tokens.

    Returns:
        A table `[..., c1, ..., cn, token]`.
    """
    tokens, size = as_windows(windows), count(vocab_size, "vocab_size", 1)
    tables = conditional(frequencies(tokens, size))
    return tables.reshape(tokens.shape[:-2] + (size,) * tokens.shape[-1])


def fit_model(windows: Windows, model: Model, *, steps: int = 500, optimizer: Any = None) -> Model:
    """An Equinox model, moved down the empirical Brier risk of all the windows given.

    Each step reads every distinct context once, so its cost does not grow with the text. The
    result is the best of the iterates, which need not be a global minimum.

    Args:
        windows: From `windows`. Several texts are pooled.
        model: A `Predictor`, such as a `Transformer`, or a module that maps n ids to logits.
        steps: The number of updates.
        optimizer: Any optax optimiser; by default Adam, with a rate that falls from 0.02.

    Returns:
        The fitted model.
    """
    tokens, steps = as_windows(windows), count(steps, "steps", 1)
    if is_traced(tokens):
        raise TypeError(
            "The windows are traced, but their values are needed. Call this outside jit."
        )
    weights, rest = eqx.partition(model, eqx.is_inexact_array)
    if not jax.tree.leaves(weights):
        raise TypeError(f"A {type(model).__name__} has no weights to fit.")
    n = tokens.shape[-1] - 1
    size = model_laws(model, np.zeros((1, n), np.int32)).shape[-1]
    law = np.asarray(frequencies(tokens.reshape(-1, n + 1), size))
    seen = np.flatnonzero(law.any(axis=1))
    contexts = (seen[:, None] // size ** np.arange(n)[::-1] % size).astype(np.int32)
    optimizer = optimizer or optax.adam(optax.cosine_decay_schedule(0.02, steps))

    def objective(weights: Any) -> Float[Array, ""]:
        laws = model_laws(eqx.combine(weights, rest), contexts)
        return jnp.sum(law[seen].astype(float_dtype()) * losses(laws, "brier"))

    def step(carry: tuple[State, Any], _: None) -> tuple[tuple[State, Any], Array]:
        state, best = carry
        value, grads = jax.value_and_grad(objective)(state.weights)
        best = select(value < best[0], (value, state.weights), best)
        return (update(optimizer, state, value, grads, objective)[0], best), value

    start = (
        State(weights, initial_moments(optimizer, weights)),
        (jnp.array(np.inf, float_dtype()), weights),
    )
    # A step scores the weights that it starts from, so the last update needs one step more.
    (_, (_, best)), values = jax.jit(lambda start: lax.scan(step, start, length=steps + 1))(start)
    for index in np.flatnonzero(~np.isfinite(values))[:1]:
        raise FloatingPointError(
            f"The risk was NaN after {index} steps. Try a lower learning rate."
        )
    return eqx.combine(best, rest)
