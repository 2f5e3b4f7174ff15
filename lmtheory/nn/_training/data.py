"""What a model is trained on, and what it is measured on as it goes."""

import abc
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._arguments.limits import choice, count
from ..._language.language import Language
from .._models.layers import Matmul

_SPLIT = 2**16
"""The size of the residual stream from which halving a batch is worth its longer compilation."""

T = TypeVar("T")

Measure: TypeAlias = Callable[[Any], dict[str, float]]
"""Takes a record of a model. It also refuses a user's own that is not causal, and at every record,
since a layer that starts at zero shows nothing at first."""


class Examples(Protocol):
    """Batches of any kind, as a pytree of arrays with the same leading axes."""

    @property
    def targets(self) -> Array:
        """`[*batch, row, ...]`, with one row for each term of the loss."""
        ...

    def totals(self, model: Any, matmul: Matmul | None) -> tuple[Array, Array]:
        """One batch's summed loss, and how many rows count. `matmul` is a CPU's faster one."""
        ...

    def stream_size(self, model: Any) -> int:
        """The numbers in one batch's residual stream, or 0 if the model is not ours."""
        ...


class Data(abc.ABC):
    """What `train` draws from. It asks for a block of batches at once, as that is cheaper."""

    identity: Any
    """What decides the batches, by which a checkpoint knows them."""
    selection = ""
    """The same for `where`, in words."""

    def __init__(self, length: int, batch_size: int, targets: str, at_once: int) -> None:
        """`at_once` examples are drawn for a block and for the records alike, by one program."""
        self.length, self.batch_size = length, count(batch_size, "batch_size", 1)
        self.exact = choice(targets, "targets", "sampled", "exact") == "exact"
        self.at_once, self.block_size = at_once, max(at_once // self.batch_size, 1)

    @abc.abstractmethod
    def block(self, key: PRNGKeyArray) -> Examples:
        """The batches of `block_size` steps, on the device."""

    @abc.abstractmethod
    def evaluation(self, reference: Any, key: PRNGKeyArray) -> Measure:
        """What takes each record, on examples that are drawn once with this key."""


def block_key(key: PRNGKeyArray, number: int) -> PRNGKeyArray:
    return _fold_in(key, np.uint32(number))


_fold_in = jax.jit(jax.random.fold_in)  # One program, where a bare call makes two.


def in_batches(examples: T, shape: tuple[int, int]) -> T:
    """`[example, ...]` as `[step, example, ...]`, without those that are left over."""
    return jax.tree.map(lambda x: x[: math.prod(shape)].reshape(*shape, *x.shape[1:]), examples)


def in_halves(
    forward: Callable[..., Array], inputs: Array, size: int, matmul: Matmul | None
) -> Array:
    """On a CPU, XLA runs two halves side by side, which fills the waits between small kernels."""
    if matmul is None:
        return forward(inputs)
    halves = jnp.array_split(inputs, 2 if size >= _SPLIT else 1)
    return jnp.concatenate([forward(half, matmul=matmul) for half in halves if len(half)])


def same_vocabulary(language: Language, vocab_size: int) -> Language:
    if language.vocab_size != vocab_size:
        raise ValueError(
            f"The language has {language.vocab_size} tokens, counting any delimiter, and the "
            f"model has {vocab_size}. Build the model with vocab_size=language.vocab_size."
        )
    return language
