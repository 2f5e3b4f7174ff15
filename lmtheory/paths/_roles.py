"""Tally a chain-of-thought text, in which each token belongs to a query, a step or a delimiter.

Every task follows all of the text with its own state, and a token of step j is scored by the
path's j-th task. So a path's likelihood is a product over steps, and a table is all that is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._kernels.base import State
from .._numerics.arrays import select
from .._numerics.limits import count, require
from .._numerics.logspace import float_dtype, logsumexp
from .._numerics.loops import long_scan
from .._numerics.sums import RunningSum
from .._numerics.tables import log_table
from .._storage.saving import saved_as
from .._tasks.base import AbstractTasks
from .._tasks.contract import check_tasks
from .._text.tokens import PAD

QUERY, DELIMITER, IGNORED = -1, -2, -3
"""The roles besides the steps 0, 1, ..., L - 1."""


class Tally(NamedTuple):
    states: tuple[State, ...]
    table: RunningSum
    """`[steps, task]`, with the finished demonstrations' queries."""
    log_query: Float[Array, " task"]
    """The log-likelihood of the latest query under each task."""


@saved_as(
    "roles",
    settings=["query_step", "steps"],
    logs=["log_query_probs"],
    parts=["families"],
    alone=False,
)
@final
class Roles(eqx.Module):
    """Which law scores a token in each role."""

    families: tuple[AbstractTasks, ...]
    """One for all roles, or that of the queries and then one for each step."""
    log_query_probs: Float[Array, "#task task"] | None
    """q(a query's task | the task of `query_step`), or None if the two are the same."""
    query_step: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

    @classmethod
    def _restore(
        cls, families: Any, query_step: int, steps: int, query_probs: Any = None
    ) -> "Roles":
        require(families, tuple, "families")
        for family in families:
            check_tasks(family)
        if count(query_step, "query_step") >= count(steps, "steps", 1):
            raise ValueError(f"query_step is {query_step}, but the steps end at {steps - 1}.")
        sizes = {(family.num_tasks, family.vocab_size) for family in families}
        if len(families) not in (1, steps + 1) or len(sizes) > 1:
            raise ValueError(
                "families must be one for all roles or one for each, of the same size."
            )
        if query_probs is not None:
            size = families[0].num_tasks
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
        return Tally(states, table, jnp.zeros(self.num_tasks, float_dtype()))

    def pick(self, values: Sequence[Array], role: Int[Array, ""]) -> Array:
        """The value that belongs to the role's family."""
        return jnp.stack(values)[jnp.clip(role + 1, 0, len(values) - 1)].astype(float_dtype())

    def after(self, now: Tally, token: Int[Array, ""], role: Int[Array, ""]) -> Tally:
        real, token = token != PAD, jnp.maximum(token, 0)
        pairs = list(zip(self.families, now.states, strict=True))
        log_probs = self.pick(
            [family.token_log_probs(state, token) for family, state in pairs], role
        )
        steps = jnp.arange(self.steps, dtype=jnp.int32)[:, None]
        terms = jnp.where(steps == role, log_probs[None], 0.0)
        terms = jnp.where(role == DELIMITER, self._query_terms(now.log_query), terms)
        log_query = now.log_query + jnp.where(role == QUERY, log_probs, 0.0)
        later = Tally(
            tuple(family.advance(state, token) for family, state in pairs),
            now.table.add(terms),
            jnp.where(role == DELIMITER, 0.0, log_query),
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
        return now.table.add(self._query_terms(now.log_query))

    def _query_terms(self, log_query: Float[Array, " task"]) -> Float[Array, "steps task"]:
        if self.log_query_probs is not None:
            unseen = jnp.all(log_query == 0)  # An empty query must not leave a rounding error.
            log_query = jnp.where(unseen, 0.0, logsumexp(self.log_query_probs + log_query[None]))
        zeros = jnp.zeros((self.steps, self.num_tasks), log_query.dtype)
        return zeros.at[self.query_step].set(log_query)
