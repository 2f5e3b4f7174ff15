"""The one smoother and the one decoder, for any chain of hidden states.

The laws given all the steps are the gradient of their log-probability with respect to a factor on
each state at each position. So only the forward pass is written here, and JAX derives the other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._numerics.logspace import finite_max, log_matmul_exactly, logsumexp
from .._numerics.sums import RunningSum, over_time
from .._numerics.ties import first_maximum
from .._text.tokens import PAD
from .steps import Solution

Weights: TypeAlias = Float[Array, "batch task hidden"]

Restarts: TypeAlias = Bool[Array, "batch time"] | None
"""Steps that are not read, and after which every task starts afresh."""

_UNROLLED_STATES = 48


class Trellis(NamedTuple):
    """How a batch of steps moves log-weights `[batch, task, hidden]` on the hidden states.

    A solver gives one where the moves have a structure that a matrix for each step would waste.
    Each function takes one step's slice of `inputs` as its last argument.
    """

    log_initial: Float[Array, "task hidden"]
    inputs: Any
    """Arrays `[time, batch, ...]`."""
    total: Callable[[Weights, Any], Weights]
    """The weights after a step, summed over the state before it."""
    best: Any
    """The same with the best state before it. Only `decode` needs it, and `into`."""
    into: Any
    """From states `[batch, task]`, the weight of moving from each state to those."""
    emitted: Callable[[Any], Weights] | None = None
    """If no move comes before the first step, the weight of that step under each state."""

    @classmethod
    def of_matrices(
        cls, log_initial: Float[Array, "task hidden"], inputs: Any, matrix: Callable[[Any], Array]
    ) -> "Trellis":
        """The chain whose step has the log-weights `matrix(its inputs)`, `[batch, task, i, j]`."""

        def into(state: Int[Array, "batch task"], here: Any) -> Weights:
            return jnp.take_along_axis(matrix(here), state[..., None, None], axis=3)[..., 0]

        return cls(
            log_initial,
            inputs,
            lambda x, here: log_matmul_exactly(x, matrix(here)),
            lambda x, here: max_plus(x, matrix(here)),
            into,
        )

    def smooth(self, mask: Bool[Array, "batch time"], restarts: Restarts = None) -> Solution:
        """The answer to "smoothed"."""
        log_initial = jnp.broadcast_to(self.log_initial, (len(mask), *self.log_initial.shape))

        def step(before: Weights, here: tuple) -> tuple[Weights, Array]:
            inputs, real, again, first, log_factors = here
            # The factors are all 0. They are here only to be differentiated.
            before = before + log_factors
            after = self.total(before, inputs)
            if self.emitted is not None:
                after = jnp.where(first, before + self.emitted(inputs), after)
            if restarts is not None:
                before = jnp.where(again, logsumexp(before)[..., None] + log_initial, before)
            after = jnp.where(real, after, before)
            shift = finite_max(after)
            return after - shift, shift[..., 0]

        def log_rest(log_factors: Array) -> tuple[Array, tuple[Array, Array]]:
            inputs = self.inputs, *_places(mask, restarts), log_factors
            end, shifts = lax.scan(jax.checkpoint(step), log_initial, inputs)
            rest = logsumexp(end)
            # Texts and tasks do not interact, so the gradient of one sum gives all their laws. The
            # shifts have no gradient, so they can stay out of it.
            return jnp.sum(jnp.where(rest > -jnp.inf, rest, 0.0)), (rest, shifts)

        nothing = jnp.zeros((mask.shape[1], *log_initial.shape), log_initial.dtype)
        laws, (rest, shifts) = jax.grad(log_rest, has_aux=True)(nothing)
        return Solution(added(shifts).add(rest), hidden=laws.swapaxes(0, 1))

    def decode(self, mask: Bool[Array, "batch time"], restarts: Restarts = None) -> Solution:
        """The answer to "best", by Viterbi's recursion."""
        real, _, first = _places(mask, restarts)
        log_initial = jnp.broadcast_to(self.log_initial, (len(mask), *self.log_initial.shape))

        def forward(before: Weights, here: tuple) -> tuple[Weights, tuple]:
            inputs, real, first = here
            if self.emitted is None:  # The state before a first step is in no result: sum it out.
                opening = self.total(log_initial, inputs)
            else:
                opening = log_initial + self.emitted(inputs)
            after = jnp.where(real, jnp.where(first, opening, self.best(before, inputs)), before)
            top = jnp.max(after, axis=2, keepdims=True)
            # The weights stay near 0, so that a long text does not round away their differences.
            after = after - jnp.where(top > -jnp.inf, top, 0.0)
            return after, (after, top[..., 0])

        # No pointers are kept. Each choice is made on the way back, for the state that needs it.
        def backward(log_onward: Weights, here: tuple) -> tuple[Weights, Array]:
            inputs, real, first, weights = here
            state = first_maximum(weights + log_onward)
            onward = jnp.where(first, 0.0, self.into(state, inputs))
            return jnp.where(real, onward, log_onward), jnp.where(real[..., 0], state, PAD)

        zeros = jnp.zeros_like(log_initial)
        _, (weights, tops) = lax.scan(forward, zeros, (self.inputs, real, first))
        inputs = lax.stop_gradient((self.inputs, real, first, weights))
        _, states = lax.scan(backward, zeros, inputs, reverse=True)
        return Solution(added(tops), hidden=states.swapaxes(0, 1))


def added(terms: Float[Array, "time batch task"]) -> RunningSum:
    return over_time(RunningSum.of(terms.swapaxes(0, 1)))


def max_plus(x: Weights, table: Float[Array, "#batch task hidden hidden"]) -> Weights:
    if x.shape[-1] > _UNROLLED_STATES:
        return jnp.max(x[..., None] + table, axis=-2)
    best = x[..., :1] + table[..., 0, :]
    for i in range(1, x.shape[-1]):  # One fused loop. XLA's reduction is several times slower.
        other = x[..., i : i + 1] + table[..., i, :]
        best = jnp.where(other > best, other, best)
    return best


def _places(mask: Bool[Array, "batch time"], restarts: Restarts) -> tuple[Array, Array, Array]:
    """`[time, batch, 1, 1]`: the steps that are read, the restarts, and what follows a start."""
    again = jnp.zeros_like(mask) if restarts is None else restarts
    real = mask & ~again
    count = jnp.cumsum(real, axis=1, dtype=jnp.int32)
    if restarts is not None:  # Of constants, XLA would work this out slowly as it compiles.
        count -= lax.cummax(jnp.where(again, count, 0), axis=1)
    first = count == 1
    real, again, first = (x.T[..., None, None] for x in (real, again, first))
    return real, again, first
