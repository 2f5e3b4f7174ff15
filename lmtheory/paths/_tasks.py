"""Families whose tasks are whole paths, so that a `Language` can sample and score them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._arguments.limits import count, require
from .._arguments.module import replaced
from .._arguments.parameters import lawful
from .._arguments.tables import Logs, SavedLogs, on_device
from .._interface.structure import TextStructure
from .._numerics.logspace import log_matmul, log_normalize, logsumexp
from .._numerics.sums import add_up
from .._tasks.built_in import AbstractBuiltInTasks
from .._tasks.delimited import Delimited
from .._tasks.table import TableTasks
from .._text.tokens import PAD
from ..extend import Execution, Request, Solution, Solver, saved_as
from . import _scoring
from ._arrays import as_paths, score
from ._layout import HOLE, MAX_EXAMPLE, Layout
from ._roles import DELIMITER, LISTED_PATHS, QUERY, Roles, Tally


class PathState(NamedTuple):
    """The atomic tasks' state, which all paths share, and the place in the current example."""

    reading: Tally
    position: Int[Array, ""]


@saved_as("paths", settings=["lengths", "delimiter"], arrays=["paths"], parts=["roles"])
@final
class PathTasks(AbstractBuiltInTasks):
    """Documents `query step ... step ; query step ... step ; ...` that follow one path each."""

    roles: Roles
    paths: Int[Array, "path steps"]
    lengths: tuple[int, ...] = eqx.field(static=True)
    """The number of tokens in the query, then in each step."""
    delimiter: int = eqx.field(static=True)

    def __init__(self, roles: Roles, paths: Any, lengths: tuple[int, ...], delimiter: int) -> None:
        paths = as_paths(paths, "paths", roles.steps, roles.num_tasks)
        self.roles, self.lengths, self.delimiter = roles.among(paths), tuple(lengths), delimiter
        self.paths = on_device(paths)
        roles.check_example_length(self.every, "An example of these lengths")

    @classmethod
    def from_saved(
        cls, roles: Roles, paths: np.ndarray, lengths: Any, delimiter: int
    ) -> "PathTasks":
        require(roles, Roles, "roles")
        sizes = tuple(count(length, "A length") for length in lengths)
        if paths.ndim != 2 or len(sizes) != roles.steps + 1 or not 0 < sum(sizes) <= MAX_EXAMPLE:
            raise ValueError(f"The lengths must fit the paths, and sum to at most {MAX_EXAMPLE:,}.")
        laws: Any = roles.log_query_probs
        if roles.by_path and (roles.query_step, len(laws)) != (LISTED_PATHS, len(paths)):  # pyright: ignore[reportArgumentType]
            raise ValueError("The queries need one law for each path.")
        if count(delimiter, "delimiter") >= roles.vocab_size:
            raise ValueError(f"delimiter is {delimiter}, which is not a token.")
        return cls(roles, paths, sizes, delimiter)

    @property
    def num_tasks(self) -> int:
        return len(self.paths)

    @property
    def vocab_size(self) -> int:
        return self.roles.vocab_size

    @property
    def every(self) -> int:
        return sum(self.lengths)

    def text_structure(self) -> TextStructure:
        inner = [family.text_structure() for family in self.roles.families]
        resets = all(each.resets and each.is_delimiter(self.delimiter) for each in inner)
        return TextStructure(
            delimiter=self.delimiter, every=self.every, resets=resets, lengths=self.lengths
        )

    def labels(self, time: int) -> Int[np.ndarray, " time"]:
        """The role of each position of a document."""
        example = np.repeat([QUERY, *range(self.roles.steps), DELIMITER], [*self.lengths, 1])
        return np.resize(example, time).astype(np.int32)

    def initial_state(self) -> PathState:
        return PathState(self.roles.start(), jnp.zeros((), jnp.int32))

    def next_log_probs(self, state: PathState) -> Float[Array, "path vocab"]:
        roles, role = lawful(self.roles), self._role(state)
        pairs = zip(roles.families, state.reading.states, strict=True)
        laws = roles.pick([family.next_log_probs(inner) for family, inner in pairs], role)
        # A query with no law of its own is written by the task of `query_step`. For a delimiter,
        # any step will do, as its law is replaced below.
        own = laws[self.paths[:, jnp.where(role < 0, max(roles.query_step, 0), role)]]
        log_prior: Any = roles.log_query_probs
        if log_prior is not None:  # The query's own task is inferred from it so far.
            log_joint = log_prior + state.reading.log_query[None]
            # A path that the query has ruled out still needs a law, so it falls back on the prior.
            ruled_out = jnp.isneginf(logsumexp(log_joint))[:, None]
            mixed = log_matmul(
                log_normalize(jnp.where(ruled_out, log_prior, log_joint)), laws[None]
            )
            if not roles.by_path and len(mixed) > 1:
                mixed = mixed[self.paths[:, roles.query_step]]
            own = jnp.where(role == QUERY, mixed, own)
        certain = jnp.where(jnp.arange(self.vocab_size) == self.delimiter, 0.0, -jnp.inf)
        return jnp.where(role == DELIMITER, certain[None], own)

    def advance(self, state: PathState, token: Int[Array, ""]) -> PathState:
        reading = self.roles.after(state.reading, token, self._role(state))
        # The weights are the language's to keep, and without them equal states compare equal.
        reading = reading._replace(table=state.reading.table, by_path=state.reading.by_path)
        return PathState(reading, (state.position + 1) % (self.every + 1))

    def sized_for(self, length: int) -> "PathTasks":
        return replaced(self, roles=self.roles.sized_for(length))

    def choose_solver(self, execution: Execution) -> Solver:
        return _BySteps(self, execution)

    def misplaces_delimiter(self, tokens: Int[Array, "batch time"]) -> Bool[Array, " batch"]:
        due = tokens[:, self.every :: self.every + 1]
        return jnp.any((due != self.delimiter) & (due != PAD), axis=1)

    def _role(self, state: PathState) -> Int[Array, ""]:
        return jnp.asarray(self.labels(self.every + 1))[state.position]


@dataclasses.dataclass(frozen=True)
class _BySteps(Solver):
    """Scores the atomic tasks once, and adds up each path's entries of their step table."""

    def solve(self, request: Request) -> Solution:
        if request.want != "scores":
            return super().solve(request)
        tasks, tokens = self.process, request.steps.y

        def by_path(tables: Float[Array, "batch steps task"]) -> Float[Array, "batch path"]:
            return jax.vmap(score, (0, None))(tables, tasks.paths)

        labels = jnp.broadcast_to(tasks.labels(tokens.shape[1]), tokens.shape)
        tables, queries = _scoring.read_sums(tasks.roles, tokens, labels)
        # The sums and their rounding errors are gathered apart, so that paths keep the digits in
        # which they differ.
        sums = add_up(by_path, tables.total, tokens.shape[1]).add(by_path(tables.error))
        sums = sums if queries is None else sums.plus(queries)
        return Solution(sums.only_if(~tasks.misplaces_delimiter(tokens)[:, None]))


@saved_as("hidden-paths", settings=["shown_steps"], logs=["log_rows"], parts=["full"])
@final
class HiddenPathTasks(AbstractBuiltInTasks):
    """`PathTasks` with some steps left out of the text, tabulated with those steps summed out."""

    full: PathTasks
    table: Delimited
    shown_steps: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, full: PathTasks, shown_steps: tuple[int, ...]) -> None:
        roles, size = full.roles, full.vocab_size
        if not roles.resets:
            raise ValueError("Hiding steps needs tasks that lt.Delimited resets, with carry = 0.")
        self.full, self.shown_steps = full, tuple(shown_steps)
        labels = full.labels(full.every)
        shown = np.isin(labels, [QUERY, *shown_steps])
        length = int(shown.sum())
        layout = Layout(np.full(len(labels), HOLE, np.int32), labels)
        log_joint = _scoring.path_log_likelihoods(roles, layout, full.paths, np.flatnonzero(shown))
        levels, log_prefixes = [], log_joint.T.reshape(full.num_tasks, *[size] * length)
        for _ in range(length):  # Sum out the last token, to find the law of each given the others.
            log_shorter = logsumexp(log_prefixes)
            # Any law will do after an impossible prefix, and it gets the uniform one.
            unseen = jnp.isneginf(log_shorter)[..., None]
            levels.insert(0, Logs(log_normalize(jnp.where(unseen, 0.0, log_prefixes))))
            log_prefixes = log_shorter
        self.table = Delimited(TableTasks(levels), every=length, token=full.delimiter)

    @classmethod
    def from_saved(
        cls, full: PathTasks, shown_steps: Sequence[int], rows: SavedLogs | None = None
    ) -> "HiddenPathTasks":
        require(full, PathTasks, "full")
        if any(count(step, "A shown step") >= full.roles.steps for step in shown_steps):
            raise ValueError(f"shown_steps must be below {full.roles.steps}.")
        tasks = cls(full, tuple(shown_steps))
        if rows is None:
            return tasks
        if rows.values.shape != (shape := _rows_of(tasks).shape):
            raise ValueError(f"rows must have shape {shape}, not {rows.values.shape}.")
        table = TableTasks.from_saved(rows=rows, max_length=tasks.every or 0)
        return replaced(tasks, table=replaced(tasks.table, tasks=table))

    @property
    def log_rows(self) -> Float[Array, "path row vocab"] | None:
        """The table, for a file, if training has made it another than `full` gives."""
        rows, derived = _rows_of(self), _rows_of(HiddenPathTasks(self.full, self.shown_steps))
        rounding = 16 * float(jnp.finfo(rows.dtype).eps)
        return None if np.allclose(rows, derived, rounding, rounding) else rows

    @property
    def roles(self) -> Roles:
        return self.full.roles

    @property
    def paths(self) -> Int[Array, "path steps"]:
        return self.full.paths

    @property
    def num_tasks(self) -> int:
        return self.full.num_tasks

    @property
    def vocab_size(self) -> int:
        return self.full.vocab_size

    @property
    def every(self) -> int | None:
        return self.table.every

    def text_structure(self) -> TextStructure:
        query, *steps = self.full.lengths
        lengths = query, *(steps[step] for step in self.shown_steps)
        structure = self.table.text_structure()
        return dataclasses.replace(structure, shown_steps=self.shown_steps, lengths=lengths)

    def initial_state(self) -> Any:
        return self.table.initial_state()

    def next_log_probs(self, state: Any) -> Float[Array, "path vocab"]:
        return self.table.next_log_probs(state)

    def advance(self, state: Any, token: Int[Array, ""]) -> Any:
        return self.table.advance(state, token)

    def choose_solver(self, execution: Execution) -> Solver:
        return self.table.choose_solver(execution)


def _rows_of(tasks: HiddenPathTasks) -> Float[Array, "path row vocab"]:
    return lawful(cast(TableTasks, tasks.table.tasks)).log_rows
