"""The one way in which any optax optimiser is called."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array


class State(NamedTuple):
    """All that one step hands to the next."""

    weights: Any
    optimizer: Any


def initial_moments(optimizer: optax.GradientTransformation, weights: Any) -> Any:
    with _numpy_promotion():
        return jax.tree.map(jnp.asarray, optimizer.init(weights))


def update(
    optimizer: optax.GradientTransformation,
    state: State,
    value: Array,
    grads: Any,
    objective: Callable[[Any], Array],
) -> tuple[State, Any]:
    extra = {"value": value, "grad": grads, "value_fn": objective}  # For line searches.
    with _numpy_promotion():
        updates, moments = optax.with_extra_args_support(optimizer).update(
            grads, state.optimizer, state.weights, **extra
        )
        after = State(optax.apply_updates(state.weights, updates), moments)
    # An optimiser may promote a dtype, and a loop could not carry that.
    return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), after, state), updates


@contextlib.contextmanager
def _numpy_promotion() -> Iterator[None]:
    """optax counts on it, and the user may have made promotion strict."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
