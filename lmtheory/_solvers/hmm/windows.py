"""The filter and the smoother of a hidden Markov model, parallel in time.

The weights on the states after t tokens are a vector times the product of t matrices. Products are
associative, so all prefixes of a window take a logarithmic number of steps, at `state` times the
arithmetic. That suits an accelerator, which one long sequence would otherwise leave idle.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._interface.solver import Solver
from ..._interface.steps import Request, Solution, State, Steps, Texts
from ..._interface.trellis import added
from ..._numerics.arrays import from_blocks, in_blocks, take
from ..._numerics.logspace import finite_max, log_matmul, log_normalize, logsumexp
from ..._numerics.loops import long_scan
from ..._numerics.sums import RunningSum, running
from ..._text.tokens import PAD, repeat_last_row
from .forms import EdgesEmit, Form

T = TypeVar("T")

Vector = Float[Array, "task slot"]
Matrix = Float[Array, "task slot slot"]


class Matrices(NamedTuple):
    """A text as matrices, each between the states that can stand behind two tokens in a row."""

    form: Form
    slots: Int[Array, "task vocab slot"] | None = None
    """For sparse emissions, the states that can emit each token. By default any state can."""

    def entry(self, log_start: Float[Array, "task state"]) -> Vector:
        """The vector before the first matrix. Where states emit, that matrix ignores it."""
        if isinstance(self.form, EdgesEmit):
            return log_start
        size = log_start.shape[1] if self.slots is None else self.slots.shape[2]
        return log_normalize(jnp.zeros((len(log_start), size), log_start.dtype))

    def matrix(
        self, log_start: Float[Array, "task state"], last: Int[Array, ""], token: Int[Array, ""]
    ) -> Matrix:
        """For a `token` after the `last`, which is `PAD` at the start. Padding moves nothing."""
        form, before, now = self.form, jnp.maximum(last, 0), jnp.maximum(token, 0)
        if isinstance(form, EdgesEmit):
            found = form.log_edges[:, now]
        else:
            moves, emitted = form.log_transitions, form.log_emissions[:, :, now]
            if self.slots is not None:
                tasks = jnp.arange(len(moves), dtype=jnp.int32)[:, None]
                rows, columns = self.slots[:, before], self.slots[:, now]
                moves = take(moves, tasks[..., None], rows[:, :, None], columns[:, None])
                log_start, emitted = take(log_start, tasks, columns), take(emitted, tasks, columns)
            found = jnp.where(last == PAD, log_start[:, None], moves) + emitted[:, None]
        still = jnp.log(jnp.eye(found.shape[1], dtype=found.dtype))
        return jnp.where(token == PAD, still[None], found)

    def spread(self, vector: Vector, token: Int[Array, ""]) -> Float[Array, "task state"]:
        """From the slots of a token to all the states."""
        if self.slots is None:
            return vector
        whole = jnp.full_like(self.form.log_initial, -jnp.inf)
        tasks = jnp.arange(len(vector), dtype=jnp.int32)[:, None]
        return whole.at[tasks, self.slots[:, jnp.maximum(token, 0)]].set(
            vector, unique_indices=True
        )


@dataclass(frozen=True, kw_only=True)
class WindowSolver(Solver):
    """The plain solver, with a loop over windows in place of that over tokens."""

    matrices: Matrices
    window: int

    def solve(self, request: Request) -> Solution:
        if request.want == "smoothed":
            return _smoothed(self.matrices, request.steps.y, self.window)
        return super().solve(request)

    def along(
        self,
        steps: Steps,
        observe: Callable[[RunningSum, State, Any], T],
        log_prior: Any = None,
        start: State = None,
        relative: bool = False,  # Only a density needs the sums relative.
    ) -> tuple[RunningSum, State, T]:
        prefixes = jax.vmap(partial(_prefixes, self.process, self.matrices), (0, 0, 1), 1)

        def step(now: tuple, tokens: Int[Array, "window batch"]) -> tuple[tuple, T]:
            rows = prefixes(now[0], now[1], tokens)
            (sums, states), after = (
                jax.tree.map(lambda x, at=at: x[at], rows) for at in (slice(-1), -1)
            )
            laws = jax.vmap(jax.vmap(lambda state: self.process.next_law(state, None)))(states)
            return after, jax.vmap(observe)(sums, states, laws)

        windows, time = in_blocks(steps.y.T, self.window, PAD), steps.y.shape[1]
        end, seen = long_scan(step, self.opening(steps, log_prior, start), windows, PAD)
        return *end, from_blocks(seen, time)


def _smoothed(chain: Matrices, tokens: Texts, window: int) -> Solution:
    """The answer to "smoothed": products of the prefixes, times those of the suffixes."""
    log_initial, time = chain.form.log_initial, tokens.shape[1]
    matrices, entry = jax.vmap(partial(chain.matrix, log_initial)), chain.entry(log_initial)

    def forward(vector: Vector, pairs: tuple[Array, Array]) -> tuple[Vector, tuple[Array, Array]]:
        each = matrices(*pairs)
        vectors = jnp.concatenate([vector[None], _through(vector, each)])
        # The products have lost their scale, so each token's probability is found again from the
        # law before it.
        terms = logsumexp(logsumexp(vectors[:-1, ..., None] + each, axis=2))
        return vectors[-1], (vectors[:-1], terms)

    def backward(vector: Vector, pairs: tuple[Array, Array]) -> tuple[Vector, Array]:
        vectors = _through(vector, matrices(*pairs)[::-1].mT)
        return vectors[-1], vectors[::-1]

    def one(text: Int[Array, " time"]) -> tuple[Array, Array]:
        last = _shifted(text)
        pairs = in_blocks(last, window, PAD), in_blocks(text, window, PAD)
        _, (before, terms) = lax.scan(jax.checkpoint(forward), entry, pairs)
        _, after = lax.scan(jax.checkpoint(backward), jnp.zeros_like(entry), pairs, reverse=True)
        laws = log_normalize(lax.collapse(before + after, 0, 2)[:time])
        laws = jnp.exp(jax.vmap(chain.spread)(laws, last))
        if not isinstance(chain.form, EdgesEmit):  # The start state is the one behind token 1.
            laws = laws.at[0].set(jnp.where(text[0] == PAD, jnp.exp(log_initial), laws[1]))
        return laws, jnp.where(text[:, None] == PAD, 0.0, lax.collapse(terms, 0, 2)[:time])

    laws, terms = jax.vmap(one)(tokens)
    return Solution(added(terms.swapaxes(0, 1)), hidden=repeat_last_row(laws, tokens))


def _prefixes(
    tasks: Any, chain: Matrices, sums: RunningSum, state: State, tokens: Int[Array, " window"]
) -> tuple[RunningSum, State]:
    """One text's sums and states after 0, 1, ..., `window` of the tokens."""
    form, real, ids = chain.form, tokens != PAD, jnp.maximum(tokens, 0)
    start = form.log_vector(state)
    matrices = jax.vmap(partial(chain.matrix, start))(_shifted(tokens), tokens)
    vectors = jax.vmap(chain.spread)(_through(chain.entry(start), matrices), ids)[:-1]
    if not isinstance(form, EdgesEmit):
        vectors = jax.vmap(log_matmul, (0, None))(vectors, form.log_transitions)
    # A task that is ruled out has weight zero from there on, so any valid state will do.
    vectors = jnp.where(jnp.all(jnp.isneginf(vectors), axis=2, keepdims=True), start[None], vectors)
    before = jax.vmap(form.before_token)(jnp.concatenate([start[None], vectors]))
    # With the law before each token known, the family's own step runs on all of them at once.
    after = jax.vmap(tasks.advance)(before, ids)
    last = jnp.pad(jnp.cumsum(real, dtype=jnp.int32), (1, 0))  # Padding repeats the last real row.
    states = jax.tree.map(
        lambda x, y: jnp.concatenate([x[None], y.astype(x.dtype)])[last], state, after
    )

    terms = jnp.where(real[:, None], jax.vmap(tasks.token_log_probs)(before, ids), 0.0)
    return running(sums, terms), states


def _shifted(tokens: Int[Array, " time"]) -> Int[Array, " time"]:
    return jnp.pad(tokens[:-1], (1, 0), constant_values=PAD)


def _through(
    vector: Vector, matrices: Float[Array, "time task slot slot"]
) -> Float[Array, "time task slot"]:
    """The vector after each of the matrices, as a law."""
    products = lax.associative_scan(_product, matrices)
    return log_normalize(logsumexp(vector[None, :, :, None] + products, axis=2))


def _product(
    first: Float[Array, "time task slot slot"], second: Float[Array, "time task slot slot"]
) -> Float[Array, "time task slot slot"]:
    """In log space, so that nothing underflows, and up to a factor, which the filter ignores."""
    product = logsumexp(first[..., None] + second[:, :, None], axis=3)
    entries = product.reshape(*product.shape[:2], first.shape[-1] ** 2)
    return product - finite_max(entries)[..., None]
