"""The loss, and the compiled loop over a block of batches."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from ..._execution.compiling import compiled
from ..._execution.devices import place
from ..._numerics.optimize import State, update
from .._models.cells import GRU, LSTM, RecurrentBlock
from .._models.layers import Block
from .._models.model import AbstractModel
from .data import Examples
from .optimizer import Recipe

_CHUNK = 2**18
"""The size of the residual stream beyond which a CPU's caches no longer help a whole batch."""
_MODERATE = 100.0


def loss(model: Any, batch: Examples, split: bool = False) -> Float[Array, ""]:
    """The loss on a batch. `split` says that the batch is split over devices."""
    return _totals(model, batch, split)[0] / _all_rows(batch)


def _all_rows(batch: Examples) -> int:
    """Equation 3 divides by all rows, padded or not, so that a batch's gradient is unbiased."""
    return batch.targets.shape[0] * batch.targets.shape[1]


def _on_one_cpu(split: bool) -> bool:
    return not split and jax.default_backend() == "cpu"


def _totals(model: Any, batch: Examples, split: bool) -> tuple[Array, Array]:
    return batch.totals(model, _cpu_matmul if _on_one_cpu(split) else None)


def _gradient(weights: Any, rest: Any, batch: Examples, split: bool) -> tuple[Any, tuple]:
    """The gradient of `loss`, and `_totals`. On a CPU a large batch is taken in chunks."""
    stream, chunks, size = batch.stream_size(eqx.combine(weights, rest)), 1, len(batch.targets)
    # The chunks must be equal for the scan, and even for `in_halves`.
    while _on_one_cpu(split) and stream > _CHUNK * chunks and size % (4 * chunks) == 0:
        chunks *= 2

    def of(part: Examples) -> Any:
        def objective(weights: Any) -> tuple[Array, tuple[Array, Array]]:
            totals = _totals(eqx.combine(weights, rest), part, split)
            return totals[0] / _all_rows(batch), totals

        return jax.grad(objective, has_aux=True)(weights)

    if chunks == 1:
        return of(batch)
    parts = jax.tree.map(lambda x: x.reshape(chunks, size // chunks, *x.shape[1:]), batch)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(of, jax.tree.map(lambda x: x[0], parts)))
    return lax.scan(lambda x, y: (jax.tree.map(jnp.add, x, of(y)), None), zero, parts)[0]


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


def cannot_overflow(rest: Any, largest_weight: float) -> bool:
    """Whether the loss is sure to be finite, which spares the program of `spot_check`.

    Where every layer reads a normalised stream, no number exceeds a few weights times a few widths.
    """

    def is_bounded(block: Any) -> bool:
        if isinstance(block, RecurrentBlock):
            return isinstance(block.cell, LSTM | GRU)
        return isinstance(block, Block) and block.attention.scaled

    is_ours = isinstance(rest, AbstractModel) and all(map(is_bounded, rest.blocks))
    return is_ours and largest_weight < _MODERATE


@compiled
def spot_check(weights: Any, rest: Any, block: Examples, several: bool) -> Float[Array, " *run"]:
    """The loss on a few documents. Finite weights can be so large that it is not finite."""

    def run(weights: Any, block: Examples) -> Array:
        return loss(eqx.combine(weights, rest), jax.tree.map(lambda x: x[0, :4], block))

    return (jax.vmap(run) if several else run)(weights, block)


@compiled
def advance(
    state: State,
    rest: Any,
    recipe: Recipe,
    block: Examples,
    first: Int[Array, ""],
    last: Int[Array, ""],
    mesh: Mesh | None,
    several: bool,
) -> tuple[State, Float[Array, "*run batch"], Float[Array, " *run"]]:
    """A step on batches `first` to `last - 1`, the loss before each, and the largest weight after.

    The bounds are traced, so a run is the same program wherever it pauses. `rest` is the part of
    the model that is not trained. Several runs have a leading axis on all but `rest`.
    On a mesh, each device takes a share of every batch and keeps the whole state.
    """

    def run(state: State, block: Examples, recipe: Recipe) -> tuple[State, Array, Array]:
        optimizer = recipe.made_for(state.weights)

        def step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, losses = carry
            batch = place(jax.tree.map(lambda x: x[index], block), mesh, 0)

            def objective(weights: Any) -> Array:  # For an optimiser with a line search.
                return loss(eqx.combine(weights, rest), batch, mesh is not None)

            grads, (total, rows) = _gradient(state.weights, rest, batch, mesh is not None)
            # What is reported is over the rows that count, and so in nats for each token.
            value, per_row = total / _all_rows(batch), total / jnp.maximum(rows, 1)
            after, _ = update(optimizer, state, value, place(grads, mesh), objective)
            return after, losses.at[index].set(per_row.astype(losses.dtype))

        losses = jnp.zeros(len(block.targets), jnp.float32)
        state, losses = lax.fori_loop(first, last, step, (state, losses))
        sizes = [jnp.abs(x).astype(jnp.float32).ravel() for x in jax.tree.leaves(state.weights)]
        # A maximum on a CPU may pass over NaN.
        largest = jnp.max(jnp.nan_to_num(jnp.concatenate(sizes), nan=jnp.inf, posinf=jnp.inf))
        return state, losses, largest

    return place((jax.vmap(run) if several else run)(state, block, recipe), mesh)
