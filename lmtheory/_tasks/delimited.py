"""A delimiter that separates demonstrations and resets the task's state."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.containers import require_no_names
from .._arguments.limits import count
from .._arguments.module import replaced
from .._arguments.parameters import COINS, LAWS, lawful
from .._arguments.tables import SavedLogs, TableLike, log_coin, log_table, namespace, probability
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import select
from .._numerics.draws import categorical
from .._numerics.logspace import logaddexp
from .._text.tokens import PAD
from ..extend import Execution, Solver, saved_as
from .built_in import AbstractBuiltInTasks, check_tasks
from .segments import DelimitedState, Segments


@saved_as(
    "delimited",
    settings=["every", "token"],
    logs=["log_rate", "log_carry", "log_kinds"],
    parts=["tasks"],
    optional=["query_length"],
)
@final
class Delimited(AbstractBuiltInTasks):
    """Tasks with a delimiter that carries no evidence and resets their state.

    A token's law is `(1 - carry) * fresh + carry * unreset`, where the fresh state has seen the
    tokens since the last delimiter and the unreset state has seen them all. Neither sees
    delimiters. With `carry = 0` this meets Assumptions 14 and 15 of Jiao et al. (2026) with
    phi = 0.

    With `carry` above 0, a token may be possible for the fresh state and impossible for the unreset
    one. The law after an impossible history then matters, and each family has its own. So one chain
    that is written as two families can give two answers. After a token of probability zero:

    - `NGramTasks` and `TableTasks` read the row of the history as it was written. Within the first
      k tokens of an n-gram, that row is uniform.
    - `GrammarTasks` start a new sentence, as they do after the end token.
    - `HMMTasks`, `EdgeHMMTasks` and `SignedTasks` move the hidden state on as if the token had not
      been seen.
    - `SwitchingTasks` and `ChangePointTasks` move the law of the inner task on in that way, and the
      inner tasks read the token.
    - `GeneratedTasks` and your own families do whatever their `advance` does.

    Args:
        tasks: The family to wrap.
        every: The delimiter follows every so many tokens, and comes nowhere else.
        rate: The delimiter has this probability at each position. Give this or `every`.
        carry: How much of the history survives a delimiter, from 0 to 1.
        token: An existing id to use in place of the next free one. The state is then reset by
            position alone, so this needs `every`; elsewhere the id is an ordinary token.
        kinds: For several delimiter tokens, such as ";" and "|", the chance of each wherever one
            falls. They take the next free ids, and all reset alike. Sampled prompts use only the
            language's `delimiter`.
        query_length: With `every`, the tokens of an example that come before its steps and its
            answer. It tells `where="responses"` and `sample_prompts` where they start, and does not
            change the law.
    """

    tasks: AbstractTasks
    log_rate: Float[Array, " 2"] | None = eqx.field(metadata=COINS)
    """log(1 - rate) and log(rate)."""
    log_carry: Float[Array, " 2"] | None = eqx.field(metadata=COINS)
    """log(1 - carry) and log(carry), or None if `carry` is known to be 0."""
    every: int | None = eqx.field(static=True)
    token: int = eqx.field(static=True)
    log_kinds: Float[Array, " kind"] | None = eqx.field(default=None, metadata=LAWS)
    query_length: int | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        tasks: AbstractTasks,
        *,
        every: int | None = None,
        rate: ArrayLike | None = None,
        carry: ArrayLike = 0.0,
        token: int | None = None,
        kinds: TableLike | None = None,
        query_length: int | None = None,
    ) -> None:
        check_tasks(tasks)
        if (every is None) == (rate is None):
            raise ValueError("Give exactly one of every= and rate=.")
        self.tasks = tasks
        self.every = None if every is None else count(every, "every", 1)
        self.query_length = None if query_length is None else count(query_length, "query_length")
        if self.query_length is not None and self.query_length >= (self.every or 0):
            raise ValueError("query_length needs every=, and must be below it, to leave an answer.")
        self.log_rate = None if rate is None else log_coin(probability(rate, "rate"))
        share = probability(carry, "carry")
        # Only a known 0 can drop the unreset state, and so earn the fast solver.
        self.log_carry = None if namespace(share) is np and share == 0 else log_coin(share)
        self.token = tasks.vocab_size if token is None else count(token, "token")
        require_no_names(kinds, "kinds")
        self.log_kinds = None if kinds is None else log_table(kinds, "kinds", kind=None)
        if token is not None and kinds is not None:
            raise ValueError("kinds= adds new tokens, so it cannot go with token=.")
        if token is not None and every is None:
            raise ValueError("token= resets the state by position alone, so it needs every=.")
        if token is not None and self.token >= tasks.vocab_size:
            raise ValueError(
                f"token={token} must be an existing id, below {tasks.vocab_size}. "
                "Leave it out to add a new one."
            )
        longest = tasks.text_structure().max_length
        if longest is not None and (self.log_carry is not None or (every or np.inf) > longest):
            raise ValueError(
                f"These tasks end after {longest} tokens, so they need every <= {longest} "
                "and carry = 0."
            )

    @classmethod
    def from_saved(
        cls,
        tasks: Any,
        every: int | None,
        token: int,
        kinds: Any = None,
        query_length: int | None = None,
        **coins: SavedLogs,
    ) -> "Delimited":
        check_tasks(tasks)
        added = token == tasks.vocab_size
        # Any value inside (0, 1) gives the right structure. The saved logs then replace it, with no
        # trip through probabilities to move their digits.
        some: dict[str, Any] = dict.fromkeys(coins, 0.5) | {"query_length": query_length}
        outline = cls(tasks, every=every, token=None if added else token, kinds=kinds, **some)
        return replaced(outline, **{f"log_{k}": log_table(x, k, side=2) for k, x in coins.items()})

    @property
    def num_tasks(self) -> int:
        return self.tasks.num_tasks

    @property
    def vocab_size(self) -> int:
        return max(self.tasks.vocab_size, self.token + self._kinds)

    @property
    def rate(self) -> Float[Array, ""] | None:
        log_rate = lawful(self).log_rate
        return None if log_rate is None else jnp.exp(log_rate[1])

    @property
    def carry(self) -> Float[Array, ""]:
        log_carry = lawful(self).log_carry
        return jnp.zeros(()) if log_carry is None else jnp.exp(log_carry[1])

    def text_structure(self) -> TextStructure:
        query = self.query_length
        return TextStructure(
            delimiter=self.token,
            kinds=self._kinds,
            every=self.every,
            reserved=self.token == self.tasks.vocab_size,
            resets=self.log_carry is None,
            lengths=None if query is None else (query, (self.every or 0) - query - 1, 1),
        )

    def initial_state(self) -> DelimitedState:
        start = self.tasks.initial_state()
        unreset = None if self.log_carry is None else start
        return DelimitedState(start, unreset, jnp.zeros(self.num_tasks, jnp.int32))

    def next_log_probs(self, state: DelimitedState) -> Float[Array, "task vocab"]:
        own = lawful(self)
        log_probs = own.tasks.next_log_probs(state.fresh)
        if own.log_carry is not None:
            log_unreset = own.tasks.next_log_probs(state.unreset)
            log_probs = logaddexp(own.log_carry[0] + log_probs, own.log_carry[1] + log_unreset)
        return own.with_delimiters(log_probs, state.position)

    def with_delimiters(
        self, log_probs: Float[Array, "*batch inner"], position: Int[Array, " *batch"]
    ) -> Float[Array, "*batch vocab"]:
        """The laws of all tokens, from the inner family's, so many tokens into an example."""
        own, size = lawful(self), log_probs.shape[-1]
        widths = [(0, 0)] * position.ndim + [(0, self.vocab_size - size)]
        log_probs = jnp.pad(log_probs, widths, constant_values=-jnp.inf)
        log_kinds = jnp.zeros(1) if own.log_kinds is None else own.log_kinds
        log_ends = jnp.full(self.vocab_size, -jnp.inf, log_probs.dtype)
        log_ends = log_ends.at[self.token : self.token + self._kinds].set(
            log_kinds.astype(log_ends.dtype)
        )
        log_ends = jnp.broadcast_to(log_ends, log_probs.shape)
        if own.log_rate is None:
            return jnp.where(position[..., None] == self.every, log_ends, log_probs)
        log_stay, log_stop = own.log_rate.astype(log_probs.dtype)
        is_delimiter = jnp.broadcast_to(jnp.arange(self.vocab_size) >= size, log_probs.shape)
        return jnp.where(is_delimiter, log_stop + log_ends, log_stay + log_probs)

    def advance(self, state: DelimitedState, token: Int[Array, ""]) -> DelimitedState:
        if self.every is None:
            reset, position = jnp.asarray(token >= self.token), state.position
        else:
            # All tasks have the same position. It has a task axis so that tiles can slice the
            # state.
            reset = state.position[0] == self.every
            position = jnp.where(reset, 0, state.position + 1)
        # The inner family must see one of its own ids. At a delimiter its step is thrown away.
        token = jnp.minimum(token, self.tasks.vocab_size - 1)
        fresh = select(reset, self.tasks.initial_state(), self.tasks.advance(state.fresh, token))
        if self.log_carry is None:
            return DelimitedState(fresh, None, position)
        unreset = select(~reset, self.tasks.advance(state.unreset, token), state.unreset)
        return DelimitedState(fresh, unreset, position)

    def log_beliefs(self, state: DelimitedState) -> Float[Array, "task hidden"]:
        return self.tasks.log_beliefs(_emitting(state))

    def belief_vectors(self, state: DelimitedState) -> Float[Array, "task hidden"]:
        return self.tasks.belief_vectors(_emitting(state))

    def subfamily(self, indices: Int[Array, " part"] | Any) -> AbstractTasks | None:
        part = self.tasks.subfamily(indices)
        return None if part is None else replaced(self, tasks=part)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        if self.log_carry is not None:
            return super().sampler_start(key, task)
        return self.tasks.sampler_start(key, task), jnp.zeros((), jnp.int32)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Int[Array, ""], Any]:
        if self.log_carry is not None:
            return super().sampler_step(key, task, carry)
        inner, position = carry
        token_key, reset_key, start_key = random.split(key, 3)
        if self.log_rate is None:
            reset = position == self.every
        else:
            reset = categorical(reset_key, self.log_rate) == 1
        token, inner = self.tasks.sampler_step(token_key, task, inner)
        inner = select(reset, self.tasks.sampler_start(start_key, task), inner)
        delimiter = self.token
        if self.log_kinds is not None:
            delimiter += categorical(random.fold_in(reset_key, 1), self.log_kinds)
        return jnp.where(reset, delimiter, token), (inner, jnp.where(reset, 0, position + 1))

    def sampler_hidden(self, task: Int[Array, ""], carry: Any) -> Int[Array, ""]:
        if self.log_carry is not None:
            raise TypeError("With carry > 0 no single hidden state emits a token.")
        inner, position = carry
        return jnp.where(position == 0, PAD, self.tasks.sampler_hidden(task, inner))

    def sized_for(self, length: int) -> AbstractTasks:
        # An inner state that is reset never holds more than one example.
        resets = self.every is not None and self.log_carry is None
        return replaced(
            self, tasks=self.tasks.sized_for(min(length, self.every or 0) if resets else length)
        )

    def task_blocks(self) -> tuple[AbstractTasks, ...]:
        blocks = self.tasks.task_blocks()
        return (
            (self,) if blocks[0] is self.tasks else tuple(replaced(self, tasks=x) for x in blocks)
        )

    def choose_solver(self, execution: Execution) -> Solver:
        if self.log_carry is not None:  # Two inner states must go a token at a time.
            return Solver(self, execution)
        return Segments(self, execution, inner=self.tasks.choose_solver(execution))

    @property
    def _kinds(self) -> int:
        return 1 if self.log_kinds is None else self.log_kinds.shape[-1]


def _emitting(state: DelimitedState) -> Any:
    if state.unreset is not None:
        raise TypeError("With carry > 0 no single hidden state emits a token: no beliefs.")
    return state.fresh
