"""Grammars as a family of tasks."""

from collections.abc import Mapping, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ..._arguments.limits import check_size, check_work, count, kind_of
from ..._arguments.module import replaced
from ..._arguments.parameters import LAWS, lawful
from ..._arguments.tables import SavedLogs, TableLike, log_table
from ..._numerics.arrays import is_traced
from ..._numerics.logspace import log_normalize
from ..._text.names import as_names
from ...extend import Execution, Solver, saved_as
from ..built_in import AbstractBuiltInTasks
from . import chart, sampler
from .binary import Rules
from .mass import require_finite
from .plan import ChartPlan, planned
from .solver import Parser, Parsing, lanes_first, lanes_last, read_on
from .tables import Tables, tables_of

MOST_NUMBERS = 2**28
"""In the chart of one text, and in the table of probabilities."""
_MOST_SYMBOLS = 2**11
"""Where n symbols start one another in a chain or a cycle, each call sums n^3 terms to close the
left corners. That takes about five seconds for a thousand."""


@saved_as(
    "grammar",
    settings=["symbols", "bodies", "vocab_size", "max_length", "end"],
    logs=["log_probs"],
)
@final
class GrammarTasks(AbstractBuiltInTasks):
    """Probabilistic context-free grammars on one set of rules. `lt.grammar` reads them from text.

    A task writes a sentence and then the end token. After that, or after a token that it rules
    out, it starts a new sentence.

    Probabilities that are traced or trained are not checked for endless derivations. The next
    token's law is then that of a writer who goes from left to right and may never stop, given that
    a token comes.

    Args:
        rules: For each symbol's name, a list of its bodies. A body is a list of symbols' names and
            tokens' ids, and may be empty. The first symbol is the start.
        probs: `[task, symbol, rule]`, with zeros after a symbol's last rule. It may be traced. By
            default there is one task, in which each symbol's rules are equally likely.
        vocab_size: The number of tokens, with the end token.
        max_length: The most tokens in a text, with the end token.
        end: The id of the end token, which no rule writes. By default it is the last.

    Example:
        ```python
        tasks = lt.GrammarTasks({"S": [[0, "S", 1], []]}, vocab_size=3, max_length=16)
        print(f"{lt.Language(tasks, eos=2).log_prob([0, 0, 1, 1, 2]):.3f}")
        # -2.079
        ```
    """

    log_probs: Float[Array, "task symbol rule"] = eqx.field(metadata=LAWS)
    symbols: tuple[str, ...] = eqx.field(static=True)
    """The names of the symbols, in the order of `probs`."""
    vocab_size: int = eqx.field(static=True)
    max_length: int = eqx.field(static=True)
    end: int = eqx.field(static=True)
    _rules: Rules = eqx.field(static=True, repr=False)
    _room: int = eqx.field(static=True, repr=False)
    _tables: Tables | None = eqx.field(repr=False)

    def __init__(
        self,
        rules: Mapping[str, Sequence[Sequence[str | int]]],
        probs: TableLike | None = None,
        *,
        vocab_size: int,
        max_length: int,
        end: int | None = None,
    ) -> None:
        self.vocab_size = count(vocab_size, "vocab_size", 1)
        self.max_length = self._room = count(max_length, "max_length", 1)
        check_size((self.max_length,), "A text", "Lower max_length.")
        self.end = self.vocab_size - 1 if end is None else count(end, "end")
        self.symbols, self._rules = numbered(rules, self.vocab_size, self.end)
        sizes, width = np.array([len(x) for x in self._rules.bodies]), self._rules.width
        check_size((len(sizes), width), "The rules' table", "Use fewer rules.", MOST_NUMBERS)
        listed = np.arange(width)[None] < sizes[:, None]
        given = (listed / sizes[:, None])[None] if probs is None else probs
        self.log_probs = log_table(given, "probs", task=None, symbol=len(sizes), rule=width)
        self._tables = None
        require_room(self._plan, "Lower max_length.")
        if is_traced(self.log_probs):
            return
        known = np.exp(np.asarray(self.log_probs, np.float64))
        for symbol in np.flatnonzero((known * ~listed).any(axis=(0, 2))):
            name = self.symbols[symbol]
            raise ValueError(f"probs has weight past the {sizes[symbol]} rules of {name}.")
        if not isinstance(probs, SavedLogs):  # Training may have moved it past the limit.
            names = [*map(str, range(self.vocab_size)), *self.symbols]
            for task, own in enumerate(known):
                require_finite(self._rules, own, names.__getitem__, f"task {task}")

    @classmethod
    def from_saved(cls, symbols: Any, bodies: Any, **rest: Any) -> "GrammarTasks":
        return cls(dict(zip(symbols, bodies, strict=True)), **rest)

    @property
    def num_tasks(self) -> int:
        return self.log_probs.shape[0]

    @property
    def probs(self) -> Float[Array, "task symbol rule"]:
        return jnp.exp(lawful(self).log_probs)

    @property
    def bodies(self) -> tuple[tuple[tuple[str | int, ...], ...], ...]:
        """Each symbol's bodies, as the constructor takes them."""
        names = (*range(self.vocab_size), *self.symbols)
        return tuple(tuple(tuple(names[x] for x in y) for y in z) for z in self._rules.bodies)

    @property
    def _plan(self) -> ChartPlan:
        return planned(self._rules, self._room)

    def initial_state(self) -> Parser:
        plan, tables = self._plan, lanes_last(self._made_tables())
        past = jnp.full((plan.slots, plan.reach, self.num_tasks), -jnp.inf, tables.rules.dtype)
        length = jnp.zeros(self.num_tasks, jnp.int32)
        return lanes_first(Parser(past, chart.opening(plan, tables), length))

    def next_log_probs(self, state: Parser) -> Float[Array, "task vocab"]:
        full = state.length[:, None] >= self.max_length
        return jnp.where(full, -jnp.inf, log_normalize(state.predicted.tokens))

    def advance(self, state: Parser, token: Int[Array, ""]) -> Parser:
        tokens = jnp.full((1, self.num_tasks), token, jnp.int32)
        tables, state = lanes_last((self._made_tables(), state))
        return lanes_first(read_on(self._plan, tables, state, tokens)[0])

    def log_beliefs(self, state: Parser) -> Any:
        raise TypeError(
            "A grammar has no hidden states, so it has no beliefs. For what its reader believes "
            "about the tree, use lt.open_constituents."
        )

    def subfamily(self, indices: Int[Array, " part"] | Any) -> "GrammarTasks":
        return jax.tree.map(lambda table: table[indices], self)

    def sized_for(self, length: int) -> "GrammarTasks":
        room = max(min(length, self._room), 1)
        return self if room == self._room else replaced(self, _room=room, _tables=None)

    def length_limit(self) -> tuple[int, str]:
        return self.max_length, "Raise the grammar's max_length."

    def with_tables(self) -> "GrammarTasks":
        return replaced(self, _tables=self._made_tables())

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple:
        # No symbol is opened, so a key's draws do not depend on the length or on the plan's costs.
        plan = planned(self._rules, 1, opened=False)
        weights = jax.vmap(lambda x: sampler.option_weights(plan, x))(lawful(self).log_probs)
        return lax.stop_gradient(weights), sampler.empty_stack(self._room)

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple
    ) -> tuple[Int[Array, ""], tuple]:
        plan = planned(self._rules, 1, opened=False)
        token, stack = sampler.draw(plan, key, carry[0], task, carry[1])
        return token, (carry[0], stack)

    def choose_solver(self, execution: Execution) -> Solver:
        return Parsing(self, execution, plan=self._plan, tables=self._made_tables)

    def _made_tables(self) -> Tables:
        if self._tables is not None:
            return self._tables
        return jax.vmap(lambda x: tables_of(self._plan, x))(lawful(self).log_probs)


def rules_of(tasks: GrammarTasks) -> Rules:
    return tasks._rules  # noqa: SLF001  It is private so that the family does not show it.


def require_room(plan: ChartPlan, remedy: str) -> None:
    """Refuse a plan whose longest text could not be read."""
    what = f"A text of {plan.room:,} tokens"
    remedy += (
        " Where a grammar nests without a bound, the chart grows with the square of the length, "
        "and the work with the cube."
    )
    check_size((plan.held(plan.room),), f"The chart of {what.lower()}", remedy, MOST_NUMBERS)
    check_work(2 * plan.closing, "This grammar", "Use fewer symbols, or shorter bodies.")
    check_work(2 * plan.cost * plan.room, what, remedy)


def numbered(rules: Any, vocab_size: int, end: int) -> tuple[tuple[str, ...], Rules]:
    if not isinstance(rules, Mapping) or not rules:
        raise TypeError(
            f"rules must be a dict from each symbol to its bodies, but is {kind_of(rules)} or "
            "empty. lt.grammar reads rules that are written as text."
        )
    if end >= vocab_size:
        raise ValueError(f"end is {end}, but the tokens run from 0 to {vocab_size - 1}.")
    if len(rules) > _MOST_SYMBOLS:
        raise ValueError(f"There are {len(rules):,} symbols, and the limit is {_MOST_SYMBOLS:,}.")
    symbols = as_names(list(rules), "The symbols", spaces=False)
    ids = {name: i for i, name in enumerate(rules, vocab_size)}

    def number(child: Any, head: str) -> int:
        if isinstance(child, str):
            if child not in ids:
                raise ValueError(f"{head} uses the symbol {child!r}, which has no rules.")
            return ids[child]
        if (token := count(child, f"A token in a rule of {head}")) == end or token >= vocab_size:
            raise ValueError(f"A rule of {head} writes {token}, which is the end token or none.")
        return token

    for head, bodies in rules.items():
        if not len(bodies) or not all(isinstance(x, list | tuple | np.ndarray) for x in bodies):
            raise ValueError(f"{head} needs a list of bodies, each a list, such as [['A', 0], []].")
    bodies = (tuple(tuple(number(x, head) for x in y) for y in z) for head, z in rules.items())
    return symbols, Rules(tuple(bodies), vocab_size, end)
