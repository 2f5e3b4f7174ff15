"""The compiled operations of the Bayes reader, on flat batches `[batch, time]` of any ids."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeAlias, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._execution import cores, tiling
from .._execution.options import Execution
from .._execution.tile import Tile
from .._kernels.base import Kernel, State
from .._kernels.merging import SetPrediction, merged_predictions
from .._numerics.compiling import compiled
from .._numerics.logspace import float_dtype, logaddexp, logsumexp
from .._numerics.module import replaced
from .._numerics.sums import RunningSum
from .._numerics.tables import is_traced
from .._tasks.base import AbstractTasks, footprint, kernel_of
from .._text.tokens import PAD, screen
from .posterior import Posterior, summarize

T = TypeVar("T")

Work: TypeAlias = Callable[[Kernel, Tile], T]


@final
class Reader(eqx.Module):
    """A language without its names, so that languages of one shape share compiled programs."""

    tasks: AbstractTasks
    log_prior: Float[Array, " task"]
    eos: int | None = eqx.field(static=True)
    execution: Execution = eqx.field(static=True)

    def tile(self, clean: Int[Array, "batch time"], state: State = None) -> Tile:
        return Tile(self.tasks, self.log_weights, clean, state)

    def sized(self, length: int) -> "Reader":
        """For texts of at most so many tokens, where no state outlives the call."""
        tasks = self.tasks._sized(length)
        return self if tasks is self.tasks else replaced(self, tasks=tasks)

    def per_task(
        self, work: Work[tuple[T, Any]], tile: Tile, axis: int, *, back: bool = False
    ) -> tuple[T, Any]:
        """`tiling.per_task`, for work that is given each tile's kernel. Its rows are tokens."""
        cost = footprint(self.tasks, self.execution, tile.rows.shape[1], False, back)
        return tiling.per_task(self._on_tile(work), tile, cost, self.execution, axis)

    def merged(
        self,
        work: Work[T],
        merge: Callable[[T, T, Any], T],
        tile: Tile,
        *,
        predicting: bool = False,
    ) -> T:
        """`tiling.merged`, likewise."""
        time = tile.rows.shape[1] if eqx.is_array(tile.rows) else 1
        cost = footprint(self.tasks, self.execution, time, predicting)
        return tiling.merged(self._on_tile(work), merge, tile, cost, self.execution)

    def _on_tile(self, work: Work[T]) -> Callable[[Tile], T]:
        return lambda tile: work(kernel_of(tile.tasks._built(), self.execution), tile)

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


def operation(
    doubted: Callable[[Any], Array],
    width: Callable[[AbstractTasks], int] = lambda _: 0,
    *,
    predicting: bool = False,
    streams: bool = False,
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """`compiled`, for a function of a reader and of arrays whose rows end with the tokens'.

    For known input, it leaves out the kernels' slow routes until a text needs one, and shares a
    large batch among the cores. `doubted` finds the NaN that marks such a text in the result,
    and `width` is about how many numbers the result has for each token. With `streams`, states
    come in or go out, so they must keep their full size.
    """

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        def marked(reader: Reader, rows: tuple) -> tuple[T, Array]:
            result = function(reader, *rows)
            doubts = doubted(result)
            return result, jnp.any(doubts, axis=tuple(range(1, doubts.ndim)))

        general, known = compiled(function), compiled(marked)
        disappointed = set()  # The kinds of family that have needed a slow route, and keep it.

        @wraps(function)
        def call(reader: Reader, *rows: Any) -> T:
            run, tokens = reader.execution, rows[-1]
            reader = reader if streams else reader.sized(tokens.shape[-1])
            if run.placement or is_traced((reader, rows, jax.device_put(0))):
                return general(reader, *rows)
            size = tokens.size * width(reader.tasks)
            effort = size + tokens.size * kernel_of(reader.tasks, run).effort(predicting)
            alike = {np.shape(x)[:1] for x in jax.tree.leaves(rows)} == {tokens.shape[:-1]}
            parts = cores.count_parts(len(tokens), effort) if alike else 1
            pieces = cores.count_pieces(len(tokens), parts, size)
            leaves, structure = jax.tree.flatten(reader.tasks)
            kind = structure, *map(np.shape, leaves), float_dtype()
            while True:
                run = run._replace(hopeful=kind not in disappointed)
                share = run._replace(memory_budget=-(-run.memory_budget // parts))
                own = partial(known, replaced(reader, execution=share))
                result, doubts = cores.in_parts(own, rows, parts, pieces)
                if not (run.hopeful and np.asarray(doubts).any()):
                    return result
                disappointed.add(kind)

        return call

    return decorate


def _nan_evidence(posterior: Posterior) -> Array:
    return jnp.isnan(posterior.log_evidence)


def _nan_though_possible(result: tuple[Array, Array]) -> Array:
    rows, possible = result
    return jnp.isnan(rows.reshape(*possible.shape, -1)[..., 0]) & possible


def added(first: Array, second: Array, _: Any) -> Array:
    """Merges the log-masses of two sets of tasks."""
    return logaddexp(first, second)


def ruled_out(log_joint: RunningSum, spoilt: Bool[Array, " *batch"]) -> RunningSum:
    return log_joint.only_if(~spoilt[..., None])


def scores(
    reader: Reader, clean: Int[Array, "batch time"], start: State = None, *, states: bool
) -> tuple[RunningSum, State]:
    """log q(tokens | task) for screened tokens, and the states after them if they are asked for."""

    def work(kernel: Kernel, tile: Tile) -> tuple[Any, State]:
        sums, state = (
            kernel.read(tile.rows, tile.state) if states else (kernel.sums(tile.rows), None)
        )
        # In float64 the second float is not worth another array the size of the result.
        return (sums.value if float_dtype() == jnp.float64 else sums), state

    found, state = reader.per_task(work, reader.tile(clean, start), axis=1)
    return (found if isinstance(found, RunningSum) else RunningSum.of(found)), state


def _sums(reader: Reader, tokens: Int[Array, "batch time"]) -> RunningSum:
    clean, spoilt = reader.screen(tokens)
    found, _ = scores(reader, clean, states=False)
    found = found._replace(total=jnp.where(clean[:, :1] == PAD, 0.0, found.total))
    return ruled_out(found, spoilt[:, -1])


@operation(jnp.isnan)
def log_likelihoods(reader: Reader, tokens: Int[Array, "batch time"]) -> Float[Array, "batch task"]:
    return _sums(reader, tokens).value


@operation(jnp.isnan)
def log_prob(reader: Reader, tokens: Int[Array, "batch time"]) -> Float[Array, " batch"]:
    def work(kernel: Kernel, tile: Tile) -> Array:
        return logsumexp(kernel.sums(tile.rows).value + tile.log_weights[None])

    clean, spoilt = reader.screen(tokens)
    total = reader.merged(work, added, reader.tile(clean))
    return jnp.where(spoilt[:, -1], -jnp.inf, jnp.where(clean[:, 0] == PAD, 0.0, total))


@operation(_nan_evidence)
def posterior(reader: Reader, tokens: Int[Array, "batch time"]) -> Posterior:
    found = _sums(reader, tokens)
    return tiling.each_row(
        lambda rows: summarize(rows.add(reader.log_weights[None])), found, reader.execution
    )


@operation(_nan_evidence, lambda tasks: 2 * tasks.num_tasks)
def trajectory(reader: Reader, tokens: Int[Array, "batch time"]) -> Posterior:
    clean, spoilt = reader.screen(tokens)
    log_joint = _rows(reader, clean, lambda kernel: kernel.trajectory)
    return tiling.each_row(summarize, ruled_out(log_joint, spoilt), reader.execution)


@compiled
def possible_rows(reader: Reader, tokens: Int[Array, "batch time"]) -> Bool[Array, "batch time+1"]:
    def work(kernel: Kernel, tile: Tile) -> Array:
        return kernel.rows(tile.log_weights, tile.rows, lambda now: now.possible)

    reader = reader.sized(tokens.shape[1])
    clean, spoilt = reader.screen(tokens)
    return reader.merged(work, lambda x, y, _: x | y, reader.tile(clean)) & ~spoilt


@operation(_nan_though_possible, lambda tasks: tasks.vocab_size, predicting=True)
def next_log_probs(
    reader: Reader, tokens: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time+1 vocab"], Bool[Array, "batch time+1"]]:
    def work(kernel: Kernel, tile: Tile) -> SetPrediction:
        return SetPrediction.of(kernel, tile.log_weights, tile.rows)

    clean, spoilt = reader.screen(tokens)
    _, log_probs, possible = reader.merged(
        work, merged_predictions, reader.tile(clean), predicting=True
    )
    if reader.eos is not None:
        ended = jnp.pad(jnp.cumsum(reader.is_eos(clean), axis=1), ((0, 0), (1, 0))) > 0
        log_probs = jnp.where(ended[..., None], -jnp.inf, log_probs)
    possible &= ~spoilt
    return jnp.where(possible[..., None], log_probs, jnp.nan), possible


def count_beliefs(tasks: AbstractTasks) -> int:
    tasks = tasks._sized(1)
    return jax.eval_shape(lambda: tasks.log_beliefs(tasks.initial_state())).size


@operation(_nan_though_possible, count_beliefs)
def beliefs(
    reader: Reader, tokens: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time+1 task hidden"], Bool[Array, "batch time+1"]]:
    clean, spoilt = reader.screen(tokens)
    log_joint, given_task = _rows(reader, clean, lambda kernel: kernel.beliefs)
    weights = jnp.exp(ruled_out(log_joint, spoilt).split()[0])
    totals = jnp.sum(weights, axis=2, keepdims=True)
    possible = totals != 0
    joint = (weights / jnp.where(possible, totals, 1.0))[..., None] * given_task
    return jnp.where(possible[..., None], joint, jnp.nan), possible[..., 0]


def _rows(
    reader: Reader, clean: Array, method: Callable[[Kernel], Callable[[Array, Array], T]]
) -> T:
    """Something with a leading task axis, after every prefix."""

    def work(kernel: Kernel, tile: Tile) -> tuple[T, None]:
        return method(kernel)(tile.log_weights, tile.rows), None

    return reader.per_task(work, reader.tile(clean), axis=2)[0]
