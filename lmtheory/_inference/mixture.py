"""The compiled operations of a mixture of tasks, on flat batches `[batch, time]` of any ids."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._numerics.arrays import in_pieces, size_of
from .._numerics.compiling import compiled
from .._numerics.logspace import float_dtype, logaddexp, logsumexp
from .._numerics.sums import RunningSum, add_up
from .._tasks.base import AbstractTasks, Progress
from .._text.tokens import PAD, screen
from . import tiles
from .execution import Execution
from .posterior import Posterior, summarize

T = TypeVar("T")


@final
class Mixture(eqx.Module):
    """A language without its names, so that languages of one shape share compiled programs."""

    tasks: AbstractTasks
    log_prior: Float[Array, " task"]
    eos: int | None = eqx.field(static=True)
    execution: Execution = eqx.field(static=True)

    def work(self, clean: Int[Array, "batch time"]) -> tuple[AbstractTasks, Array, Array, int]:
        """What `tiles` needs."""
        return self.tasks, self.log_weights, clean, self.execution.memory_budget

    def by_rows(self, function: Callable[[Any], T], batch: Any) -> T:
        """A function of each sequence's own numbers, on as many at a time as fit the budget."""
        size = len(jax.tree.leaves(batch)[0])
        room = tiles.cached(self.execution.memory_budget // float_dtype().itemsize)
        width = max(1, room // (8 * size_of(batch) // size))
        if width >= size:
            return function(batch)
        return in_pieces(lambda ids: function(jax.tree.map(lambda x: x[ids], batch)), size, width)

    def screen(
        self, tokens: Int[Array, "batch time"]
    ) -> tuple[Int[Array, "batch time"], Bool[Array, "batch time+1"]]:
        return screen(tokens, self.tasks.vocab_size, self.eos)

    def is_eos(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return jnp.zeros(tokens.shape, bool) if self.eos is None else tokens == self.eos

    @property
    def log_weights(self) -> Float[Array, " task"]:
        """The prior, in the dtype that inference runs in."""
        return self.log_prior.astype(float_dtype())


def ruled_out(log_joint: RunningSum, spoilt: Bool[Array, " *batch"]) -> RunningSum:
    return log_joint.only_if(~spoilt[..., None])


def scores(
    mixture: Mixture, clean: Int[Array, "batch time"], *, states: bool
) -> tuple[RunningSum, Any]:
    """log q(tokens | task) for screened tokens, and the states after them if they are asked for."""

    def kernel(tasks: AbstractTasks, _: Array, tokens: Array) -> tuple[Any, Any]:
        run = mixture.execution
        sums, state = run.read(tasks, tokens) if states else (run.sums(tasks, tokens), None)
        # In float64 the second float is not worth another array the size of the result.
        return (sums.value if float_dtype() == jnp.float64 else sums), state

    found, state = tiles.per_task(kernel, *mixture.work(clean), axis=1)
    return (found if isinstance(found, RunningSum) else RunningSum.of(found)), state


def _sums(mixture: Mixture, tokens: Int[Array, "batch time"]) -> RunningSum:
    clean, spoilt = mixture.screen(tokens)
    found, _ = scores(mixture, clean, states=False)
    found = found._replace(total=jnp.where(clean[:, :1] == PAD, 0.0, found.total))
    return ruled_out(found, spoilt[:, -1])


@compiled
def log_likelihoods(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> Float[Array, "batch task"]:
    return _sums(mixture, tokens).value


@compiled
def log_prob(mixture: Mixture, tokens: Int[Array, "batch time"]) -> Float[Array, " batch"]:
    def kernel(tasks: AbstractTasks, log_prior: Array, tokens: Array) -> Array:
        return logsumexp(mixture.execution.sums(tasks, tokens).value + log_prior[None])

    clean, spoilt = mixture.screen(tokens)
    total = tiles.merged(kernel, lambda x, y, _: logaddexp(x, y), *mixture.work(clean))
    return jnp.where(spoilt[:, -1], -jnp.inf, jnp.where(clean[:, 0] == PAD, 0.0, total))


@compiled
def posterior(mixture: Mixture, tokens: Int[Array, "batch time"]) -> Posterior:
    found = _sums(mixture, tokens)
    return mixture.by_rows(lambda rows: summarize(rows.add(mixture.log_weights[None])), found)


@compiled
def trajectory(mixture: Mixture, tokens: Int[Array, "batch time"]) -> Posterior:
    clean, spoilt = mixture.screen(tokens)
    log_joint = _rows(mixture, clean, lambda _, now: now.log_joint)
    return mixture.by_rows(summarize, ruled_out(log_joint, spoilt))


@compiled
def possible_rows(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> Bool[Array, "batch time+1"]:
    def kernel(tasks: AbstractTasks, log_prior: Array, tokens: Array) -> Array:
        return mixture.execution.along(tasks, log_prior, tokens, lambda now: now.possible)

    clean, spoilt = mixture.screen(tokens)
    return tiles.merged(kernel, lambda x, y, _: x | y, *mixture.work(clean)) & ~spoilt


@compiled
def next_log_probs(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time+1 vocab"], Bool[Array, "batch time+1"]]:
    def kernel(tasks: AbstractTasks, log_prior: Array, tokens: Array) -> _Prediction:
        log_mass = logsumexp(log_prior)
        log_probs, possible = mixture.execution.mixture_log_probs(tasks, log_prior, tokens)
        masses = jnp.full(len(tokens), log_mass)
        return _Prediction(masses, log_probs, possible & (log_mass > -jnp.inf))

    clean, spoilt = mixture.screen(tokens)
    _, log_probs, possible = tiles.merged(kernel, _mixed, *mixture.work(clean), predicting=True)
    if mixture.eos is not None:
        ended = jnp.pad(jnp.cumsum(mixture.is_eos(clean), axis=1), ((0, 0), (1, 0))) > 0
        log_probs = jnp.where(ended[..., None], -jnp.inf, log_probs)
    possible &= ~spoilt
    return jnp.where(possible[..., None], log_probs, jnp.nan), possible


@compiled
def beliefs(
    mixture: Mixture, tokens: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time+1 task hidden"], Bool[Array, "batch time+1"]]:
    clean, spoilt = mixture.screen(tokens)
    log_joint, log_beliefs = _rows(
        mixture, clean, lambda tasks, now: (now.log_joint, tasks.log_beliefs(now.state))
    )
    rows = Progress(None, ruled_out(log_joint, spoilt))
    joint = jnp.exp(rows.log_posterior[..., None] + log_beliefs.astype(float_dtype()))
    return jnp.where(rows.possible[..., None, None], joint, jnp.nan), rows.possible


def _rows(mixture: Mixture, clean: Array, observe: Callable[[AbstractTasks, Progress], T]) -> T:
    """Something with a leading task axis, after every prefix."""

    def kernel(tasks: AbstractTasks, log_prior: Array, tokens: Array) -> tuple[T, None]:
        return mixture.execution.along(
            tasks, log_prior, tokens, lambda now: observe(tasks, now)
        ), None

    return tiles.per_task(kernel, *mixture.work(clean), axis=2)[0]


class _Prediction(NamedTuple):
    """What a reader predicts who knows that the task is in some set."""

    log_mass: Float[Array, " batch"]
    """The set's prior."""
    log_probs: Float[Array, "batch time+1 vocab"]
    possible: Bool[Array, "batch time+1"]


def _mixed(
    first: _Prediction, second: _Prediction, tokens: Int[Array, "batch time"]
) -> _Prediction:
    """The reader of two sets together. Their own predictions say how the odds between them move."""
    both, sides = first.possible & second.possible, (first, second)
    taken = [
        jnp.take_along_axis(x.log_probs[:, :-1], jnp.maximum(tokens, 0)[..., None], axis=2)[..., 0]
        for x in sides
    ]
    counted = both & jnp.pad(tokens != PAD, ((0, 0), (1, 0)), constant_values=True)
    steps = [
        jnp.where(counted, jnp.column_stack([x.log_mass, moves]), 0.0)
        for x, moves in zip(sides, taken, strict=True)
    ]
    log_odds = add_up(lambda x: jnp.cumsum(x, axis=1), steps[0] - steps[1], both.shape[1]).value
    weighted = [
        jnp.where(
            x.possible[..., None],
            jnp.where(both, jax.nn.log_sigmoid(odds), 0.0)[..., None] + x.log_probs,
            -jnp.inf,
        )
        for x, odds in zip(sides, (log_odds, -log_odds), strict=True)
    ]
    log_mass = logaddexp(first.log_mass, second.log_mass)
    return _Prediction(log_mass, logaddexp(*weighted), first.possible | second.possible)
