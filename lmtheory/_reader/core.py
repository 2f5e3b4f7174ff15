"""A reader without its names, so that readers of one shape share their compiled programs."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arguments.module import Module, replaced
from .._execution.options import Execution
from .._execution.placement import Placement
from .._interface.process import AbstractProcess
from .._interface.solver import Solver
from .._interface.steps import Solution, State, Steps, Want
from .._numerics.logspace import float_dtype
from .._numerics.sums import side_by_side
from .._text.tokens import PAD
from .blocks import Attempt, TaskBlock, all_ok


class Core(Module):
    """Tasks, their prior, and how they are run. Its input is `Steps`."""

    parts: Any
    """A process. Or a tuple of cores, each of which a posterior reports as one task."""
    log_prior: Float[Array, " task"]
    execution: Execution = eqx.field(static=True)
    placements: tuple[Placement | None, ...] = eqx.field(static=True)
    """One for each block, if the tasks are sharded."""
    attempt: Attempt = eqx.field(static=True, default="both", kw_only=True)
    threads: int = eqx.field(static=True, default=1, kw_only=True)
    """How many copies of the program share the memory budget."""
    widened_for: np.dtype | None = eqx.field(static=True, default=None, kw_only=True)
    """The caller's precision, if the program turns its float32 arrays into float64."""
    told: Int[Array, ""] | None = eqx.field(default=None, kw_only=True)
    """The one task, if the reader is told it. Only its predictions may then be asked for."""

    def screened(self, rows: Any, read: Any = 0) -> tuple[Steps, Bool[Array, "batch prefix"]]:
        """Steps that are safe to read after `read` others, and the rows that cannot be reached."""
        if self.max_length is None:
            return rows, jnp.zeros((len(rows.y), rows.y.shape[1] + 1), bool)
        # A traced length cannot be refused. The steps past the limit are masked, so that the state
        # has room, and their rows are marked as impossible.
        over = jnp.cumsum(rows.mask, axis=1, dtype=jnp.int32) + read > self.max_length
        return rows._replace(mask=rows.mask & ~over), jnp.pad(over, ((0, 0), (1, 0)))

    def one_longer(self, steps: Steps) -> Steps:
        """With a masked step at the end, before which is the row after the last real one."""
        last = jax.tree.map(lambda x: x[:, -1:], steps)._replace(
            mask=jnp.zeros((len(steps.y), 1), bool)
        )
        return jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), steps, last)

    def ends(self, steps: Steps) -> Bool[Array, "batch time"]:
        """The steps after which none can follow."""
        return jnp.zeros_like(steps.mask)

    def unread(self, steps: Steps) -> Bool[Array, "batch time"]:
        """The steps that have no hidden state behind them."""
        return ~steps.mask

    @property
    def max_length(self) -> int | None:
        limits = (process.length_limit() for process in self.processes)
        return min((limit[0] for limit in limits if limit), default=None)

    @property
    def is_mixture(self) -> bool:
        return isinstance(self.parts, tuple)

    @property
    def processes(self) -> list[AbstractProcess]:
        return (
            [x for part in self.parts for x in part.processes] if self.is_mixture else [self.parts]
        )

    @property
    def task_blocks(self) -> list[AbstractProcess]:
        return [block for process in self.processes for block in process.task_blocks()]

    @property
    def result_dtype(self) -> np.dtype:
        """The caller's precision, whose rounding decides what counts as a tie."""
        return float_dtype() if self.widened_for is None else self.widened_for

    def solvers(self, length: int | None) -> list[Solver]:
        """That of each whole block, to be asked about its costs."""
        sized = (x if length is None else x.sized_for(length) for x in self.task_blocks)
        return [x.choose_solver(self.execution) for x in sized]

    def operations(self, want: Want, length: int | None) -> int:
        """About how many one step of one sequence takes."""
        return sum(x.operations(want) for x in self.solvers(length))

    def groups(self, length: int | None) -> list[list[TaskBlock]]:
        """The blocks of each part of a mixture, or else one group of all the blocks."""
        log_prior = self.log_prior.astype(float_dtype())
        if self.is_mixture:
            parts = (replaced(x, attempt=self.attempt, threads=self.threads) for x in self.parts)
            return [
                [x._replace(log_prior=x.log_prior + log_share) for x in part.blocks(length)]
                for part, log_share in zip(parts, log_prior, strict=True)
            ]
        processes = self.parts.task_blocks()
        placements = self.placements or (None,) * len(processes)
        # A sharded process also counts the copies that even out the shares. Its placement does not.
        sizes = [(where or x).num_tasks for x, where in zip(processes, placements, strict=True)]
        execution = self.execution._replace(
            memory_budget=-(-self.execution.memory_budget // self.threads)
        )
        firsts = np.cumsum([0, *sizes[:-1]]).tolist()
        each = zip(processes, jnp.split(log_prior, firsts[1:]), placements, strict=True)
        blocks = [TaskBlock(x, own, execution, at, self.attempt, length) for x, own, at in each]
        if self.told is not None:
            blocks = [x.only(self.told - first) for x, first in zip(blocks, firsts, strict=True)]
        return [blocks]

    def blocks(self, length: int | None) -> list[TaskBlock]:
        return [block for group in self.groups(length) for block in group]

    def per_task(
        self, want: Want, steps: Steps, blocks: list[TaskBlock], starts: State = None
    ) -> Solution:
        """The blocks' answers side by side. Their states stay apart, in a tuple."""
        each = []
        for block, start in zip(blocks, starts or [None] * len(blocks), strict=True):
            if want in ("beliefs", "smoothed", "best") and not block.process.has_hidden_states():
                each.append(self._in_one_state(block, want, steps))
            else:
                each.append(block.per_task(want, steps, start))
        hidden: Any = [x.hidden for x in each]
        if want in ("beliefs", "smoothed"):
            # A block with fewer hidden states gives the others probability 0.
            most = max(x.shape[3] for x in hidden)
            hidden = [jnp.pad(x, [(0, 0)] * 3 + [(0, most - x.shape[3])]) for x in hidden]
        return Solution(
            side_by_side([x.log_likelihoods for x in each]),
            tuple(x.state for x in each),
            None if hidden[0] is None else jnp.concatenate(hidden, axis=2),
            ok=all_ok([x.ok for x in each]),
        )

    def _in_one_state(self, block: TaskBlock, want: Want, steps: Steps) -> Solution:
        """Beside blocks that have hidden states, one that has none counts as having one."""
        found = block.per_task("trajectory" if want == "beliefs" else "scores", steps)
        shape = *steps.y.shape, len(block.log_prior)
        if want != "best":
            return found._replace(hidden=jnp.ones((*shape, 1), float_dtype()))
        path: Int[Array, "batch time"] = jnp.where(self.unread(steps), PAD, 0).astype(jnp.int32)
        return found._replace(hidden=jnp.broadcast_to(path[..., None], shape))
