"""The default optimiser, fitting any optimiser to a model, and a way to tell optimisers apart."""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from ..._execution.compiling import compiled
from ..._numerics.arrays import in_dtypes_of
from ..._numerics.optimize import State, initial_moments, update

LEARNING_RATE = 0.02
_NARROW = 32
"""The greatest width at which Adam alone does well at `LEARNING_RATE`."""


def default_rate(weights: Any, hidden: tuple[bool, ...]) -> float:
    """Muon's steps suit any width. Adam's move a layer's output in proportion to it."""
    # The shorter side of a matrix, so that a large vocabulary is not taken for a width.
    widths = [sorted(x.shape)[-2] for x in jax.tree.leaves(weights) if x.ndim > 1]
    return LEARNING_RATE if any(hidden) else LEARNING_RATE * _NARROW / max([_NARROW, *widths])


def declared_matrices(model: Any) -> tuple[bool, ...]:
    """For each weight, whether a method `hidden_matrices` of the model or of a layer lists it."""

    def declares(part: Any) -> bool:
        return hasattr(part, "hidden_matrices")

    layers = filter(declares, jax.tree.leaves(model, declares))
    listed = {id(x) for layer in layers for x in jax.tree.leaves(layer.hidden_matrices())}
    weights = jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))
    if listed - {id(x) for x in weights if x.ndim == 2}:
        raise ValueError("hidden_matrices() must return some of the model's own 2-D weights.")
    return tuple(id(x) in listed for x in weights)


def matrices_by_name(model: Any) -> tuple[bool, ...]:
    """The same as lmtheory 0.2 chose them. Its checkpoints hold Muon's state for these."""
    leaves = jax.tree.leaves_with_path(eqx.filter(model, eqx.is_inexact_array))
    return tuple(x.ndim == 2 and "embed" not in jax.tree_util.keystr(path) for path, x in leaves)


class Recipe(eqx.Module):
    """How to make a run's optimiser inside its program.

    The default's numbers are arrays, so that another rate or number of steps compiles nothing.
    """

    own: Any = eqx.field(static=True)
    """The user's optimiser, or None for the default."""
    schedule: Float[np.ndarray, "*run 3"] | None
    """The default's peak rate, its steps of warm-up, and all its steps."""
    hidden: tuple[bool, ...] = eqx.field(static=True)
    looks_ahead: bool = eqx.field(static=True)

    @classmethod
    def default(cls, steps: int, rates: np.ndarray, hidden: tuple[bool, ...]) -> "Recipe":
        numbers = np.broadcast_arrays(rates, max(steps // 50, 1), steps)
        return cls(None, np.stack(numbers, axis=-1).astype(np.float32), hidden, False)

    @classmethod
    def of(cls, optimizer: Any, weights: Any) -> "Recipe":
        return cls(optimizer, None, (), _looks_ahead(optimizer, weights))

    def made_for(self, weights: Any) -> optax.GradientTransformation:
        """The optimiser, with weights of its own in its state if it cannot work on the model's.

        A step of 1e-3 is lost on a bfloat16 near 1, and `optax.lookahead` needs two sets.
        """
        inner = self.own if self.schedule is None else _default(self.schedule, self.hidden)
        is_narrow = any(x.dtype.itemsize < 4 for x in jax.tree.leaves(weights))
        return _with_copies(inner, self.looks_ahead) if self.looks_ahead or is_narrow else inner


def _default(numbers: Any, hidden: tuple[bool, ...]) -> optax.GradientTransformation:
    """Muon for the `hidden` weights and Adam for the rest, with a warm-up and a linear decay."""
    rate, warm_up, steps = numbers

    def schedule(step: Any) -> Array:
        step = jnp.asarray(step, jnp.float32)
        return rate * jnp.minimum((step + 1) / warm_up, 1 - step / steps)

    def axes(packed: Any) -> dict[str, Any]:
        # `_packed` ends the name of a stack of matrices with their shape. None asks for Adam.
        stack = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
        return {name: stack if name.endswith("]") else None for name in packed}

    muon = optax.contrib.muon(schedule, ns_steps=4, muon_weight_dimension_numbers=axes)
    return _packed(optax.chain(optax.clip_by_global_norm(1.0), muon), hidden)


def _packed(
    inner: optax.GradientTransformation, hidden: tuple[bool, ...]
) -> optax.GradientTransformation:
    """`inner` on one stack for each shape of hidden matrix, and one vector of all else.

    A few large operations compile and run faster than a dozen small ones for every weight.
    """

    def pack(tree: Any) -> tuple[dict[str, Array], Callable[[dict[str, Array]], Any]]:
        leaves, structure = jax.tree.flatten(tree)
        groups, places = defaultdict(list), []
        for leaf, stacked in zip(leaves, hidden, strict=True):
            name = f"{leaf.dtype}{list(leaf.shape) if stacked else ''}"
            part = leaf[None] if stacked else leaf.ravel()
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


def widened(tree: Any) -> Any:
    """Floats of fewer than 32 bits as float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype.itemsize < 4 else x, tree)


def _looks_ahead(optimizer: optax.GradientTransformation, weights: Any) -> bool:
    def is_its_state(part: Any) -> bool:
        return isinstance(part, optax.LookaheadState)

    # Another optimiser may not take a pair, as when it has a mask in the model's shape.
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        pair = optax.LookaheadParams.init_synced(weights)
        state = eqx.filter_eval_shape(initial_moments, optimizer, pair)
        return any(map(is_its_state, jax.tree.leaves(state, is_its_state)))
    return False


def _with_copies(
    inner: optax.GradientTransformation, looks_ahead: bool
) -> optax.GradientTransformation:
    def init(weights: Any) -> State:
        own = widened(weights)
        own = optax.LookaheadParams.init_synced(own) if looks_ahead else own
        return State(own, initial_moments(inner, own))

    def follow(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        def objective(own: Any) -> Array:
            return extra["value_fn"](in_dtypes_of(params, own))

        state, _ = update(inner, state, extra["value"], widened(grads), objective)
        target = state.weights.fast if looks_ahead else state.weights
        # Measured from the rounded weights, so that their rounding does not build up.
        return jax.tree.map(jnp.subtract, target, widened(params)), state

    return optax.GradientTransformationExtraArgs(init, follow)  # pyright: ignore[reportArgumentType]


@compiled
def trial_updates(recipe: Recipe, weights: Any, steps: Array) -> Any:
    """The sum of an optimiser's updates on a changing quadratic, which tells it from another.

    The weights are held still, so that rounding cannot grow from step to step.
    """
    weights = widened(weights)
    optimizer = recipe.made_for(weights)

    def step(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        def quadratic(weights: Any) -> Array:
            sums = [jnp.sum((w - 1) ** 2) for w in jax.tree.leaves(weights)]
            # Under a constant gradient, Adam would take the same steps whatever its betas.
            return jnp.sum(jnp.stack(sums)) * (1 + index % 3)

        value, grads = jax.value_and_grad(quadratic)(weights)
        state, updates = update(optimizer, State(weights, carry[0]), value, grads, quadratic)
        return state.optimizer, jax.tree.map(lambda a, b: a + b.astype(a.dtype), carry[1], updates)

    # A user's optimiser need not be written for strict promotion.
    with jax.numpy_dtype_promotion("standard"):
        start = initial_moments(optimizer, weights), jax.tree.map(jnp.zeros_like, weights)
        return lax.fori_loop(0, steps, step, start)[1]
