"""The face of the Bayes reader for steps of any kind, each an optional input and an observation."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, final

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.containers import require_no_names
from .._arguments.limits import check_size, count, kind_of, require
from .._arguments.module import Module
from .._arguments.precision import MOST_TOKENS, warn_of_tokens
from .._arguments.series import as_numbers
from .._arguments.tables import TableLike, is_traced, log_table, namespace
from .._execution.rows import on_flat
from .._interface.process import AbstractProcess, count_beliefs, require_length
from .._interface.steps import Steps
from .._interface.tasks import AbstractTasks
from .._storage.saving import saved_as
from .._text.tokens import broadcast_batches
from . import cursor, operations
from .bayes import AbstractBayes, core_of
from .core import Core
from .cursor import Cursor
from .errors import ImpossibleEvidence, require_no_nan
from .inputs import as_steps
from .operations import Decoding
from .posterior import Posterior
from .widening import may_drift, warn_of_stream


@saved_as("reader", logs=["log_prior"], parts=["process"])
class Reader(AbstractBayes):
    """A process with a prior over its tasks, and its exact Bayes reader.

    Methods take observations `y` `[..., time]` and inputs `x` `[..., time, ...]`, or None for no
    inputs. They work under `jit`, `vmap` and `grad`. A `mask` of y's shape is False at steps to
    leave out, such as padding. Such a step is predicted, but not learned from, and its
    log-probability is 0.

    Steps that no task explains raise `lt.ImpossibleEvidence`. With `throw=False`, or under a trace,
    the results from there on are NaN.

    Args:
        process: The tasks. Or a list of readers, each of which then counts as one task.
        prior: q(task), uniform by default.
    """

    impossible: ClassVar[str] = "No task explains y at step {step} of sequence {sequence}."
    """The message of `lt.ImpossibleEvidence`, which a subclass may make more helpful."""
    input_rank: ClassVar[int | None] = None
    """The axes of one input, if a subclass knows. A stream can then take many inputs at once."""

    def __init__(
        self, process: "AbstractProcess | Sequence[Reader]", prior: TableLike | None = None
    ) -> None:
        if isinstance(process, AbstractTasks):
            raise TypeError(
                f"{type(process).__name__} is a family of texts. Read it with lt.Language."
            )
        if isinstance(process, list | tuple) and process:
            for part in process:
                require(part, Reader, "Each part of a mixture")
            self._tasks, size = tuple(process), len(process)
            # If any part is sharded, the mixture must run on its mesh.
            self.execution = next((x for x in process if x.mesh), process[0]).execution
        elif isinstance(process, AbstractProcess):
            self._tasks, size = process, count(process.num_tasks, "num_tasks", 1)
        else:
            raise TypeError(
                "process must be an lt.extend.AbstractProcess or a list of readers, but is "
                f"{kind_of(process)}."
            )
        require_no_names(prior, "prior")
        self.log_prior = log_table(
            np.full(size, 1 / size) if prior is None else prior, "prior", task_=size
        )

    @property
    def process(self) -> Any:
        """The process, or a mixture's readers. If the tasks are sharded, this gathers them."""
        return self._whole

    def as_steps(self, x: Any, y: Any, mask: Any = None) -> Steps:
        """Check what a user passed, as every method does. A subclass may take other forms of input.

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.

        Returns:
            Arrays `[..., time]`, on the host unless they are traced.
        """
        return as_steps(self._core().processes, x, y, mask)

    def as_history(self, x: Any, y: Any, mask: Any = None) -> Steps:
        """`as_steps`, for steps that a stream goes on from. Override it if a last step is special.

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.

        Returns:
            By default, what `as_steps` does.
        """
        return self.as_steps(x, y, mask)

    def predict(self, x: Any, y: Any, mask: Any = None, *, throw: bool = True) -> Any:
        """The law of each observation, given the steps before it and its own input.

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.
            throw: Whether impossible steps are an error, or give NaN.

        Returns:
            A `Forecast`: the laws, and the log-probability of what was observed.
        """
        core, steps = self._core(), self.as_steps(x, y, mask)
        width = steps.y.shape[-1] * core.processes[0].law_size
        found, possible = _each(core, operations.forecast, steps, width)
        return self._rows(found, possible, steps, 0, throw)

    def log_prob(self, x: Any, y: Any, mask: Any = None) -> Float[Array, " *batch"]:
        """The log of the evidence: q(all the observations | the inputs), over all tasks.

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.

        Returns:
            One number for each sequence.
        """
        return _each(self._core(), operations.log_prob, self.as_steps(x, y, mask), 1)

    def posterior(self, x: Any, y: Any, mask: Any = None, *, throw: bool = True) -> Posterior:
        """What the reader believes of the task after all the steps.

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.
            throw: Whether impossible steps are an error, or give NaN.

        Returns:
            The probability of each task, the dominant one, and the ambiguity.
        """
        steps = self.as_steps(x, y, mask)
        found = _each(self._core(), operations.posterior, steps, self.num_tasks)
        return self._explained(found, found.possible, steps, throw)

    def posterior_trajectory(
        self, x: Any, y: Any, mask: Any = None, *, throw: bool = True
    ) -> Posterior:
        """The posterior over tasks after every number of steps.

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.
            throw: Whether impossible steps are an error, or give NaN.

        Returns:
            A posterior over `[..., time + 1, task]`, whose row t follows the first t steps.
        """
        steps = self.as_steps(x, y, mask)
        width = 2 * (steps.y.shape[-1] + 1) * self.num_tasks
        found = _each(self._core(), operations.trajectory, steps, width)
        return self._rows(found, found.possible, steps, 1, throw)

    def beliefs(
        self, x: Any, y: Any, mask: Any = None, *, smoothed: bool = False, throw: bool = True
    ) -> Float[Array, "*batch time+1 task hidden"]:
        """What the reader believes of the task and its hidden state, after every number of steps.

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.
            smoothed: Whether each row is given all the steps. That needs `hidden_moves`.
            throw: Whether impossible steps are an error, or give NaN.

        Returns:
            Row t is the law of the task and of the state behind step t, counting from 1.
        """
        steps = self.as_steps(x, y, mask)
        operation = operations.smoothed if smoothed else operations.beliefs
        width = (steps.y.shape[-1] + 1) * self._count_beliefs()
        found, possible = _each(self._core(), operation, steps, width)
        return self._rows(found, possible, steps, 1, throw)

    def most_likely_states(
        self, x: Any, y: Any, mask: Any = None, *, throw: bool = True
    ) -> Decoding:
        """The one task and sequence of hidden states that best explain the steps (Viterbi).

        Args:
            x: The inputs.
            y: The observations.
            mask: Which steps count; by default all.
            throw: Whether impossible steps are an error, or give -1.

        Returns:
            The task, a state for each step, and their joint log-probability with the observations.
        """
        # Counting the beliefs raises the error for a reader that has no hidden states.
        steps, _ = self.as_steps(x, y, mask), self._count_beliefs()
        found = _each(self._core(), operations.decoded, steps, steps.y.shape[-1] * self.num_tasks)
        found = found._replace(states=found.states[..., : steps.y.shape[-1]])
        return self._explained(found, found.task >= 0, steps, throw)

    def condition(
        self, x: Any = None, y: Any = None, mask: Any = None, *, throw: bool = True
    ) -> "StepStream":
        """Read some steps once, or none, to go on from there at a constant cost for each step.

        Args:
            x: The inputs so far.
            y: The observations so far.
            mask: Which steps count; by default all.
            throw: Whether impossible steps are an error, or give NaN.

        Returns:
            A stream, which can be extended, branched and asked for predictions.
        """
        stream = StepStream(self, cursor.start(self._core()))
        return stream if x is None and y is None else stream.extend(x, y, mask, throw=throw)

    def _count_beliefs(self) -> int:
        if isinstance(self._tasks, tuple):
            raise TypeError("A mixture of readers has no hidden states, so it has no beliefs.")
        return count_beliefs(self._tasks)

    def _rows(self, found: Any, possible: Array, steps: Steps, more: int, throw: bool) -> Any:
        if not steps.y.shape[-1]:  # It was read as one masked step.
            rows = (*[slice(None)] * (steps.y.ndim - 1), slice(more))
            found = jax.tree.map(lambda x: x[rows], found)
        return self._explained(found, namespace(possible).asarray(possible)[..., -1], steps, throw)

    def _explained(self, found: Any, possible: Any, steps: Steps, throw: bool) -> Any:
        if throw and not is_traced((self, possible)):
            _require_possible(self, np.asarray(possible), steps)
            if isinstance(found, Posterior):
                require_no_nan(found.log_evidence)
        return found


@final
class StepStream(Module):
    """A `Reader` part-way through a sequence, or a batch of them. See `Reader.condition`.

    It is an immutable pytree of fixed size, so it can be branched, or carried by `lax.scan`.
    """

    reader: Reader
    _cursor: Cursor

    @property
    def length(self) -> Int[Array, " *batch"]:
        """The number of steps that were learned from."""
        return self._cursor.length

    @property
    def posterior(self) -> Posterior:
        """q(task | the steps so far)."""
        warn_of_stream(core_of(self.reader), self.length)
        return cursor.posterior(core_of(self.reader), self._cursor.log_joint)

    @property
    def state(self) -> Any:
        """The process's own state, with the batch axes in front. With several blocks, a tuple."""
        states = self._cursor.states
        return states[0] if len(states) == 1 else states

    def predict(self, x: Any = None) -> Any:
        """The law of the next observation.

        Args:
            x: The next input of each sequence, with the stream's batch axes in front. To try many
                inputs, use `jax.vmap`. For a prior over points they simply broadcast.

        Returns:
            The tasks' laws, mixed by the posterior.
        """
        batch, rank = self.length.shape, self.reader.input_rank
        if x is not None:
            x = as_numbers(x, "x")
            batch = x.shape[: len(batch) if rank is None else max(x.ndim - rank, 0)]
            broadcast_batches(self.length.shape, batch)
            unknown = np.zeros((*batch, 1))  # One step, whose input is checked as any other is.
            x = namespace(x).expand_dims(x, len(batch))
            x = self.reader.as_steps(x, unknown).x.squeeze(len(batch))
        return cursor.next_law(core_of(self.reader), self._cursor, x, batch)

    def log_prob(self, x: Any, y: Any, mask: Any = None) -> Float[Array, " *batch"]:
        """How likely some further observations are, as a log. Batch axes broadcast.

        Args:
            x: Their inputs, `[..., time, ...]`.
            y: The observations, `[..., time]`.
            mask: Which steps count; by default all.

        Returns:
            One number for each sequence.
        """
        return self._read(self.reader.as_history(x, y, mask))[1]

    def advance(self, x: Any, y: Any, *, throw: bool = True) -> "StepStream":
        """The stream after one more step of each sequence.

        Args:
            x: The input, with no time axis.
            y: The observation, with none.
            throw: Whether an impossible step is an error, or gives NaN.

        Returns:
            A new stream.
        """
        y = as_numbers(y, "y")
        if x is not None:
            x = as_numbers(x, "x")
            x = x.reshape(*x.shape[: y.ndim], 1, *x.shape[y.ndim :])
        return self.extend(x, y[..., None], throw=throw)

    def extend(self, x: Any, y: Any, mask: Any = None, *, throw: bool = True) -> "StepStream":
        """The stream after more steps. Batch axes broadcast.

        Args:
            x: The inputs, `[..., time, ...]`.
            y: The observations, `[..., time]`.
            mask: Which steps count; by default all.
            throw: Whether impossible steps are an error, or give NaN.

        Returns:
            A new stream.
        """
        steps = self.reader.as_history(x, y, mask)
        after, log_prob = self._read(steps)
        if throw and not is_traced((self, log_prob)):
            # A sequence that was let through as impossible before has NaN, and is not to blame.
            _require_possible(self.reader, ~np.isneginf(np.asarray(log_prob)), steps, self._cursor)
        return StepStream(self.reader, after)

    def _read(self, steps: Steps) -> tuple[Cursor, Array]:
        core, shape = core_of(self.reader), broadcast_batches(self.length.shape, steps.y.shape[:-1])
        size = sum(x.size for x in jax.tree.leaves(self._cursor)) // max(self.length.size, 1)
        check_size((*shape, size), "The stream", "Pass fewer sequences at a time.")
        return cursor.extend(core, self._cursor, _readable(core, steps, self.length))


def _each(core: Core, operation: Callable[[Core, Steps], Any], steps: Steps, width: int) -> Any:
    batch = steps.y.shape[:-1]
    check_size((*batch, width), "The result", "Pass fewer sequences at a time.")
    return on_flat(lambda flat: operation(core, flat), _readable(core, steps), batch)


def _readable(core: Core, steps: Steps, read: Any = 0) -> Steps:
    """At least one step, and no more than the process has room for."""
    if steps.y.shape[-1] > MOST_TOKENS:
        most = steps.y.shape[-1] if is_traced(steps) else steps.mask.sum(axis=-1).max(initial=0)
        warn_of_tokens(int(most), lambda: may_drift(core, steps))
    if core.max_length is not None and not is_traced((steps, read)):
        longest = int(np.max(np.asarray(read) + steps.mask.sum(axis=-1), initial=0))
        for process in core.processes:
            require_length(process, longest, "A sequence has {:,} steps")
    if steps.y.shape[-1]:
        return steps
    # The solvers need a step to read, so an empty sequence becomes one masked step.
    time = steps.y.ndim - 1
    return jax.tree.map(
        lambda x: np.zeros((*x.shape[:time], 1, *x.shape[time + 1 :]), x.dtype), steps
    )


def _require_possible(
    reader: Reader, possible: np.ndarray, steps: Steps, now: Cursor | None = None
) -> None:
    if possible.all():
        return
    sequence = tuple(np.argwhere(~possible)[0].tolist())

    def own(tree: Any, rank: int) -> Any:
        return jax.tree.map(
            lambda x: np.broadcast_to(x, possible.shape + x.shape[rank:])[sequence][None], tree
        )

    start = None if now is None else own(now, now.length.ndim)
    # Only this one sequence is read again to find its step, so calls that succeed pay nothing.
    rows = cursor.possible_rows(core_of(reader), own(steps, steps.y.ndim - 1), start)
    step = int(np.argmin(np.asarray(rows)[0])) - 1 + (0 if start is None else int(start.length[0]))
    raise ImpossibleEvidence(
        reader.impossible.format(step=step, sequence=list(sequence or [0])), sequence, step
    )
