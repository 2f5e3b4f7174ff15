"""The solver of a process that can give every task's law before every step in one go."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arguments.limits import kind_of
from .._interface.laws import Categorical
from .._interface.solver import Solver
from .._interface.steps import Request, Solution, Want
from .._interface.tasks import AbstractTasks
from .._numerics.loops import long_scan
from .._numerics.sums import RunningSum, over_time
from .._text.tokens import repeat_last_row

T = TypeVar("T")


@dataclass(frozen=True)
class AbstractRowsSolver(Solver, abc.ABC):
    """Give `rows`, and the scores, the trajectories and the predictions are read off them.

    Override `memory` too if `rows` holds much more than its result.
    """

    serves: ClassVar[tuple[Want, ...]] = ("scores", "trajectory", "predictions")
    """The requests that are answered from the rows. The others go a step at a time."""

    @abc.abstractmethod
    def rows(self, request: Request) -> Solution:
        """What each task predicts before each step, from the unmasked steps before it.

        Args:
            request: Its steps are read. In text, the rows after the first padding are not used.

        Returns:
            `law`, with the leading axes `[batch, time, task]`, and perhaps `ok`. If `log_probs` is
            given with those axes too, only "predictions" needs the law.
        """

    def solve(self, request: Request) -> Solution:
        if request.want not in self.serves:
            return super().solve(request)
        rows, steps = self._checked_rows(request), request.steps
        terms = rows.log_probs or RunningSum.of(rows.law.log_prob(steps.y[..., None]))
        terms = terms.where(steps.mask[..., None])
        if request.want != "predictions":
            return Solution(over_time(terms, rows=request.want == "trajectory"), ok=rows.ok)
        law, log_probs = mixture(jnp.asarray(request.log_prior)[None], rows.law, terms)
        # `rows` may give anything after the first padding, so the last real row is repeated there.
        if isinstance(self.process, AbstractTasks):
            law = Categorical(repeat_last_row(law.log_probs, steps.y))
        return Solution(law=law, log_probs=log_probs, ok=rows.ok)

    def memory(self, want: Want, length: int) -> int:
        return super().memory(want, length) + 4 * length * self.process.law_size

    def _checked_rows(self, request: Request) -> Solution:
        rows, name = self.rows(request), f"{type(self).__name__}.rows"
        if not isinstance(rows, Solution):
            raise TypeError(f"{name} must return Solution(law=...), but gave {kind_of(rows)}.")
        wanted = *request.steps.y.shape, self.process.num_tasks
        if (found := jax.tree.leaves((rows.log_probs, rows.law))[0].shape)[:3] != wanted:
            raise ValueError(f"{name} must give [batch, time, task] = {wanted}, but gave {found}.")
        return rows


def mixture(
    log_prior: Float[Array, "#batch task"], laws: Any, terms: RunningSum
) -> tuple[Any, RunningSum | None]:
    """Bayes' rule on all rows at once: the mixed laws, and the log-probability of each step.

    `laws` and `terms` are the same for each task, `[batch, time, task]`. A categorical law holds
    the second result itself, which is then None.
    """
    # With one task there is nothing to weigh, and no sum over time is needed.
    if log_prior.shape[1] == 1 and isinstance(laws, Categorical):
        return jax.tree.map(lambda x: x[:, :, 0], laws), None
    before = over_time(terms, rows=True).add(log_prior[:, None])
    law = laws.mixed(before.split()[0])
    if isinstance(law, Categorical):
        return law, None
    return law, before.plus(terms).summed().minus(before.summed())


def scan_steps(step: Callable[[Any, Any], tuple[Any, T]], start: Any, inputs: Any) -> T:
    """A loop over every sequence of a batch, whose gradient keeps few of its states.

    Unlike the plain solver it never holds a state still, so XLA updates a large one in place.

    Args:
        step: From one sequence's state and one step's input, to the next state and a row.
        start: The first state.
        inputs: Arrays `[batch, time, ...]`, such as tokens with their padding set to 0.

    Returns:
        The rows, stacked to `[batch, time, ...]`.
    """
    batch, idle = len(jax.tree.leaves(inputs)[0]), jax.tree.map(lambda _: 0, inputs)
    return jax.vmap(lambda own: long_scan(step, start, own, idle, batch)[1])(inputs)
