"""Checking the arguments of `train`, some of which may come once or for each model."""

from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
from jax import random
from jaxtyping import PRNGKeyArray

from ..._arguments.limits import count, positive
from ..._language.language import Language
from ..._numerics.draws import as_keys
from .optimizer import LEARNING_RATE


@runtime_checkable
class _Optimizer(Protocol):
    """Not all of optax's are a `GradientTransformation`: `MultiSteps` is not."""

    init: Any
    update: Any


def alike(models: Any) -> tuple[Any, ...]:
    if not models:
        raise ValueError("The list of models is empty.")
    for model in models:
        _require_weights(model)

    def form(model: Any) -> tuple[Any, Any]:
        weights, rest = eqx.partition(model, eqx.is_inexact_array)
        return jax.tree.map(lambda leaf: f"{leaf.dtype}{leaf.shape}", weights), rest

    for index, model in enumerate(models[1:], 1):
        if not eqx.tree_equal(form(model), form(models[0])):
            raise ValueError(f"Models 0 and {index} differ in more than their weights.")
    return tuple(models)


def _require_weights(model: Any) -> None:
    name = type(model).__name__
    if isinstance(model, Language):
        raise TypeError(f"A {name} has no weights to train. Pass the model first, and then it.")
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(model))):
        raise TypeError(
            f"A {name} has no weights to train: JAX finds no arrays in it. Pass an Equinox module. "
            "Train a PyTorch model in a loop of your own, on lt.batches."
        )


def for_each(sources: Any, name: str, runs: int | None) -> list[Any]:
    """One language or prior for all the models, or one for each. Any other list is a corpus."""
    if not (isinstance(sources, list | tuple) and any(isinstance(x, eqx.Module) for x in sources)):
        return [sources]
    if runs is None:
        raise TypeError(
            f"One model takes one language or prior, and {name} is a list of them. For a model of "
            "each, pass a list of models too. For one model of them all, join their tasks with "
            "lt.UnionTasks, or the priors with lt.regression.Mixture."
        )
    if len(sources) != runs:
        raise ValueError(f"There are {runs} models, and {name} is a list of {len(sources)}.")
    if len({type(x) is Language for x in sources}) > 1:
        raise TypeError(f"{name} is a list, so it must hold only languages or only priors.")
    return list(sources)


def stated_rate(optimizer: Any, learning_rate: Any, runs: int | None) -> float | list[float] | None:
    if optimizer is not None:
        if not isinstance(optimizer, _Optimizer):
            raise TypeError(
                f"optimizer must be an optax one, such as optax.adam(1e-3): {optimizer!r}."
            )
        if learning_rate is not None:
            raise ValueError("learning_rate is for the default optimiser. Give yours its own rate.")
        return None
    if not np.ndim(learning_rate):
        return positive(LEARNING_RATE if learning_rate is None else learning_rate, "learning_rate")
    if len(learning_rate) != runs:
        raise ValueError(
            f"learning_rate is a list of {len(learning_rate)}, so pass a list of as many models."
        )
    return [positive(rate, "Each learning_rate") for rate in learning_rate]


def keys_for(key: Any, runs: int | None) -> PRNGKeyArray:
    key = as_keys(key)
    if key.shape not in ((), (runs,)):
        raise ValueError(f"key must be one key, or one for each model, but has shape {key.shape}.")
    return key if runs is None or key.ndim else random.split(key, runs)


def snapshot_steps(snapshots: Any, first: int, steps: int) -> set[int]:
    if not np.ndim(snapshots):
        return {first + x for x in spaced(np.geomspace, steps, count(snapshots, "snapshots"))}
    kept = {count(step, "Each of snapshots") for step in snapshots}
    for step in (x for x in kept if not first <= x <= first + steps):
        span = f"they run from {first} to {first + steps}" if first else f"there are {steps} steps"
        raise ValueError(f"snapshots holds step {step}, but {span}.")
    return kept


def spaced(space: Any, steps: int, number: int) -> set[int]:
    """Up to `number` steps, of which the last is `steps`."""
    number = min(number, steps)
    first = 1 if space is np.geomspace else steps / max(number, 1)
    # Counted down from `steps`, so that a single point is the last step and not the first.
    return set(np.rint(space(steps, first, number)).astype(int).tolist())
