"""Tasks that are made from their index when they are needed, and never stored."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import WORKING_ELEMENTS, check_size, count
from .._arguments.module import replaced
from .._arguments.parameters import lawful
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._numerics.arrays import in_pieces, size_of
from .._text.axes import labels_in
from ..extend import saved_as
from .built_in import AbstractBuiltInTasks, check_tasks


@saved_as("generated", arrays=["indices"], parts=["make"])
@final
class GeneratedTasks(AbstractBuiltInTasks):
    """`make(indices)` gives the family of the tasks with these indices.

    Inference makes the tasks a chunk at a time, so only numbers such as the posterior take memory
    for all of them. A `Stream` makes them anew at every call.

    Args:
        make: A JAX function from int32 `[chunk]` to a family of that many tasks. A task must depend
            on its own index alone, as with `jax.random.fold_in(key, index)` under `vmap`.
        num_tasks: The indices run from 0 to `num_tasks - 1`.
    """

    make: Any
    indices: Int[Array, " task"]
    vocab_size: int = eqx.field(static=True)
    # Every call asks for these two, and `make` is slow to trace.
    _structure: TextStructure = eqx.field(static=True, repr=False)
    _limit: tuple[int, str] | None = eqx.field(static=True, repr=False)
    _length: int | None = eqx.field(static=True, repr=False, default=None)
    """What each family is sized for as it is made."""

    def __init__(
        self, make: Callable[[Int[Array, " chunk"]], AbstractTasks], num_tasks: int
    ) -> None:
        num_tasks = count(num_tasks, "num_tasks", 1)
        check_size((num_tasks,), "The prior", "Use fewer tasks.")
        # Two sizes, so that an axis cannot pass for the task axis by chance.
        for size in (3, 1):
            family = make(jnp.arange(size, dtype=jnp.int32) % num_tasks)
            check_tasks(family)
            if family.text_structure().delimiter is not None:
                raise TypeError("Put the delimiter outside: lt.Delimited(lt.GeneratedTasks(...)).")
            if labels_in(family, "token"):
                raise TypeError(
                    "make gives tables with labels, which a language cannot put in its order. "
                    "Pass their .to_numpy(), in the order of the vocabulary."
                )
            state = jax.eval_shape(family.sized_for(1).initial_state)
            leading = {leaf.shape[:1] for leaf in jax.tree.leaves(state)}
            if family.num_tasks != size or leading - {(size,)}:
                raise ValueError(
                    "make must return one task for each index, with a leading task axis on its "
                    f"state. For {size} indices it gave {family.num_tasks} tasks."
                )
            self.vocab_size, self._limit = family.vocab_size, family.length_limit()
            self._structure = family.text_structure()
        is_pytree = isinstance(make, eqx.Module | jax.tree_util.Partial)
        # A plain function would be a leaf that is no array, which `jit` cannot take.
        self.make = make if is_pytree else jax.tree_util.Partial(make)
        self.indices = jax.device_put(np.arange(num_tasks, dtype=np.int32))

    @classmethod
    def from_saved(cls, make: Any, indices: np.ndarray) -> "GeneratedTasks":
        """Only a built-in maker, which is tables and no code, can have been saved."""
        whole = cls(make, make.num_tasks)
        if indices.ndim != 1 or not np.isin(indices, np.arange(whole.num_tasks)).all():
            raise ValueError("indices must be a list of the tasks' ids.")
        return eqx.tree_at(lambda x: x.indices, whole, jax.device_put(indices.astype(np.int32)))

    @property
    def num_tasks(self) -> int:
        return self.indices.shape[0]

    def text_structure(self) -> TextStructure:
        return self._structure

    def initial_state(self) -> Any:
        return self._in_chunks(lambda family, _: family.initial_state(), None)

    def next_log_probs(self, state: Any) -> Float[Array, "task vocab"]:
        return self._in_chunks(lambda family, now: family.next_log_probs(now), state)

    def token_log_probs(self, state: Any, token: Int[Array, ""]) -> Float[Array, " task"]:
        return self._in_chunks(lambda family, now: family.token_log_probs(now, token), state)

    def advance(self, state: Any, token: Int[Array, ""]) -> Any:
        return self._in_chunks(lambda family, now: family.advance(now, token), state)

    def log_beliefs(self, state: Any) -> Float[Array, "task hidden"]:
        return self._in_chunks(lambda family, now: family.log_beliefs(now), state)

    def belief_vectors(self, state: Any) -> Float[Array, "task hidden"]:
        return self._in_chunks(lambda family, now: family.belief_vectors(now), state)

    def sampler_start(self, key: PRNGKeyArray, task: Int[Array, ""]) -> Any:
        family = self._made(self.indices[task][None])
        # The tables are made once for each text. A loop can carry only their arrays, so each step
        # puts those back into the family's outline.
        arrays = eqx.filter(family, eqx.is_array)
        return arrays, family.sampler_start(key, jnp.zeros((), jnp.int32))

    def sampler_step(
        self, key: PRNGKeyArray, task: Int[Array, ""], carry: Any
    ) -> tuple[Array, Any]:
        arrays, inner = carry
        family = eqx.combine(arrays, self._shape())
        token, inner = family.sampler_step(key, jnp.zeros((), jnp.int32), inner)
        return token, (arrays, inner)

    def sampler_hidden(self, task: Int[Array, ""], carry: Any) -> Int[Array, ""]:
        family = eqx.combine(carry[0], self._shape())
        return family.sampler_hidden(jnp.zeros((), jnp.int32), carry[1])

    def subfamily(self, indices: Int[Array, " part"] | Any) -> AbstractTasks:
        return eqx.tree_at(lambda tasks: tasks.indices, self, self.indices[indices])

    def sized_for(self, length: int) -> AbstractTasks:
        return replaced(self, _length=length)

    def length_limit(self) -> tuple[int, str] | None:
        return self._limit

    def allows_float64(self) -> bool:
        return False  # `make` would draw other tables from the same keys.

    def with_tables(self) -> AbstractTasks:
        return self._made(self.indices).with_tables()

    def _made(self, indices: Int[Array, " chunk"]) -> AbstractTasks:
        family = lawful(self.make(indices))
        return family if self._length is None else family.sized_for(self._length)

    def _shape(self) -> AbstractTasks:
        return eqx.filter_eval_shape(self._made, np.zeros(1, np.int32))

    def _in_chunks(self, function: Callable[[AbstractTasks, Any], Any], state: Any) -> Any:
        def chunk(rows: Int[Array, " chunk"]) -> Any:
            return function(self._made(self.indices[rows]), jax.tree.map(lambda x: x[rows], state))

        width = max(1, WORKING_ELEMENTS // max(size_of(self._shape()), 1))
        return in_pieces(chunk, self.num_tasks, width)
