"""Tally a chain-of-thought text, in which each token belongs to a query, a step or a delimiter.

Every task follows all of the text with its own state, and a token of step j is scored by the
path's j-th task. So a path's likelihood is a product over steps, and a table is all that is kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.limits import check_size, count, require
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, Lawful, lawful
from .._arguments.tables import Table, log_table, namespace, on_device
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import select
from .._numerics.logspace import float_dtype, logsumexp
from .._numerics.loops import long_scan
from .._tasks.built_in import check_tasks
from .._text.tokens import PAD
from ..extend import RunningSum, saved_as
from ._arrays import score
from ._ending import EndingState

QUERY, DELIMITER, IGNORED = -1, -2, -3
"""The roles besides the steps 0, 1, ..., L - 1."""

EVERY_PATH, LISTED_PATHS = -1, -2
"""In place of a `query_step`, for queries that depend on the whole path. Their law is a function of
the path, or has a row for every path in lexicographic order; or it has one for each of a list."""


def without_queries(labels: Int[np.ndarray, " time"]) -> Int[np.ndarray, " time"]:
    """These roles, with the queries still read but not scored."""
    return np.where(labels == QUERY, IGNORED, labels)


class Tally(NamedTuple):
    states: tuple[Any, ...]
    table: RunningSum
    """`[steps, task]`, with the finished demonstrations' queries."""
    log_query: Float[Array, " task"]
    """The log-likelihood of the latest query under each task."""
    by_path: RunningSum | None
    """With `LISTED_PATHS`, the finished demonstrations' queries, which fit in no step's row."""


@saved_as(
    "roles",
    settings=["query_step", "steps"],
    logs=["log_query_probs"],
    parts=["families"],
    alone=False,
)
@final
class Roles(Lawful):
    """Which law scores a token in each role."""

    families: tuple[AbstractTasks, ...]
    """One for all roles, or that of the queries and then one for each step."""
    log_query_probs: Float[Array, "row task"] | Callable[[Array], Any] | None = eqx.field(
        metadata=LAWS
    )
    """q(a query's task | the task of `query_step`), or None if the two are the same."""
    query_step: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    @classmethod
    def from_saved(
        cls, families: Any, query_step: int, steps: int, query_probs: Any = None
    ) -> "Roles":
        require(families, tuple, "families")
        for family in families:
            check_tasks(family)
        if count(query_step, "query_step", LISTED_PATHS) >= count(steps, "steps", 1):
            raise ValueError(f"query_step is {query_step}, but the steps end at {steps - 1}.")
        sizes = {(family.num_tasks, family.vocab_size) for family in families}
        if len(families) not in (1, steps + 1) or len(sizes) > 1:
            raise ValueError(
                "families must be one for all roles or one for each, of the same size."
            )
        size = families[0].num_tasks
        if query_step < 0:
            query_probs = log_table(query_probs, "query_probs", path=None, task=size)
        elif query_probs is not None:
            rows = 1 if query_probs.values.shape[:1] == (1,) else size
            query_probs = log_table(query_probs, "query_probs", task_=rows, task__=size)
        return cls(families, query_probs, query_step, steps)

    @property
    def num_tasks(self) -> int:
        return self.families[0].num_tasks

    @property
    def vocab_size(self) -> int:
        return self.families[0].vocab_size

    @property
    def resets(self) -> bool:
        """Whether a delimiter makes every task forget all that came before."""
        return all(family.text_structure().resets for family in self.families)

    @property
    def by_path(self) -> bool:
        """Whether a query's task depends on the whole path."""
        return self.query_step < 0

    def query_laws(self, paths: Int[Table, "path steps"]) -> Float[Table, "path task"]:
        """log q(a query's task | path)."""
        law, size, xp = lawful(self).log_query_probs, self.num_tasks, namespace(self, paths)
        if callable(law):
            probs = jax.vmap(law)(jnp.asarray(paths))
            return log_table(probs, "query_probs(paths)", path=len(paths), task=size)
        paths = xp.asarray(paths)
        if law is None:
            return xp.where(paths[:, self.query_step, None] == xp.arange(size)[None], 0.0, -xp.inf)
        if self.query_step == EVERY_PATH:
            return xp.asarray(law).reshape(*[size] * self.steps, size)[tuple(paths.T)]
        # Independent queries have a single row, which serves every path.
        return xp.asarray(law)[xp.minimum(paths[:, self.query_step], len(law) - 1)]

    def among(self, paths: Int[Table, "path steps"]) -> "Roles":
        """The roles that score just these paths."""
        if self.query_step != EVERY_PATH:
            return self
        check_size((len(paths), self.num_tasks), "The queries' laws", "List fewer paths.", 2**26)
        laws = on_device(self.query_laws(paths))
        return replaced(self, log_query_probs=laws, query_step=LISTED_PATHS)

    def sized_for(self, length: int) -> "Roles":
        return replaced(self, families=tuple(family.sized_for(length) for family in self.families))

    def check_example_length(self, length: int, what: str) -> None:
        for family in self.families:
            structure = family.text_structure()
            if structure.delimiter is not None and structure.every not in (None, length):
                raise ValueError(
                    f"{what} has {length} tokens, but the delimiter follows every "
                    f"{structure.every}. For examples of any length, use Delimited(rate=...)."
                )

    def start(self) -> Tally:
        table = RunningSum.of(jnp.zeros((self.steps, self.num_tasks), float_dtype()))
        states = tuple(family.initial_state() for family in self.families)
        log_query = jnp.zeros(self.num_tasks, float_dtype())
        by_path = RunningSum.of(self._log_queries(log_query)) if self.by_path else None
        return Tally(states, table, log_query, by_path)

    def pick(self, values: Sequence[Array], role: Int[Array, ""]) -> Array:
        """The value that belongs to the role's family."""
        # Family 0 is the queries'. The clip also sends every role there if there is only one.
        return jnp.stack(values)[jnp.clip(role + 1, 0, len(values) - 1)].astype(float_dtype())

    def after(self, now: Tally, token: Int[Array, ""], role: Int[Array, ""]) -> Tally:
        # Padding is read as token 0, and `select` then throws that step away.
        real, token = token != PAD, jnp.maximum(token, 0)
        pairs = list(zip(self.families, now.states, strict=True))
        log_probs = self.pick(
            [family.token_log_probs(state, token) for family, state in pairs], role
        )
        steps = jnp.arange(self.steps, dtype=jnp.int32)[:, None]
        terms = jnp.where(steps == role, log_probs[None], 0.0)
        # A query's own task is summed out once the query is whole, at the next delimiter.
        terms = jnp.where(role == DELIMITER, self._query_terms(now.log_query), terms)
        if isinstance(first := now.states[0], EndingState):  # No example follows an `eos`.
            terms = jnp.where((role == DELIMITER) & first.ended[0], -jnp.inf, terms)
        by_path = now.by_path and now.by_path.add(
            jnp.where(role == DELIMITER, self._log_queries(now.log_query), 0.0)
        )
        log_query = now.log_query + jnp.where(role == QUERY, log_probs, 0.0)
        later = Tally(
            tuple(family.advance(state, token) for family, state in pairs),
            now.table.add(terms),
            jnp.where(role == DELIMITER, 0.0, log_query),
            by_path,
        )
        return select(real, later, now)

    def read(
        self, now: Tally, tokens: Int[Array, " time"], roles: Int[Array, " time"], copies: int = 1
    ) -> Tally:
        def step(now: Tally, here: tuple[Array, Array]) -> tuple[Tally, None]:
            return self.after(now, *here), None

        return long_scan(step, now, (tokens, roles), (PAD, IGNORED), copies)[0]

    def table(self, now: Tally) -> RunningSum:
        """The step table of all that has been read, queries included."""
        # The last query has no delimiter after it, so `after` has not counted it.
        return now.table.add(self._query_terms(now.log_query))

    def queries(self, now: Tally) -> RunningSum | None:
        """What the queries add to each listed path, where the step table cannot hold it."""
        return now.by_path and now.by_path.add(self._log_queries(now.log_query))

    def log_likelihoods(self, now: Tally, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        scores, queries = score(self.table(now).value, paths), self.queries(now)
        return scores if queries is None else scores + queries.value

    def _log_queries(self, log_query: Float[Array, " task"]) -> Float[Array, " row"]:
        law: Any = lawful(self).log_query_probs
        if law is None:
            return log_query
        unseen = jnp.all(log_query == 0)  # An empty query must not leave a rounding error.
        return jnp.where(unseen, 0.0, logsumexp(law + log_query[None]))

    def _query_terms(self, log_query: Float[Array, " task"]) -> Float[Array, "steps task"]:
        zeros = jnp.zeros((self.steps, self.num_tasks), log_query.dtype)
        return (
            zeros if self.by_path else zeros.at[self.query_step].set(self._log_queries(log_query))
        )
