"""The loss of a language on some texts, with its derivatives, a part of the texts at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.module import replaced
from .._arguments.parameters import COINS, LAWS, Lawful, lawful
from .._arguments.tables import Logs
from .._execution import cores
from .._execution.options import Execution
from .._interface.steps import Texts
from .._language.core import TextCore, predicted
from .._numerics.logspace import float_dtype
from .._reader.blocks import Ok
from .._reader.operations import log_prob_of
from .._reader.running import operation
from .._tasks.tempered import TemperedTasks
from .._text.batch import by_length
from .._text.tokens import PAD, longest
from .parameters import Parameters, Vector

Targets = Float[np.ndarray, "text row vocab"]
"""The law that should be predicted after each prefix, or zeros where a row does not count."""


class Subject(Lawful):
    """What is fitted. The paths of its arrays are the names of the parameters."""

    tasks: Any
    """A twin, whose tables are read as they stand. So the counts are not normalised away."""
    log_prior: Float[Array, " task"] = eqx.field(metadata=LAWS)
    log_temperature: Float[Array, ""]
    log_forgetting: Float[Array, " 2"] = eqx.field(metadata=COINS)
    eos: int | None = eqx.field(static=True)
    execution: Execution = eqx.field(static=True)
    is_tempered: bool = eqx.field(static=True)

    def core(self) -> TextCore:
        tasks, log_prior = self.tasks, self.log_prior
        if self.is_tempered:
            settings = jnp.exp(self.log_temperature), jnp.exp(self.log_forgetting[1])
            tasks = lawful(TemperedTasks(tasks, *settings, Logs(log_prior)))
            log_prior = jnp.zeros(1, log_prior.dtype)
        return TextCore(tasks, log_prior, self.execution, (), self.eos)


class _Free(NamedTuple):
    """A subject, and other values for some of its leaves."""

    subject: Subject
    places: tuple[int, ...]
    reads: tuple[Any, ...]
    values: list[Any]

    def core(self, route: TextCore, values: list[Array]) -> TextCore:
        values = [
            x if read is None else read(x) for x, read in zip(values, self.reads, strict=True)
        ]
        core = with_leaves(self.subject, self.places, values).core()
        return replaced(core, attempt=route.attempt, threads=route.threads)


def with_leaves(tree: Any, places: tuple[int, ...], values: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    for place, value in zip(places, values, strict=True):
        leaves[place] = value
    return jax.tree.unflatten(structure, leaves)


@final
class Objective:
    """The cross-entropy of the texts' tokens, or else of `targets`, in nats for each that counts.

    `kept` is what the caller holds for each row of a part, beside what the reader does.
    """

    def __init__(
        self,
        subject: Subject,
        parameters: Parameters,
        tokens: Int[np.ndarray, "text time"],
        targets: Targets | None,
        kept: int = 0,
    ) -> None:
        self.counts = targets is None
        """Whether the gradient may be the expected counts."""
        run = subject.execution._replace(counting=self.counts)
        self.parameters, self._subject = parameters, replaced(subject, execution=run)
        self._reads = tuple(
            {x.leaf: x.read for x in parameters.tables}[i] for i in parameters.places
        )
        core = subject.core()
        effort = int((tokens != PAD).sum()) * 4 * core.operations("scores", tokens.shape[1])
        self._threads = min(cores.count_threads(effort), len(tokens))
        self._route = replaced(core, threads=self._threads)
        self.size = float((tokens != PAD).sum() if targets is None else targets.sum())
        """How many tokens or rows count."""
        self._parts = []  # They go to the device once, as every step reads them all.
        for rows, size, time in _shares(core, tokens, kept, self._threads):
            part = _cut(targets, rows, size, time + 1, 0), _cut(tokens, rows, size, time, PAD)
            self._parts.append((rows, *jax.device_put(part)))

    def value(self, vector: Vector) -> float:
        return float(self._summed(vector, False)[0])

    def with_gradient(self, vector: Vector) -> tuple[float, Vector]:
        """The gradient treats the entries of a row as if they did not have to sum to 1."""
        value, slopes = self._summed(vector, True)
        return float(value), self.parameters.packed(slopes)

    def changes(self, vector: Vector) -> Iterator[tuple[np.ndarray, Targets, Targets, np.ndarray]]:
        """For each part: its texts, its targets, the language's laws, and how their logs move.

        The last is `[text, row, vocab, free]`, for a step in each entry with its row renormalised.
        """
        own, free = self.parameters, self._free(vector)
        probs = own.probs(vector)
        for rows, targets, tokens in self._parts:
            columns, log_probs = [], np.zeros(0)
            for index, row in enumerate(own.rows):
                step = (np.arange(len(own)) == index) - probs[index] * (own.rows == row)
                step = [x.astype(float_dtype()) for x in own.unpacked(step, 0.0)]
                log_probs, column = _change(self._route, free, step, targets, tokens)
                columns.append(np.asarray(column)[: len(rows)])
            targets, log_probs = (np.asarray(x, float)[: len(rows)] for x in (targets, log_probs))
            yield rows, targets, np.exp(log_probs), np.stack(columns, axis=-1, dtype=float)

    def _free(self, vector: Vector) -> _Free:
        values = [x.astype(float_dtype()) for x in self.parameters.unpacked(vector)]
        return _Free(self._subject, self.parameters.places, self._reads, values)

    def _summed(self, vector: Vector, with_slopes: bool) -> Any:
        free = self._free(vector)

        def work(thread: int) -> Any:
            parts = self._parts[thread :: self._threads]
            return _total(_loss(self._route, free, with_slopes, *part[1:]) for part in parts)

        total = _total(cores.in_threads(work, range(min(self._threads, len(self._parts)))))
        return jax.tree.map(lambda x: x / self.size, total)


def _total(each: Any) -> Any:
    """In float64 on the host, with only one term held at a time."""
    total = None
    for term in (jax.tree.map(lambda x: np.asarray(x, np.float64), x) for x in each):
        total = term if total is None else jax.tree.map(np.add, total, term)
    return total


def _shares(
    core: TextCore, tokens: np.ndarray, kept: int, threads: int
) -> Iterator[tuple[np.ndarray, int, int]]:
    """The texts of each part, and its shape. Texts of like length share one, and so one program."""
    for rows in by_length(tokens)[0]:
        time = max(longest(tokens[rows]), 1)
        # A gradient keeps what each step held. A state that grows with the text is recomputed.
        held = sum(
            x.process.num_tasks * min(x.memory("predictions", 1), 256) for x in core.solvers(time)
        )
        most = max(core.execution.room // threads // ((time + 1) * (held + kept)), 1)
        # A multiple of the threads, so that each has as much to do.
        parts = min(math.ceil(len(rows) / most / threads) * threads, len(rows))
        for some in np.array_split(rows, parts):
            yield some, math.ceil(len(rows) / parts), time


def _cut(array: np.ndarray | None, rows: np.ndarray, size: int, time: int, fill: int) -> Any:
    if array is None:
        return None
    part = np.full((size, time, *array.shape[2:]), fill, np.int32 if fill else float_dtype())
    part[: len(rows), : array.shape[1]] = array[rows, :time]
    return part


@operation("scores", by_row=False)
def _loss(
    route: TextCore, free: _Free, with_slopes: bool, targets: Array | None, tokens: Texts
) -> tuple[tuple[Array, Any], Ok]:
    def loss(values: list[Array]) -> tuple[Array, Ok]:
        core = free.core(route, values)
        if targets is None:
            log_probs, ok = log_prob_of(core, tokens)
            return -log_probs.sum(), ok
        (log_probs, _), ok = predicted(core, tokens)
        return -jnp.sum(targets * jnp.where(targets > 0, log_probs, 0.0)), ok

    if not with_slopes:
        value, ok = loss(free.values)
        return (value, None), ok
    (value, ok), slopes = jax.value_and_grad(loss, has_aux=True)(free.values)
    return (value, slopes), ok


@operation("predictions", by_row=False)
def _change(
    route: TextCore, free: _Free, step: list[Array], targets: Array, tokens: Texts
) -> tuple[tuple[Array, Array], Ok]:
    def rows(values: list[Array]) -> tuple[Array, Ok]:
        (log_probs, _), ok = predicted(free.core(route, values), tokens)
        return jnp.where(targets.any(axis=2, keepdims=True), log_probs, -jnp.inf), ok

    log_probs, change, ok = jax.jvp(rows, (free.values,), (step,), has_aux=True)
    return (log_probs, jnp.where(log_probs > -jnp.inf, change, 0.0)), ok
