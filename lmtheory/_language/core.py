"""What text adds to the one reader: tokens in place of steps, `eos`, and the row after the last."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._arguments.module import replaced
from .._execution.compiling import compiled
from .._interface.steps import State, Steps, Texts
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import in_pieces, select, size_of
from .._numerics.logspace import log_normalize
from .._numerics.sums import RunningSum
from .._reader import cursor, operations
from .._reader.blocks import Ok
from .._reader.core import Core
from .._reader.running import operation
from .._text.tokens import PAD, screen


class TextCore(Core):
    """Its input is any ids `[batch, time]`. An invalid one makes its text impossible."""

    eos: int | None = eqx.field(static=True)

    def screened(self, rows: Any, read: Any = 0) -> tuple[Steps, Bool[Array, "batch prefix"]]:
        size = self.parts.vocab_size
        if self.max_length is not None:  # A union's blocks need not know where its texts end.
            places = read + jnp.arange(rows.shape[1], dtype=jnp.int32)[None]
            # `size` is out of range, so `screen` spoils the text from that token on.
            rows = jnp.where((places >= self.max_length) & (rows != PAD), size, rows)
        clean, spoilt = screen(rows, size, self.eos)
        return Steps.of_tokens(clean), spoilt

    def one_longer(self, steps: Steps) -> Steps:
        return Steps.of_tokens(jnp.pad(steps.y, ((0, 0), (0, 1)), constant_values=PAD))

    def ends(self, steps: Steps) -> Bool[Array, "batch time"]:
        return self.is_eos(steps.y)

    def unread(self, steps: Steps) -> Bool[Array, "batch time"]:
        structure = self.parts.text_structure()
        period = (structure.every or 0) + 1
        due = (jnp.arange(steps.y.shape[1]) % period == period - 1)[None]
        return ~steps.mask | (due & structure.is_delimiter(steps.y))

    @property
    def max_length(self) -> int | None:
        return self.parts.text_structure().max_length

    def is_eos(self, tokens: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return jnp.zeros(tokens.shape, bool) if self.eos is None else tokens == self.eos

    def is_full(self, length: Int[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return (
            jnp.zeros(length.shape, bool) if self.max_length is None else length >= self.max_length
        )


@operation("predictions", lambda core: core.parts.vocab_size)
def next_log_probs(core: TextCore, tokens: Texts) -> tuple[tuple[Array, Array], Ok]:
    """The rows `[batch, time + 1, vocab]`, and which are possible."""
    return predicted(core, tokens)


@operation("predictions", lambda core: core.parts.vocab_size)
def told_log_probs(
    core: TextCore, tasks: Int[Array, " batch"], tokens: Texts
) -> tuple[tuple[Array, Array], Ok]:
    """The same under each text's own task, at a cost that does not grow with the tasks."""

    def one(task: Array, text: Array) -> Any:
        found = predicted(replaced(core, told=task), text[None])
        return jax.tree.map(lambda x: x[0], found)

    # Each text holds its own task's tables, and making a table takes some room again.
    time, held = tokens.shape[1], []

    def measure(task: Array) -> None:
        for block in replaced(core, told=task).blocks(time):
            solver, tasks = block.solver(block.process), len(block.log_prior)
            held.append(6 * size_of(solver.process) + tasks * solver.memory("predictions", time))

    # Only the sizes are wanted. Under `eval_shape` no table is made.
    jax.eval_shape(measure, tasks[0])
    at_once = core.execution.room // core.threads // (sum(held) + time * core.parts.vocab_size)
    return in_pieces(lambda i: jax.vmap(one)(tasks[i], tokens[i]), len(tokens), max(at_once, 1))


def predicted(core: TextCore, tokens: Texts) -> tuple[tuple[Array, Array], Ok]:
    steps, spoilt = core.screened(tokens)
    # The reader gives the law before each step, so one more step gives that after the last token.
    (found, possible), ok = operations.forecast_of(core, core.one_longer(steps), spoilt)
    log_probs = found.law.log_probs
    if core.eos is not None or core.max_length is not None:
        length = steps.mask.sum(axis=1, keepdims=True, dtype=jnp.int32)
        closed = core.ends(steps).any(axis=1, keepdims=True) | core.is_full(length)
        # An impossible text keeps its NaN, which `-inf` would pass off as a proper ending.
        closed &= possible & (jnp.arange(possible.shape[1], dtype=jnp.int32)[None] >= length)
        log_probs = jnp.where(closed[..., None], -jnp.inf, log_probs)
    return (log_probs, possible), ok


@compiled
def log_probs_ahead(core: TextCore, now: cursor.Cursor) -> Float[Array, "*batch vocab"]:
    closed = (now.ended | core.is_full(now.length)) & now.possible
    return jnp.where(closed[..., None], -jnp.inf, cursor.next_law(core, now, None).log_probs)


class Progress(eqx.Module):
    """All that the Bayes reader keeps of one text, for a search that walks from token to token."""

    state: State
    log_joint: RunningSum
    """log q(task, history)."""

    def after(self, tasks: AbstractTasks, token: Int[Array, ""]) -> "Progress":
        """One token on. Padding changes nothing."""
        # The family sees a valid id even at padding, and its answer is then thrown away.
        real, token = token != PAD, jnp.maximum(token, 0)
        log_probs = jnp.where(real, tasks.token_log_probs(self.state, token), 0.0)
        state = select(real, tasks.advance(self.state, token), self.state)
        return Progress(state, self.log_joint.add(log_probs))

    @property
    def log_posterior(self) -> Float[Array, "*batch task"]:
        return log_normalize(self.log_joint.split()[0])

    def next_log_probs(self, tasks: AbstractTasks) -> Float[Array, " vocab"]:
        return tasks.next_law(self.state, None).mixed(self.log_joint.split()[0]).log_probs
