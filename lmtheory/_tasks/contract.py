"""An early, readable check that a user's own family keeps to `AbstractTasks`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.limits import count, require
from .._numerics.tables import is_traced, normalized
from .base import AbstractTasks
from .structure import TextStructure


def check_tasks(tasks: Any) -> None:
    """Check the shapes of one step and, where its values are known, the first token's law."""
    name = type(tasks).__name__
    if not isinstance(tasks, AbstractTasks):
        raise TypeError(
            f"tasks must be a family such as lt.NGramTasks or lt.HMMTasks, but is a {name}."
        )
    if type(tasks).__module__.startswith("lmtheory."):
        return
    shape = (count(tasks.num_tasks, "num_tasks", 1), count(tasks.vocab_size, "vocab_size", 1))
    structure = tasks.text_structure()
    require(structure, TextStructure, f"{name}.text_structure()")
    if structure.delimiter is not None and count(structure.delimiter, "delimiter") >= shape[1]:
        raise ValueError(f"{name}'s delimiter is {structure.delimiter}, which is not a token.")
    if structure.kinds != 1 and not structure.reserved:
        raise ValueError(f"{name} has several kinds of delimiter, so they must be reserved.")
    before = jax.eval_shape(lambda: tasks.initial_state())
    after = jax.eval_shape(lambda: tasks.advance(tasks.initial_state(), jnp.zeros((), jnp.int32)))
    if _layout(before) != _layout(after):
        raise ValueError(
            f"{name}.advance must keep the state's structure, shapes and kinds of number, "
            f"but turned {before} into {after}."
        )
    log_probs = tasks.next_log_probs(tasks.initial_state())
    if log_probs.shape != shape:
        raise ValueError(
            f"{name}.next_log_probs must return [task, vocab] = {shape}, not {log_probs.shape}."
        )
    if not is_traced(log_probs):
        normalized(np.exp(np.asarray(log_probs, np.float64)), f"exp({name}.next_log_probs(start))")


def _layout(state: Any) -> tuple[Any, list[tuple[tuple[int, ...], bool]]]:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(leaf.shape, jnp.issubdtype(leaf.dtype, jnp.inexact)) for leaf in leaves]
