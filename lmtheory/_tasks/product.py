"""Several processes that run side by side, and are seen through one token."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count, require
from .._arguments.module import replaced
from .._arguments.parameters import lawful
from .._arguments.tables import namespace
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import take
from .._numerics.draws import categorical
from .._numerics.logspace import float_dtype, log_matmul
from .._text.tokens import PAD, as_batch, as_tokens
from ..extend import (
    AbstractRowsSolver,
    Categorical,
    Execution,
    Request,
    RunningSum,
    Solution,
    Solver,
    Steps,
    saved_as,
)
from .built_in import AbstractBuiltInTasks, check_tasks
from .hmm import HMMTasks

_MOST = 2**22
"""The most tokens, and the most tasks."""


@saved_as("product-tasks", settings=["chained"], parts=["families"])
@final
class ProductTasks(AbstractBuiltInTasks):
    """Factors that each write a token at every step, and keep their own state.

    A token of the product is one token of each factor, with the first most significant. So is a
    task, and so is a hidden state. The reader keeps the factors apart, and forms the joint state
    only if you ask for its beliefs. `language.beliefs(tokens, factor=i)` gives those of one factor.

    A token costs what it does in the factors, and a prediction also costs the product's vocabulary.

    In a chain, the task that is picked for an `HMMTasks` factor moves the state and then emits from
    it. There is no move before the first token. As always, a belief is about the state behind the
    last token.

    Args:
        *families: The factors.
        chained: Whether each factor's token picks the task by which the next factor takes this
            step. That factor needs one task for each such token. It starts as its task 0 does, and
            has one state, which all its tasks share. The product's tasks are the first factor's.

    Example:
        ```python
        tasks = lt.ProductTasks(lt.zoo.mess3().tasks, lt.zoo.tom_quantum().tasks)
        print(tasks.vocab_size, tasks.split([7, 0]).tolist())
        # 12 [[1, 3], [0, 0]]
        ```
    """

    families: tuple[AbstractTasks, ...]
    chained: bool = eqx.field(static=True)
    _shown: int | None = eqx.field(static=True, repr=False)
    """The one factor whose beliefs are given, if not all."""

    def __init__(self, *families: AbstractTasks, chained: bool = False) -> None:
        if not families:
            raise ValueError("ProductTasks needs at least one family.")
        require(chained, bool, "chained")
        for family in families:
            check_tasks(family)
        self.families, self.chained, self._shown = families, chained, None
        check_size(self._sizes, "The product's vocabulary", "Use fewer factors.", _MOST)
        check_size(self.task_counts, "The product's prior", "Use fewer tasks in each.", _MOST)
        for i, family in enumerate(families[1:] if chained else (), 1):
            if family.num_tasks != self._sizes[i - 1]:
                raise ValueError(
                    f"In a chain, factor {i} needs one task for each of the {self._sizes[i - 1]} "
                    f"tokens of factor {i - 1}, but has {family.num_tasks}."
                )
            # A family with `subfamily` has a task axis on its state, which `_shared` relies on.
            if family.subfamily(np.arange(1)) is None:
                raise ValueError(
                    f"The tasks of factor {i} cannot share a state, because "
                    f"{type(family).__name__} has no subfamily."
                )

    @classmethod
    def from_saved(cls, families: Any, chained: bool) -> "ProductTasks":
        return cls(*families, chained=chained)

    @property
    def num_tasks(self) -> int:
        return math.prod(self.task_counts)

    @property
    def vocab_size(self) -> int:
        return math.prod(self._sizes)

    @property
    def task_counts(self) -> tuple[int, ...]:
        """How many tasks each factor adds. In a chain, only the first adds any."""
        return tuple(1 if self._is_led(i) else x.num_tasks for i, x in enumerate(self.families))

    def split(self, tokens: Int[ArrayLike, "*shape"] | Any) -> Int[ArrayLike, "*shape factor"]:
        """Each factor's part of the product's tokens. Padding stays padding.

        Args:
            tokens: Ids `[..., time]`, or a sample.

        Returns:
            The same with a last axis for the factors.
        """
        ids = as_tokens(as_batch(tokens), self.vocab_size)
        xp = namespace(ids)
        return xp.where(ids[..., None] == PAD, PAD, xp.stack(_digits(ids, self._sizes), axis=-1))

    def showing(self, factor: int) -> "ProductTasks":
        """The same law, with the hidden states of one factor alone.

        Args:
            factor: Its index, from 0.

        Returns:
            A family for reading beliefs. The choice is not saved.
        """
        if count(factor, "factor") >= len(self.families):
            raise ValueError(
                f"factor is {factor}, and they run from 0 to {len(self.families) - 1}."
            )
        return replaced(self, _shown=int(factor))

    def initial_state(self) -> tuple:
        each = enumerate(x.initial_state() for x in self.families)
        return tuple(_shared(own, 0) if self._is_led(i) else own for i, own in each)

    def next_log_probs(self, state: tuple) -> Float[Array, "task vocab"]:
        return _joint(self, [x.next_log_probs(own) for x, own in self._with(state)])

    def token_log_probs(self, state: tuple, token: Int[Array, ""]) -> Float[Array, " task"]:
        digits = _digits(token, self._sizes)
        each = zip(self.families, state, digits, strict=True)
        return _joint_terms(self, [x.token_log_probs(own, y) for x, own, y in each], digits)

    def advance(self, state: tuple, token: Int[Array, ""]) -> tuple:
        tokens = _digits(token, self._sizes)
        after = (x.advance(own, tokens[i]) for i, (x, own) in enumerate(self._with(state)))
        return tuple(
            _led(self.families[i], x, tokens[i - 1]) if self._is_led(i) else x
            for i, x in enumerate(after)
        )

    def log_beliefs(self, state: tuple) -> Float[Array, "task hidden"]:
        return self._beliefs(state, lambda x, own: x.log_beliefs(own), jnp.add, 0.0)

    def belief_vectors(self, state: tuple) -> Float[Array, "task hidden"]:
        return self._beliefs(state, lambda x, own: x.belief_vectors(own), jnp.multiply, 1.0)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> tuple:
        keys, tasks = jax.random.split(key, len(self.families)), _digits(task, self.task_counts)
        return tuple(
            _shared(x.initial_state(), 0) if self._is_led(i) else x.sampler_start(keys[i], tasks[i])
            for i, x in enumerate(self.families)
        )

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: tuple
    ) -> tuple[Int[Array, ""], tuple]:
        keys, tasks = jax.random.split(key, len(self.families)), _digits(task, self.task_counts)
        tokens, carries = [], []
        for i, (family, own) in enumerate(self._with(carry)):
            if self._is_led(i):
                leader = jnp.maximum(tokens[-1], 0)
                token = categorical(keys[i], take(family.next_log_probs(own), leader))
                after = _led(family, family.advance(own, jnp.maximum(token, 0)), leader)
            else:
                token, after = family.sampler_step(keys[i], tasks[i], own)
            tokens.append(jnp.asarray(token, jnp.int32))
            carries.append(after)
        return _number(tokens, self._sizes), tuple(carries)

    def sampler_hidden(self, task: Int[Array, ""], carry: tuple) -> Int[Array, ""]:
        if self.chained:
            raise TypeError("A chain draws its tokens from beliefs, so it has no true states.")
        tasks, hidden = _digits(task, self.task_counts), self._hidden()
        states = [self.families[i].sampler_hidden(tasks[i], carry[i]) for i in hidden]
        return _number(states, [Solver(self.families[i].sized_for(1)).hidden_size for i in hidden])

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, families=tuple(family.sized_for(length) for family in self.families))

    def length_limit(self) -> tuple[int, str] | None:
        ends = [(x.text_structure().max_length, x.length_limit()) for x in self.families]
        found = [own or (most, "One factor's texts end there.") for most, own in ends if most]
        return min(found, default=None)

    def choose_solver(self, execution: Execution) -> Solver:
        return _ByFactor(self, execution)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(family.vocab_size for family in self.families)

    def _is_led(self, factor: int) -> bool:
        return self.chained and factor > 0

    def _with(self, state: tuple) -> Iterator[tuple[AbstractTasks, Any]]:
        return zip(self.families, state, strict=True)

    def _hidden(self) -> list[int]:
        """The factors whose states make up the hidden state."""
        if self._shown is not None:
            return [self._shown]
        if found := [i for i, family in enumerate(self.families) if family.has_hidden_states()]:
            return found
        raise TypeError("No factor of this product has hidden states, so it has no beliefs.")

    def _beliefs(self, state: tuple, read: Callable, join: Callable, unit: float) -> Array:
        each = [jnp.full((tasks, 1), unit, float_dtype()) for tasks in self.task_counts]
        for i in self._hidden():
            each[i] = read(self.families[i], state[i])[: len(each[i])].astype(float_dtype())
        remedy = "Ask for one factor's, with factor=."
        check_size(tuple(x.size for x in each), "The joint belief", remedy, 2**26)
        return _outer(each, join)


@dataclass(frozen=True)
class _ByFactor(AbstractRowsSolver):
    """Finds each factor's laws first, and joins them outside any loop over the tokens.

    A factor with one task is read by its own solver, and any other by a scan.
    """

    careful: bool = False

    def rows(self, request: Request) -> Solution:
        tasks, steps = self.process, request.steps
        digits = _digits(jnp.maximum(steps.y, 0), [x.vocab_size for x in tasks.families])

        def each_law(state: tuple, _: Any) -> list[Array]:
            return [x.next_log_probs(own) for x, own in zip(tasks.families, state, strict=True)]

        laws, flags = [x.swapaxes(0, 1) for x in self.at_each_step(each_law, steps)], []
        for i, family in enumerate(tasks.families):
            if family.num_tasks == 1:  # Its own solver's prediction is then that task's law.
                solver = family.choose_solver(self.execution)
                own = jnp.where(steps.mask, digits[i], PAD)
                asked = Request("predictions", Steps.of_tokens(own), jnp.zeros(1, float_dtype()))
                found = (solver.fallback() if self.careful else solver).solve(asked)
                laws[i] = found.law.log_probs[:, :, None]
                flags += [] if found.ok is None else [found.ok]

        def join(laws: list[Array], digits: list[Array]) -> tuple[Array, Array]:
            taken = [take(law, slice(None), digit) for law, digit in zip(laws, digits, strict=True)]
            return _joint(tasks, laws), _joint_terms(tasks, taken, digits)

        # Without the barrier, XLA would make each factor's law again for every joint token.
        law, terms = jax.vmap(jax.vmap(join))(jax.lax.optimization_barrier(laws), digits)
        ok = functools.reduce(jnp.logical_and, flags) if flags else None
        return Solution(law=Categorical(law), log_probs=RunningSum.of(terms), ok=ok)

    def fallback(self) -> Solver:
        return dataclasses.replace(self, careful=True)

    def memory(self, want: Any, length: int) -> int:
        tasks = self.process
        own = (
            x.num_tasks
            * (x.choose_solver(self.execution).memory(want, length) + 2 * length * x.vocab_size)
            for x in tasks.families
        )
        joint = 4 * (length + 1) * (tasks.vocab_size if want == "predictions" else 2)
        return sum(own) // tasks.num_tasks + joint

    def operations(self, want: Any) -> int:
        own = sum(x.choose_solver(self.execution).operations(want) for x in self.process.families)
        return own + (want == "predictions") * self.process.num_tasks * self.process.vocab_size


def _joint(tasks: ProductTasks, laws: list[Array]) -> Float[Array, "task vocab"]:
    check_size((tasks.num_tasks, tasks.vocab_size), "The tasks' laws", "Use fewer factors.")
    laws = [law.astype(float_dtype()) for law in laws]
    if not tasks.chained:
        return _outer(laws, jnp.add)

    # A factor's token is the next factor's task, so it indexes the rows of the later laws.
    def lead(rest: Array, law: Array) -> Array:
        return (law[:, :, None] + rest[None]).reshape(len(law), -1)

    return functools.reduce(lead, reversed(laws))


def _joint_terms(
    tasks: ProductTasks, terms: list[Array], digits: list[Array]
) -> Float[Array, " task"]:
    """From what each task of each factor gave its part of one token."""
    if tasks.chained:
        terms = [terms[0], *(take(x, i)[None] for x, i in zip(terms[1:], digits, strict=False))]
    return _outer([x.astype(float_dtype())[:, None] for x in terms], jnp.add)[:, 0]


def _outer(tables: Sequence[Float[Array, "_ _"]], join: Callable) -> Float[Array, "rows columns"]:
    """A row for each choice of rows, and a column for each choice of columns."""

    def two(a: Array, b: Array) -> Array:
        return join(a[:, None, :, None], b[None, :, None]).reshape(len(a) * len(b), -1)

    # From the right, so that the longest axis is the innermost.
    return functools.reduce(lambda b, a: two(a, b), reversed(tables))


def _digits(number: Any, sizes: Sequence[int]) -> list[Any]:
    return [number // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes)]


def _number(digits: Sequence[Array], sizes: Sequence[int]) -> Int[Array, ""]:
    number = sum(x * math.prod(sizes[i + 1 :]) for i, x in enumerate(digits))
    # The product's text ends as soon as one factor's does.
    return jnp.where(jnp.any(jnp.stack(digits) == PAD), PAD, number).astype(jnp.int32)


def _led(family: AbstractTasks, state: Any, task: Int[Array, ""]) -> Any:
    """The state after this task has taken a step."""
    state = _shared(state, task)
    if isinstance(family, HMMTasks):
        # The next step's task makes the move. So the belief alone says what comes next.
        return state[0], log_matmul(state[0], lawful(family).log_transitions)
    return state


def _shared(state: Any, task: Any) -> Any:
    """One task's state, in the place of every task's."""
    return jax.tree.map(lambda x: jnp.broadcast_to(jnp.asarray(x)[task], jnp.shape(x)), state)
