"""The solver that serves every process, and that the faster ones extend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._arguments.limits import check_work
from .._execution import retry
from .._execution.options import Execution
from .._numerics.arrays import in_dtypes_of, select, size_of
from .._numerics.logspace import float_dtype, safe_log
from .._numerics.loops import long_scan
from .._numerics.sums import RunningSum
from .._numerics.underflow import least_finite
from .laws import AbstractLaw, Categorical
from .steps import Request, Solution, State, Steps, Want
from .trellis import Restarts, Trellis

T = TypeVar("T")


@dataclass(frozen=True)
class Solver:
    """Reads a batch of sequences under every task of a process, a step at a time in log space.

    A subclass overrides `solve` for the requests that it can answer faster, and passes the others
    to `super()`. A solver is made inside a compiled function, so it may hold traced arrays.
    It is also made outside, to be asked for its `operations`, so making one should compute nothing.
    Where `execution.avoids_loops`, as on an accelerator, take a form with no loop over the steps if
    you have one.
    """

    process: Any
    """The `AbstractProcess`, with the tasks of one tile."""
    execution: Execution = field(default_factory=Execution)
    is_short: ClassVar[bool] = False
    """Whether sequences have at most some thousands of steps, which makes float64 sums cheaper."""

    def solve(self, request: Request) -> Solution:
        """Answer a request.

        Args:
            request: What is wanted, and of which steps.

        Returns:
            The fields that answer it, and the sequences for which they can be trusted.
        """
        want, steps = request.want, request.steps
        if want == "predictions":
            return self._predicted(request)
        if want in ("smoothed", "best"):
            trellis = self.trellis(steps)
            return (trellis.smooth if want == "smoothed" else trellis.decode)(steps.mask)

        def observe(sums: RunningSum, states: State, _: Any) -> Solution | None:
            if want == "beliefs":
                beliefs = jax.vmap(self.process.belief_vectors, axis_size=len(steps.y))(states)
                return Solution(sums, hidden=beliefs.astype(float_dtype()))
            return Solution(sums) if want == "trajectory" else None

        sums, states, rows = self.along(steps, observe, start=request.start)
        return rows or Solution(sums, states if want == "states" else None)

    def fallback(self) -> "Solver":
        """The solver for the sequences that this one marks as not `ok`. It must be right for all.

        Returns:
            By default, the plain solver of the same process.
        """
        return Solver(self.process, self.execution)

    def memory(self, want: Want, length: int) -> int:
        """About how many numbers `solve` holds at once for one sequence and one task.

        Args:
            want: What is asked for.
            length: The steps in a sequence.

        Returns:
            The number by which tiles are cut to fit the memory budget.
        """
        # The factors are allowances for the copies that a step makes, and not exact counts.
        lane = 8 + 6 * self.state_size + 3 * self.process.law_size
        if want not in ("smoothed", "best"):
            return lane
        # The default trellis stores a matrix of moves for every step.
        return lane + 3 * length * (self.hidden_size + 1) ** 2

    def operations(self, want: Want) -> int:
        """About how many operations one step of one sequence takes, under all the tasks.

        Args:
            want: What is asked for.

        Returns:
            The number by which a batch is shared among a CPU's cores. It must be quick to find.
        """
        return 8 * self.process.num_tasks * self.process.law_size

    def suits_float32(self, want: Want) -> bool:
        """Whether float32 is faster than float64 on a CPU, and will seldom need the fallback.

        If not, a process that `allows_float64` goes straight to float64.

        Args:
            want: What is asked for. The tables are known, and the answer must be quick to find.

        Returns:
            By default, False.
        """
        return False

    @property
    def state_size(self) -> int:
        """The numbers in one task's state."""
        size = size_of(jax.eval_shape(lambda: self.process.initial_state()))
        return -(-size // self.process.num_tasks)

    @property
    def hidden_size(self) -> int:
        """The number of one task's hidden states."""
        process = self.process
        return jax.eval_shape(lambda: process.log_beliefs(process.initial_state())).shape[1]

    def step(self, states: State, step: Steps) -> tuple[State, RunningSum, AbstractLaw]:
        """Read one step of every sequence. Override it if a batch is faster in its own layout.

        Args:
            states: One for each sequence.
            step: Arrays `[batch, ...]`. A masked step must leave its state as it is.

        Returns:
            The new states. Then the log-probability of each observation and the law that was
            predicted for it, both `[batch, task]`. XLA leaves out what is not used.
        """

        def one(state: State, step: Steps) -> tuple[State, RunningSum, AbstractLaw]:
            step, own = _readable(step), self.process
            terms = RunningSum.of(own.step_log_probs(state, step), own.step_hits(state, step))
            after = select(step.mask, own.after_step(state, step), state)
            return after, terms, own.next_law(state, step.x)

        return jax.vmap(one)(states, step)

    def along(
        self,
        steps: Steps,
        observe: Callable[[RunningSum, State, Any], T],
        log_prior: Float[Array, "*batch task"] | None = None,
        start: State = None,
        relative: bool = False,
    ) -> tuple[RunningSum, State, T]:
        """The loop over the steps, and Bayes' rule.

        Args:
            steps: What is read.
            observe: Called before each step, with the sums so far, the states and the tasks' laws.
            log_prior: What the sums start from, by default 0.
            start: The states to go on from, by default the initial one.
            relative: Whether to take the leading task's sum off all of them after each `observe`.

        Returns:
            The last sums `[batch, task]`, the last states, and what was observed `[batch, time]`.
        """
        check_work(
            steps.y.shape[1] * self.state_size,  # The choice of state at a masked step copies it.
            "Reading a text of this length",
            "Every token passes over these tasks' whole state. Use shorter texts.",
        )

        # float64 needs no second float for a sum that stays small, or that has few terms.
        plainly = float_dtype() == jnp.float64 and (relative or self.is_short)

        def advance(now: tuple[RunningSum, State], step: Steps) -> tuple[tuple, T]:
            # Only differences between tasks enter a prediction, and small sums keep more of them.
            sums = now[0].add(-now[0].split()[1][:, None]) if relative else now[0]
            states, terms, law = self.step(now[1], step)
            sums = sums.plus(terms.where(step.mask[:, None]))
            sums = sums._replace(error=now[0].error) if plainly else sums
            return (sums, states), observe(*now, law)

        sums, states = self.opening(steps, log_prior, start)
        by_time = _swapped(steps)
        end, rows = long_scan(advance, (sums, states), by_time, jax.tree.map(lambda _: 0, by_time))
        return *end, _swapped(rows)

    def opening(self, steps: Steps, log_prior: Any, start: State) -> tuple[RunningSum, State]:
        """What `along` begins with, from its arguments: the sums and states of a whole batch."""
        batch = len(steps.y)
        log_prior = jnp.zeros((), float_dtype()) if log_prior is None else log_prior
        if start is None:
            start = self.process.initial_state()
            start = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *jnp.shape(x))), start)
        sums = jnp.broadcast_to(log_prior, (batch, self.process.num_tasks))
        # A loop's carry cannot change its structure, so any count of hits must start here.
        hits = jax.eval_shape(jax.vmap(self.process.step_hits), start, _first(steps))
        return RunningSum.of(sums, None if hits is None else jnp.zeros(sums.shape)), start

    def trellis(self, steps: Steps, restarts: Restarts = None) -> Trellis:
        """How these steps move the hidden states. By default, by the process's `hidden_moves`.

        Args:
            steps: What is read.
            restarts: Steps that are not read, and after which every task starts afresh.

        Returns:
            What the smoother and the decoder work on.
        """
        process = self.process
        log_initial = process.log_beliefs(process.initial_state()).astype(float_dtype())
        moves = self.at_each_step(process.hidden_moves, steps, restarts).astype(float_dtype())
        return Trellis.of_matrices(log_initial, moves, lambda here: here)

    def at_each_step(
        self, function: Callable[[State, Steps], T], steps: Steps, restarts: Restarts = None
    ) -> T:
        """A function of one sequence's state and its next step, stacked to `[time, batch, ...]`."""

        def advance(states: State, here: tuple[Steps, Restarts]) -> tuple[State, T]:
            (step, again), after = here, self.step(states, here[0])[0]
            if again is not None:
                after = jax.vmap(select)(again, first, after)
            return after, jax.vmap(function)(states, _readable(step))

        _, first = self.opening(steps, None, None)
        inputs: Any = _swapped((steps, restarts))
        return jax.lax.scan(advance, first, inputs)[1]

    def restarting(self, process: Any) -> "Solver":
        """For `lt.Delimited`: the solver of these tasks with a token that starts them afresh.

        Args:
            process: The family with that one more token, which has weight 1 under every task.

        Returns:
            By default, the plain solver of that family.
        """
        return Solver(process, self.execution)

    def linear_laws(self) -> Callable[[State], tuple[Float[Array, "task vocab"], Array]]:
        """For a family that reads these tasks in linear space, as `lt.SwitchingTasks` does.

        Returns:
            A function from a state to the next token's probabilities, and a floor under the logs
            of those above 0. What can be made before the loop is made here.
        """

        def laws(state: State) -> tuple[Array, Array]:
            log_laws = self.process.next_law(state, None).log_probs.astype(float_dtype())
            return jnp.exp(log_laws), least_finite(log_laws)

        return laws

    def _predicted(self, request: Request) -> Solution:
        def observe(sums: RunningSum, _: State, law: AbstractLaw) -> tuple:
            relative, shift = sums.split()
            if relative.dtype != jnp.float64:
                return law.mixed(relative), sums.summed(), shift
            # With no second float, one maximum and one exponential serve the law and the evidence.
            rest = safe_log(jnp.sum(jnp.exp(sums.leading - shift[:, None]), axis=1))
            return law.mixed(sums.leading), RunningSum.of(shift, sums.most_hits).add(rest), shift

        end, _, rows = self.along(request.steps, observe, request.log_prior, relative=True)
        law, before, shifts = rows
        # Such a law gives the probability of each observation itself: see `completed`.
        if isinstance(law, Categorical):
            return Solution(law=law)
        # A density is the ratio of two evidences. That needs no more exponentials than the mixing.
        after = jax.tree.map(lambda x, y: jnp.hstack([x[:, 1:], y[:, None]]), before, end.summed())
        return Solution(law=law, log_probs=after.minus(before.add(-shifts)))


def solved(solver: Solver, request: Request) -> Solution:
    """The solution with every sequence right, from a program that holds the fallback too."""
    fast = solver.solve(request)
    if fast.ok is None:
        return fast
    ok, fast, slow = fast.ok, completed(fast, request), solver.fallback()

    def again(rows: tuple[Steps, State]) -> Solution:
        some = request._replace(steps=rows[0], start=rows[1])
        # Both branches of a conditional must have one structure and the same dtypes.
        return in_dtypes_of(fast, completed(slow.solve(some), some))

    # A piece must also fit the budget, which only the fast route did.
    size = max(retry.piece_size(len(ok), solver.operations(request.want)), 8)
    lane = slow.memory(request.want, request.steps.y.shape[1]) * slow.process.num_tasks
    size = min(size, max(solver.execution.room // lane, 1))
    return retry.in_program(ok, fast, again, (request.steps, request.start), size)


def completed(solution: Solution, request: Request) -> Solution:
    """In the one structure that all solvers' answers to this request share, without `ok`."""
    state = solution.state if request.want == "states" else None
    if request.want != "predictions":
        return Solution(solution.log_likelihoods, state, solution.hidden)
    terms = solution.log_probs or RunningSum.of(solution.law.log_prob(request.steps.y))
    return Solution(law=solution.law, log_probs=terms.where(request.steps.mask))


def _readable(step: Steps) -> Steps:
    """A process never sees padding, which as an index would wrap around."""
    return step._replace(y=jnp.where(step.mask, step.y, jnp.zeros_like(step.y)))


def _first(steps: Steps) -> Steps:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(x), *x.shape[2:]), x.dtype), steps)


def _swapped(tree: T) -> T:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)
