"""`train`."""

import functools
import os
from collections.abc import Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
import optax
from jax import random
from jaxtyping import PRNGKeyArray

from ..._arguments.limits import count, positive
from ..._arguments.tables import is_traced, on_device
from ..._execution.devices import Devices, as_mesh, wait_for_all
from ..._forking import require_threads
from ..._language.language import Language
from ..._numerics.draws import as_keys
from ..._predictors.predictor import Predictor
from ..._reader.bayes import AbstractBayes
from ..._storage import trees
from .checkpoint import Checkpoint
from .data import Data, block_key
from .identity import Identity, is_undescribed
from .optimizer import (
    LEARNING_RATE,
    Recipe,
    declared_matrices,
    default_rate,
    matrices_by_name,
    trial_updates,
)
from .progress import progress_display
from .result import Training, TrainingDiverged
from .run import Run
from .texts import Texts

MAX_STEPS = 2**28


@functools.singledispatch
def training_data(source: Any, *settings: Any) -> Data:
    """The batches of a source. `lt.regression` registers those of its priors."""
    return Texts(source, *settings)


@runtime_checkable
class _Optimizer(Protocol):
    """Not all of optax's are a `GradientTransformation`: `MultiSteps` is not."""

    init: Any
    update: Any


def train(
    model: Predictor | Sequence[Predictor] | Any,
    language: Language | Any,
    *,
    length: int | None = None,
    steps: int,
    key: PRNGKeyArray,
    targets: Literal["sampled", "exact"] = "sampled",
    batch_size: int = 64,
    learning_rate: float | None = None,
    optimizer: optax.GradientTransformation | None = None,
    reference: Language | Any = None,
    records: int = 10,
    snapshots: int | Sequence[int] = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 200,
    progress: bool = True,
    mesh: Devices = None,
) -> Training:
    """Train a model to predict the next token, or on a regression prior the next y.

    For text the loss is the cross-entropy of rows 0 to `length`, Equation 3 of Jiao et al. (2026).
    For regression it is the squared error, `length` counts points, and the exact target is the
    posterior mean.

    Args:
        model: A `Transformer`, or any Equinox module that is a `Predictor`. A list of models of
            one shape is trained side by side under `vmap`. One that is not causal is refused.
        language: A `Language`, from which every batch is drawn afresh on the device. Or a corpus:
            documents `[document, time]` padded on the right, or a ragged list of them. Or a prior
            of `lt.regression`.
        length: The most tokens that the model reads, so documents are cut after one more. By
            default, a corpus is read whole and a language up to the model's `max_length`.
        steps: The number of updates.
        key: A JAX random key for the batches. With several models, it may be one key for each.
        targets: "sampled" scores the next token. "exact" scores the Bayes reader's whole law of
            it, which has the same expectation and less noise.
        batch_size: Documents in each step. A corpus no larger than this is used whole.
        learning_rate: The peak rate of the default optimiser, 0.02 unless given. For a model
            that declares no matrices and is wider than 32, it is 0.02 * 32 / width unless given.
        optimizer: Any optax optimiser. The default is Muon for the matrices that the model or its
            layers return from a method `hidden_matrices()`, and Adam for the rest.
        reference: The language against whose Bayes reader KL is recorded, on documents of its own.
            By default, the one that is trained on.
        records: How many evenly spaced steps to measure at, besides step 0 and the snapshots.
        snapshots: The steps after which to keep the model, of which 0 may be one. A number asks for
            at most so many log-spaced steps, ending with the last.
        checkpoint: A file for the run's state. If it exists, the run resumes from it and ends as
            if it had never stopped. The file of a different run is refused.
        checkpoint_every: The steps between writes. It is also written whenever the run ends.
        progress: Whether to show progress on standard error.
        mesh: Devices that share each batch. By default, those of a sharded language.

    Returns:
        The run, with the trained `.model` and its `.history`.

    Raises:
        TrainingDiverged: If the loss or a weight stops being finite.

    Example:
        ```python
        model = lt.nn.Transformer(3, 8, width=16, depth=1, heads=2, key=jax.random.key(0))
        run = lt.nn.train(model, lt.zoo.mess3(), steps=100, key=jax.random.key(1), targets="exact")
        print(run.history["kl"][-1] < 0.05)
        # True
        ```
    """
    require_threads()
    if is_traced((model, language, key)):
        raise TypeError(
            "Call train outside jit and vmap. For several seeds, pass a list of models."
        )
    steps, every = count(steps, "steps", 1), count(checkpoint_every, "checkpoint_every", 1)
    if steps > MAX_STEPS:
        raise ValueError(f"steps is {steps:,}, and the limit is {MAX_STEPS:,}.")
    several = type(model) in (list, tuple)
    models = _alike(model if several else (model,))
    _require_one_source(language)
    data: Data = training_data(language, models[0], reference, length, batch_size, targets)
    stated = _learning_rate(optimizer, learning_rate)
    key = _keys(key, len(models) if several else None)
    kept = _snapshots(snapshots, steps)
    measured = _spaced(np.linspace, steps, count(records, "records", 1)) | kept | {0}
    weights = eqx.filter(models[0], eqx.is_inexact_array)
    hidden = declared_matrices(models[0])
    rate: Any = default_rate(weights, hidden) if learning_rate is None else stated
    options = {
        "runs": len(models) if several else None,
        "steps": steps,
        "length": data.length,
        "batch_size": data.batch_size,
        "targets": targets,
        "learning_rate": stated,
        "records": int(records),
        "snapshots": sorted(kept) if np.ndim(snapshots) else len(kept),
    }
    parts = {"model": models, "data": data.identity, "reference": reference, "key": key}
    own = None if optimizer is None else Recipe.of(optimizer, weights)

    def updates(most: int) -> Any:
        """An optimiser is code, so a checkpoint knows it by what it does."""
        trials = on_device(np.array(min(steps, most), np.int32))
        return rate if own is None else trees.named(trial_updates(own, weights, trials))

    # The records of every run read the same examples. No block has this number.
    evaluate = data.evaluation(reference, block_key(random.key(0), 2**32 - 1))
    identity = Identity(
        options, parts, updates, lambda: evaluate(models[0]), checkpoint is not None
    )

    own_mesh = language.mesh if isinstance(language, AbstractBayes) else None
    devices: Any = own_mesh if mesh is None else as_mesh(mesh)
    file, template = Checkpoint(checkpoint), models if several else model
    start = file.read(identity, template)
    if start is None:
        no_losses = np.zeros((*key.shape, 0), np.float32)
        start = Training(template, 0, {}, no_losses, {}, {}, identity.settings)
    if is_undescribed(start.settings):  # It goes on with the default that it began with.
        rate, hidden = stated, matrices_by_name(models[0])
    run = Run(start, data, own or Recipe.default(steps, rate, hidden), key, devices)
    failure, written = None, start.step
    try:
        with progress_display(steps, progress and not jax.process_index()) as show:
            while not failure:
                if run.step in kept:
                    run.snapshots[run.step] = run.model
                if run.step in measured:
                    run.record(evaluate)
                show(run.step, run.latest)
                if run.step == steps:
                    break
                if run.step % every == 0 and run.step > written and file.path:
                    file.write(run.result())
                    written = run.step
                due = min(step for step in measured if step > run.step)
                failure = run.advance(min(due, run.step - run.step % every + every))
    finally:
        result = run.result()
        if run.step > written:
            file.write(result)
    wait_for_all(devices)  # So that no process reads the file before it is written.
    if failure:
        where = f"{file.path} holds" if file.path else "The error's .training is"
        left = f" {where} the run at step {run.step}." if run.step else ""
        raise TrainingDiverged(f"{failure} Try a lower learning rate.{left}", result)
    return result


def _alike(models: Any) -> tuple[Any, ...]:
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
            "Train a PyTorch model in a loop of your own, on batches from language.sample."
        )


def _require_one_source(source: Any) -> None:
    if isinstance(source, list | tuple) and any(isinstance(x, eqx.Module) for x in source):
        raise TypeError(
            "train takes one language or prior, and this is a list of them. For a model of each, "
            "call train for each. For one model of them all, join their tasks with lt.UnionTasks, "
            "or the priors with lt.regression.Mixture."
        )


def _learning_rate(optimizer: Any, learning_rate: float | None) -> float | None:
    if optimizer is None:
        return positive(LEARNING_RATE if learning_rate is None else learning_rate, "learning_rate")
    if not isinstance(optimizer, _Optimizer):
        raise TypeError(f"optimizer must be an optax one, such as optax.adam(1e-3): {optimizer!r}.")
    if learning_rate is not None:
        raise ValueError("learning_rate is for the default optimiser. Give yours its own rate.")
    return None


def _keys(key: Any, runs: int | None) -> PRNGKeyArray:
    key = as_keys(key)
    if key.shape not in ((), (runs,)):
        raise ValueError(f"key must be one key, or one for each model, but has shape {key.shape}.")
    return key if runs is None or key.ndim else random.split(key, runs)


def _snapshots(snapshots: Any, steps: int) -> set[int]:
    if not np.ndim(snapshots):
        return _spaced(np.geomspace, steps, count(snapshots, "snapshots"))
    kept = {count(step, "Each of snapshots") for step in snapshots}
    if max(kept, default=0) > steps:
        raise ValueError(f"snapshots holds step {max(kept)}, but there are {steps} steps.")
    return kept


def _spaced(space: Any, steps: int, number: int) -> set[int]:
    """Up to `number` steps, of which the last is `steps`."""
    number = min(number, steps)
    first = 1 if space is np.geomspace else steps / max(number, 1)
    return set(np.rint(space(steps, first, number)).astype(int).tolist())
