"""Reading a chain-of-thought text, in which each token belongs to a query, a step or a delimiter.

Every task follows all of the text with its own state, and a token of step j is scored by the
path's j-th task. So a path's likelihood is a product over steps, and a table is all that is kept.
"""

from collections.abc import Sequence
from typing import NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._numerics.arrays import select
from .._numerics.logspace import float_dtype, logsumexp
from .._numerics.loops import long_scan
from .._numerics.sums import RunningSum
from .._tasks.base import AbstractTasks, State
from .._text.tokens import PAD

QUERY, DELIMITER, IGNORED = -1, -2, -3
"""The roles besides the steps 0, 1, ..., L - 1."""


class Reading(NamedTuple):
    states: tuple[State, ...]
    table: RunningSum
    """`[steps, task]`, with the finished demonstrations' queries."""
    log_query: Float[Array, " task"]
    """The log-likelihood of the latest query under each task."""


@final
class Roles(eqx.Module):
    """Which law scores a token in each role."""

    families: tuple[AbstractTasks, ...]
    """One for all roles, or that of the queries and then one for each step."""
    log_query_probs: Float[Array, "#task task"] | None
    """q(a query's task | the task of `query_step`), or None if the two are the same."""
    query_step: int = eqx.field(static=True)
    steps: int = eqx.field(static=True)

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

    def start(self) -> Reading:
        table = RunningSum.of(jnp.zeros((self.steps, self.num_tasks), float_dtype()))
        states = tuple(family.initial_state() for family in self.families)
        return Reading(states, table, jnp.zeros(self.num_tasks, float_dtype()))

    def pick(self, values: Sequence[Array], role: Int[Array, ""]) -> Array:
        """The value that belongs to the role's family."""
        return jnp.stack(values)[jnp.clip(role + 1, 0, len(values) - 1)].astype(float_dtype())

    def after(self, now: Reading, token: Int[Array, ""], role: Int[Array, ""]) -> Reading:
        real, token = token != PAD, jnp.maximum(token, 0)
        pairs = list(zip(self.families, now.states, strict=True))
        log_probs = self.pick(
            [family.token_log_probs(state, token) for family, state in pairs], role
        )
        steps = jnp.arange(self.steps, dtype=jnp.int32)[:, None]
        terms = jnp.where(steps == role, log_probs[None], 0.0)
        terms = jnp.where(role == DELIMITER, self._query_terms(now.log_query), terms)
        log_query = now.log_query + jnp.where(role == QUERY, log_probs, 0.0)
        later = Reading(
            tuple(family.advance(state, token) for family, state in pairs),
            now.table.add(terms),
            jnp.where(role == DELIMITER, 0.0, log_query),
        )
        return select(real, later, now)

    def read(
        self, now: Reading, tokens: Int[Array, " time"], roles: Int[Array, " time"], copies: int = 1
    ) -> Reading:
        def step(now: Reading, here: tuple[Array, Array]) -> tuple[Reading, None]:
            return self.after(now, *here), None

        return long_scan(step, now, (tokens, roles), (PAD, IGNORED), copies)[0]

    def table(self, now: Reading) -> RunningSum:
        """The step table of all that has been read, queries included."""
        return now.table.add(self._query_terms(now.log_query))

    def _query_terms(self, log_query: Float[Array, " task"]) -> Float[Array, "steps task"]:
        if self.log_query_probs is not None:
            unseen = jnp.all(log_query == 0)  # An empty query must not leave a rounding error.
            log_query = jnp.where(unseen, 0.0, logsumexp(self.log_query_probs + log_query[None]))
        zeros = jnp.zeros((self.steps, self.num_tasks), log_query.dtype)
        return zeros.at[self.query_step].set(log_query)
