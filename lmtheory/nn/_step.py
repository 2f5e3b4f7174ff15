"""The loss, and the compiled loop over a block of batches."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from .._numerics.compiling import compiled
from .._numerics.devices import place
from .._numerics.optimize import State, update
from ._data import Batches
from ._transformer import Transformer

_SPLIT = 2**16
"""The size of the residual stream from which halving a batch is worth its longer compilation."""
_CHUNK = 2**18
"""The size of the residual stream beyond which a CPU's caches no longer help a whole batch."""


def loss(
    model: Any, batch: Batches, split: bool = False
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Equation 3 on a batch, and the same cross-entropy for each row that counts.

    Equation 3 divides by all rows, padded or not, so that a batch's gradient is unbiased. `split`
    says that the batch is split over devices.
    """
    return _means(*_totals(model, batch, split), batch)


def _means(total: Array, rows: Array, batch: Batches) -> tuple[Array, Array]:
    return total / _all_rows(batch), total / jnp.maximum(rows, 1)


def _all_rows(batch: Batches) -> int:
    return len(batch.tokens) * (batch.tokens.shape[1] + 1)


def _totals(model: Any, batch: Batches, split: bool) -> tuple[Array, Array]:
    """The summed cross-entropy, and the number of rows that count."""
    # The tokens are valid, and padded rows have no weight, so any token can stand for padding.
    if isinstance(model, Transformer):
        log_probs = _log_probs(model, batch.tokens, split)
    else:
        log_probs = model.next_log_probs(jnp.maximum(batch.tokens, 0))
    if batch.targets.ndim == log_probs.ndim:
        laws = batch.targets.astype(log_probs.dtype)
    else:
        laws = jax.nn.one_hot(batch.targets, log_probs.shape[-1], dtype=log_probs.dtype)
    return -jnp.sum(laws * jnp.where(laws == 0, 0.0, log_probs)), laws.sum()


def _gradient(weights: Any, rest: Any, batch: Batches, split: bool) -> tuple[tuple, Any]:
    """`loss` and its gradient. On a CPU a large batch is taken in chunks, which are added up."""
    model, chunks, size = eqx.combine(weights, rest), 1, len(batch.tokens)
    if isinstance(model, Transformer) and not split and jax.default_backend() == "cpu":
        while batch.tokens.size * model.width > _CHUNK * chunks and size % (4 * chunks) == 0:
            chunks *= 2

    def of(part: Batches) -> Any:
        def objective(weights: Any) -> tuple[Array, tuple[Array, Array]]:
            totals = _totals(eqx.combine(weights, rest), part, split)
            return totals[0] / _all_rows(batch), totals

        return jax.grad(objective, has_aux=True)(weights)

    if chunks == 1:
        grads, totals = of(batch)
    else:
        parts = jax.tree.map(lambda x: x.reshape(chunks, size // chunks, *x.shape[1:]), batch)
        zero = optax.tree.zeros_like(jax.eval_shape(of, jax.tree.map(lambda x: x[0], parts)))
        (grads, totals), _ = lax.scan(lambda x, y: (optax.tree.add(x, of(y)), None), zero, parts)
    return _means(totals[0], totals[1], batch), grads


def _log_probs(model: Transformer, tokens: Int[Array, "batch time"], split: bool) -> Array:
    if split or jax.default_backend() != "cpu":
        return model._read_out(model._stream(tokens)[0][-1])
    # XLA runs two independent halves side by side, which fills the waits between small kernels.
    halves = jnp.array_split(tokens, 2 if tokens.size * model.width >= _SPLIT else 1)
    last = [model._stream(half, _cpu_matmul)[0][-1] for half in halves if len(half)]
    return model._read_out(jnp.concatenate(last))


@jax.custom_vjp
def _cpu_matmul(a: Array, b: Array) -> Array:
    """`a @ b`, whose gradient copies its small transposes first.

    XLA would fold them into the products, where its CPU kernels are two or three times slower.
    """
    return a @ b


def _cpu_matmul_gradient(operands: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    (a, b), copy = operands, lax.optimization_barrier
    if b.ndim == 2:
        return g @ copy(b.T), a.reshape(-1, len(b)).T @ g.reshape(-1, b.shape[1])
    return g @ copy(b.mT), copy(copy(a.mT) @ g)


_cpu_matmul.defvjp(lambda a, b: (a @ b, (a, b)), _cpu_matmul_gradient)


@compiled
def spot_check(weights: Any, rest: Any, block: Batches) -> Float[Array, " *run"]:
    """The loss on a few documents. Finite weights can be so large that it is not finite."""

    def run(weights: Any, block: Batches) -> Array:
        return loss(eqx.combine(weights, rest), jax.tree.map(lambda x: x[0, :4], block))[0]

    return (run if block.tokens.ndim == 3 else jax.vmap(run))(weights, block)


@compiled
def advance(
    state: State,
    rest: Any,
    optimizer: optax.GradientTransformation,
    block: Batches,
    first: Int[Array, ""],
    last: Int[Array, ""],
    mesh: Mesh | None,
) -> tuple[State, Float[Array, "*run batch"]]:
    """A step on each of batches `first` to `last - 1`, and the loss before each.

    The bounds are traced, so a run is the same program wherever it pauses. `rest` is the part of
    the model that is not trained. Several runs have a leading axis on `state` and `block`.
    On a mesh, each device takes a share of every batch and keeps the whole state.
    """

    def run(state: State, block: Batches) -> tuple[State, Array]:
        def step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, losses = carry
            batch = place(jax.tree.map(lambda x: x[index], block), mesh, 0)

            def objective(weights: Any) -> Array:
                return loss(eqx.combine(weights, rest), batch, mesh is not None)[0]

            (value, per_row), grads = _gradient(state.weights, rest, batch, mesh is not None)
            after, _ = update(optimizer, state, value, place(grads, mesh), objective)
            return after, losses.at[index].set(per_row.astype(losses.dtype))

        return lax.fori_loop(first, last, step, (state, jnp.zeros(len(block.tokens), jnp.float32)))

    return place((run if block.tokens.ndim == 3 else jax.vmap(run))(state, block), mesh)
