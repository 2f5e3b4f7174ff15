"""The default optimiser, and a way to tell optimisers apart."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from .._numerics.compiling import compiled
from .._numerics.optimize import State, initial_moments, update


@functools.lru_cache(maxsize=32)  # An equal optimiser must be the same object, or it compiles anew.
def default_optimizer(steps: int, learning_rate: float) -> optax.GradientTransformation:
    """Muon for the blocks' matrices and Adam for the rest, with a warm-up and a linear decay."""
    warm_up = max(steps // 50, 1)

    def schedule(step: Any) -> Array:
        step = jnp.asarray(step, jnp.float32)
        return learning_rate * jnp.minimum((step + 1) / warm_up, 1 - step / steps)

    def axes(packed: Any) -> dict[str, Any]:
        stack = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
        return {name: stack if name.endswith("]") else None for name in packed}

    muon = optax.contrib.muon(schedule, ns_steps=4, muon_weight_dimension_numbers=axes)
    return _packed(optax.chain(optax.clip_by_global_norm(1.0), muon))


def _packed(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """`inner` on one stack for each shape of hidden matrix, and one vector of all else.

    A few large operations compile and run faster than a dozen small ones for every weight.
    """

    def pack(tree: Any) -> tuple[dict[str, Array], Callable[[dict[str, Array]], Any]]:
        leaves, structure = jax.tree.flatten_with_path(tree)
        groups, places = defaultdict(list), []
        for path, leaf in leaves:
            hidden = leaf.ndim == 2 and "embed" not in jax.tree_util.keystr(path)
            name = f"{leaf.dtype}{list(leaf.shape) if hidden else ''}"
            part = leaf[None] if hidden else leaf.ravel()
            start = sum(map(len, groups[name]))
            places.append((name, slice(start, start + len(part)), leaf.shape))
            groups[name].append(part)

        def unpack(packed: dict[str, Array]) -> Any:
            parts = (packed[name][place].reshape(shape) for name, place, shape in places)
            return jax.tree.unflatten(structure, parts)

        return {name: jnp.concatenate(parts) for name, parts in groups.items()}, unpack

    def packed_update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        packed, unpack = pack(updates)
        updates, state = inner.update(packed, state, pack(params)[0])
        return unpack(updates), state  # pyright: ignore[reportArgumentType]

    return optax.GradientTransformation(lambda params: inner.init(pack(params)[0]), packed_update)  # pyright: ignore[reportArgumentType]


@compiled
def trial_updates(optimizer: optax.GradientTransformation, weights: Any, steps: Array) -> Any:
    """The sum of an optimiser's updates on a changing quadratic, which tells it from another.

    The weights are held still, so that rounding cannot grow from step to step.
    """

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        def quadratic(weights: Any) -> Array:
            sums = [jnp.sum((w - 1) ** 2) for w in jax.tree.leaves(weights)]
            return jnp.sum(jnp.stack(sums)) * (1 + index % 3)

        value, grads = jax.value_and_grad(quadratic)(weights)
        state, updates = update(optimizer, State(weights, carry[0]), value, grads, quadratic)
        return state.optimizer, jax.tree.map(lambda a, b: a + b.astype(a.dtype), carry[1], updates)

    with jax.numpy_dtype_promotion("standard"):
        start = initial_moments(optimizer, weights), jax.tree.map(jnp.zeros_like, weights)
        return lax.fori_loop(0, steps, step, start)[1]
