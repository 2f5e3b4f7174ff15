"""Weights on how many tokens the present segment holds and on its task, and their solver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._arguments.limits import MAX_ELEMENTS, check_size, check_work
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import select, size_of, take
from .._numerics.fast_log import fast_log
from .._numerics.logspace import float_dtype, logsumexp
from .._numerics.ties import first_maximum
from .._numerics.underflow import Faint, least_finite
from .._text.tokens import PAD
from ..extend import (
    AbstractRowsSolver,
    Categorical,
    Request,
    RunningSum,
    Solution,
    Trellis,
    scan_steps,
)

_MOST_NUMBERS = 2**28
_DECODING_OPERATIONS = 48
"""Measured, for each term of the cube: two sums in log space, over arrays that leave the cache."""


class Runs(NamedTuple):
    """The tables of `ChangePointTasks`. Inner states are stacked by the tokens that they hold."""

    tasks: AbstractTasks
    log_hazards: Float[Array, "task held 2"]
    log_prior: Float[Array, " inner"]

    @property
    def opening(self) -> Float[Array, "task held inner"]:
        nothing = jnp.full((*self.log_hazards.shape[:2], len(self.log_prior)), -jnp.inf)
        return nothing.astype(self.log_prior.dtype).at[:, 0].set(self.log_prior[None])

    def aged(self, log_weights: Float[Array, "task held inner"]) -> Float[Array, "task held inner"]:
        """The weights for the next token, from those of the one that was just read."""
        log_goes_on, log_ends = self.log_hazards[..., :1], self.log_hazards[..., 1:]
        # A segment that ends gives its weight to a new one, which holds 0 tokens. The others move
        # up one place. The last place has a hazard of 1, so dropping it loses nothing.
        log_ended = logsumexp(lax.collapse(log_weights + log_ends, 1, 3))
        log_new = log_ended[:, None, None] + self.log_prior[None, None]
        return jnp.concatenate([log_new, (log_weights + log_goes_on)[:, :-1]], axis=1)

    def inner_start(self) -> Any:
        room = self.log_hazards.shape[1]
        size = size_of(jax.eval_shape(self.tasks.initial_state)) + len(self.log_prior)
        remedy = "It has an inner state for each hazard: use fewer hazards, or smaller inner tasks."
        check_size((room, size), "The state of one text", remedy, _MOST_NUMBERS)
        start = self.tasks.initial_state()
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (room, *jnp.shape(x))), start)

    def shifted(self, inner: Any, token: Int[Array, ""], axis: int = 0) -> Any:
        """Every inner state one token on, with a fresh one in front."""

        def join(old: Array, first: Any, later: Array) -> Array:
            first = jnp.expand_dims(jnp.asarray(first, old.dtype), axis)
            return jnp.concatenate([first, later.astype(old.dtype)], axis)

        older = jax.tree.map(lambda x: lax.slice_in_dim(x, 0, -1, axis=axis % x.ndim), inner)
        later = jax.vmap(self.tasks.advance, (axis, None), axis)(older, token)
        return jax.tree.map(join, inner, self.tasks.initial_state(), later)

    def emitted(self, inner: Any, token: Int[Array, ""]) -> Float[Array, "held inner"]:
        return jax.vmap(self.tasks.token_log_probs, (0, None))(inner, token).astype(float_dtype())


@dataclass(frozen=True, kw_only=True)
class ChangeSolver(AbstractRowsSolver):
    room: int
    runs: Callable[[], Runs]
    """Made on demand, since a solver is also asked for its cost outside any program."""
    serves: ClassVar = ("predictions",)  # A score needs no whole laws.

    def solve(self, request: Request) -> Solution:
        want, tokens, tasks = request.want, request.steps.y, self.process
        self._check_cost(want, tokens.shape[1])
        if want not in ("smoothed", "best"):
            return super().solve(request)
        runs = self.runs()

        def step(inner: Any, token: Array) -> tuple[Any, Array]:
            return runs.shifted(inner, token), runs.emitted(inner, token)

        # Entry [text, t, n, k] is log q(token t | inner task k, started n tokens earlier).
        emitted = scan_steps(step, runs.inner_start(), jnp.maximum(tokens, 0))
        too_long = jnp.arange(tokens.shape[1])[None, :, None, None] >= tasks.max_length
        emitted = jnp.where(too_long, -jnp.inf, emitted)
        if want == "best":
            each = jax.vmap(jax.vmap(_decode, (None, 0, None, None), (0, 1)), (0, None, None, 0))
            log_best, states = each(emitted, runs.log_hazards, runs.log_prior, tokens != PAD)
            return Solution(RunningSum.of(log_best), hidden=states)

        def total(before: Array, emitted: Array) -> Array:
            aged = jax.vmap(runs.aged)(before.reshape(-1, *runs.opening.shape))
            return lax.collapse(aged, 2, 4) + emitted

        # The chain's hidden state is the pair of the tokens held and the inner task.
        inputs = lax.collapse(emitted, 2, 4).swapaxes(0, 1)[:, :, None]
        chain = Trellis(lax.collapse(runs.opening, 1, 3), inputs, total, None, None, lambda x: x)
        found = chain.smooth(request.steps.mask)
        return found._replace(
            hidden=found.hidden.reshape(*tokens.shape, *runs.opening.shape).sum(3)
        )

    def rows(self, request: Request) -> Solution:
        runs = self.runs()
        # The long axis goes last here, where a CPU's vector units want it.
        linear_laws = jax.vmap(runs.tasks.choose_solver(self.execution).linear_laws(), -1, -1)
        stays, ends = jnp.exp(jnp.moveaxis(runs.log_hazards, 2, 0))[:, :, None]
        prior = jnp.exp(runs.log_prior)[None, :, None]
        log_moves = least_finite(runs.log_hazards) + least_finite(runs.log_prior)

        def step(now: tuple[Any, Faint], token: Array) -> tuple[tuple, tuple[Array, Array]]:
            (inner, weights), (laws, log_least) = now, linear_laws(now[0])
            terms = weights.values[:, :, None] * laws[None]
            masses = jnp.sum(jnp.sum(terms, axis=3), axis=1)
            mass = take(masses, slice(None), token)[:, None, None]
            taken = take(terms, slice(None), slice(None), token)
            taken *= 1 / jnp.where(mass > 0, mass, 1.0)
            ended = jnp.sum(taken * ends, axis=(1, 2), keepdims=True)
            values = jnp.concatenate([ended * prior, (taken * stays)[..., :-1]], axis=2)
            marked = jnp.pad(weights.marked[..., :-1], ((0, 0), (0, 0), (1, 0)))
            # New segments are not marked, so what they come from must be sound too.
            sums = jnp.hstack([masses, (ended * mass)[:, 0]])
            after = runs.shifted(inner, token, -1), Faint(values, marked).lifted()
            return after, (masses, weights.harmless(sums, log_least.min() + log_moves))

        inner = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), runs.inner_start())
        start = inner, Faint.of(jnp.exp(runs.opening.mT))
        masses, ok = scan_steps(step, start, jnp.maximum(request.steps.y, 0))
        ended = jnp.arange(masses.shape[1])[None, :, None, None] >= self.process.max_length
        log_laws = jnp.where(ended, -jnp.inf, fast_log(masses))
        return Solution(law=Categorical(log_laws), ok=jnp.all(ok, axis=1))

    def memory(self, want: Any, length: int) -> int:
        more = 2 * (self._size + length * self.process.vocab_size) * (want == "predictions")
        return 8 + 6 * self.state_size + more + self._kept(length) * (want in ("smoothed", "best"))

    def operations(self, want: Any) -> int:
        return 4 * self.process.num_tasks * self._size

    @property
    def _size(self) -> int:
        return self.room * len(self.process.log_prior) * self.process.vocab_size

    def _kept(self, length: int) -> int:
        return 6 * length**2 * len(self.process.log_prior)

    def _check_cost(self, want: str, length: int) -> None:
        tasks = self.process
        remedy = "With change points the cost is the {} of the length. Cut the text shorter."
        if want == "best":
            if self._kept(length) <= MAX_ELEMENTS:
                remedy += " Or read each token's task off smoothed_beliefs, which costs the square."
            cube = length**2 * self.room * tasks.num_tasks * len(tasks.log_prior)
            what = "Decoding a text of this length"
            check_work(_DECODING_OPERATIONS * cube, what, remedy.format("cube"))
        if want in ("smoothed", "best"):
            remedy = "Cut it shorter: the cost is quadratic."
            check_size((self._kept(length),), "Looking back over one text", remedy)
        else:
            predicts = want == "predictions"
            each = self._size if predicts else 4 * self.state_size
            what = f"{'Predicting along' if predicts else 'Reading'} a text of this length"
            check_work(length * tasks.num_tasks * each, what, remedy.format("square"))


def _decode(
    emitted: Array, log_hazards: Array, log_prior: Array, real: Bool[Array, " time"]
) -> tuple[Float[Array, ""], Int[Array, " time"]]:
    """The best sequence of inner tasks, for one text and one row of hazards.

    A new segment may draw the same task, which no state shows. So the cuts within a run of one task
    are summed over, for each place where the run may have begun, and only the runs are maximised.
    That takes the cube of the length.
    """
    time, room, size = emitted.shape
    places, others = jnp.arange(time, dtype=jnp.int32), ~jnp.eye(size, dtype=bool)
    log_ends, log_goes_on = log_hazards[None, :, 1:], log_hazards[None, :, :1]

    def forward(carry: tuple, here: tuple) -> tuple[tuple, tuple]:
        (runs, entry), (place, emitted) = carry, here  # `runs` is `[first place, held, inner]`.
        begins = (places == place)[:, None, None] & (jnp.arange(room) == 0)[None, :, None]
        runs = jnp.where(begins, entry[None, None], runs) + emitted[None]
        ended, open_ = logsumexp(runs + log_ends, axis=1), logsumexp(runs, axis=1)
        later = [(ended + log_prior[None])[:, None], (runs + log_goes_on)[:, :-1]]
        best = jnp.max(ended, axis=0)
        # A run follows a run of another task. A cut that keeps the task is summed in `later`.
        before = jnp.where(others, best[None], -jnp.inf)
        carry = jnp.concatenate(later, axis=1), jnp.max(before, axis=1) + log_prior
        closed = first_maximum(ended.T), first_maximum(before)
        return carry, (closed, jnp.max(open_, axis=0), first_maximum(open_.T))

    start = jnp.full((time, room, size), -jnp.inf, emitted.dtype), log_prior
    _, ((begun, earlier), log_open, open_since) = lax.scan(forward, start, (places, emitted))
    last = jnp.maximum(jnp.sum(real, dtype=jnp.int32) - 1, 0)
    final = first_maximum(log_open[last])

    def backward(run: tuple[Array, Array], place: Array) -> tuple[tuple, Array]:
        state, since = run
        other = earlier[place, state]
        state, since = select(place < since, (other, begun[place, other]), run)
        return (state, since), state

    _, states = lax.scan(backward, (final, open_since[last, final]), places, reverse=True)
    return jnp.where(real[0], log_open[last, final], 0.0), jnp.where(real, states, PAD)
