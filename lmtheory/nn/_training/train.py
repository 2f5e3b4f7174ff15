"""`train`."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from ..._arguments.limits import count
from ..._arguments.tables import is_traced, on_device
from ..._execution.devices import Devices, as_mesh, wait_for_all
from ..._execution.progress import Show, progress_display
from ..._forking import require_threads
from ..._interrupts import interruptible
from ..._language.language import Language
from ..._language.masks import Where
from ..._predictors.predictor import Predictor
from ..._reader.bayes import AbstractBayes
from ..._storage import trees
from . import arguments
from .checkpoint import Checkpoint
from .feed import Feed
from .identity import Identity, is_undescribed
from .optimizer import (
    Recipe,
    declared_matrices,
    default_rate,
    matrices_by_name,
    trial_updates,
)
from .result import Training, TrainingDiverged
from .run import Run
from .stages import opening

MAX_STEPS = 2**28

Callback: TypeAlias = Callable[[int, Any, dict[str, float]], object]


def train(
    model: Predictor | Sequence[Predictor] | Training | Any,
    language: Language | Sequence[Language] | Any,
    *,
    length: int | None = None,
    steps: int,
    key: PRNGKeyArray,
    targets: Literal["sampled", "exact"] = "sampled",
    where: Where = None,
    batch_size: int = 64,
    learning_rate: float | Sequence[float] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    reference: Language | Any = None,
    records: int = 10,
    callback: Callback | None = None,
    snapshots: int | Sequence[int] = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 200,
    progress: bool = True,
    mesh: Devices = None,
) -> Training:
    """Train a model to predict the next token, or on a prior over points the next y.

    For text the loss is the cross-entropy of rows 0 to `length`, Equation 3 of Jiao et al. (2026).
    For regression it is the squared error, `length` counts points, and the exact target is the
    posterior mean. For classification it is the cross-entropy of the query's label.

    Args:
        model: A `Transformer`, a `Recurrent`, or any Equinox module that is a causal `Predictor`. A
            list of models of one shape is trained side by side under `vmap`. A run that `train`
            returned is continued for `steps` more, on any language, and its history goes on.
        language: A `Language`, from which every batch is drawn afresh on the device. Or a corpus:
            documents `[document, time]` padded on the right, or a ragged list of them. Or a prior
            of `lt.regression` or `lt.classification`. With several models, it may be a list of
            languages or of priors.
        length: The most tokens that the model reads, so documents are cut after one more. By
            default, a corpus is read whole and a language up to the model's `max_length`.
        steps: The number of updates.
        key: A JAX random key for the batches. With several models, it may be one key for each.
        targets: "sampled" scores the next token. "exact" scores the Bayes reader's whole law of
            it, which has the same expectation and less noise.
        where: Which tokens count, in the loss and in the records: "answers", "responses", or a
            function from tokens `[document, length + 1]` to booleans of that shape. For
            classification, "all" counts every label and not the query's alone.
        batch_size: Documents in each step. A corpus no larger than this is used whole.
        learning_rate: The peak rate of the default optimiser, 0.02 unless given. For a model
            that declares no matrices and is wider than 32, it is 0.02 * 32 / width unless given.
            With several models, it may be a list with one for each.
        optimizer: Any optax optimiser. The default is Muon for the matrices that the model or its
            layers return from a method `hidden_matrices()`, and Adam for the rest. Weights of 16
            bits keep their type, and are updated through float32 copies. With `optax.lookahead`
            the model holds the fast weights, which equal the slow ones at the end of each period.
        reference: The language against whose Bayes reader KL is recorded, on documents of its own.
            By default, the one that is trained on. With several models, it may be a list.
        records: How many evenly spaced steps to measure at, besides step 0 and the snapshots.
        callback: Called as `callback(step, model, record)` for each new row of the history, which
            `record` holds as a dict. With several models it is called for each in turn. Its result
            is ignored. A resumed run repeats only the calls since its last checkpoint.
        snapshots: The steps after which to keep the model, of which 0 may be one. A number asks for
            at most so many log-spaced steps, ending with the last.
        checkpoint: A file for the run's state. If it exists, the run resumes from it and ends as
            if it had never stopped. The file of a different run is refused. A model or a language
            is known by what `lt.save` would write of it and, if it holds your own code, by the
            record of step 0, to 1e-4. Your own optimiser is known by its first 10,000 updates, or
            by 100 if the run had no checkpoint and was saved afterwards.
        checkpoint_every: The steps between writes. It is also written whenever the run ends.
        progress: Whether to show progress on standard error.
        mesh: Devices that share each batch. By default, those of a sharded language.

    Returns:
        The run, with the trained `.model` and its `.history`.

    Raises:
        TrainingDiverged: If the loss or a weight stops being finite. Of several models, one that
            diverges stops alone, with a warning, and this is raised only if they all do.

    Example:
        ```python
        model = lt.nn.Transformer(3, 8, width=16, depth=1, heads=2, key=jax.random.key(0))
        run = lt.nn.train(model, lt.zoo.mess3(), steps=100, key=jax.random.key(1), targets="exact")
        print(run.history["kl"][-1] < 0.05)
        # True
        ```
    """
    require_threads()
    earlier = model if isinstance(model, Training) else None
    model, first = (model, 0) if earlier is None else (earlier.model, earlier.step)
    if is_traced((model, language, key)):
        raise TypeError(
            "Call train outside jit and vmap. For several seeds, pass a list of models."
        )
    steps, every = count(steps, "steps", 1), count(checkpoint_every, "checkpoint_every", 1)
    if first + steps > MAX_STEPS:
        raise ValueError(f"steps is {steps:,}, and the limit is {MAX_STEPS - first:,}.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of (step, model, record): {callback!r}.")
    # Not isinstance: a NamedTuple of weights is one model.
    runs = len(model) if type(model) is list or type(model) is tuple else None
    models = arguments.alike((model,) if runs is None else model)
    sources = arguments.for_each(language, "language", runs)
    references = arguments.for_each(reference, "reference", runs)
    stated = arguments.stated_rate(optimizer, learning_rate, runs)
    key, kept = arguments.keys_for(key, runs), arguments.snapshot_steps(snapshots, first, steps)
    spaced = arguments.spaced(np.linspace, steps, count(records, "records", 1))
    measured = {first + step for step in (0, *spaced)} | kept
    # This draws the records' texts, which compiles, so the plain arguments are checked first.
    feed = Feed(sources, references, models, length, batch_size, targets, where)

    weights = eqx.filter(models[0], eqx.is_inexact_array)
    hidden = declared_matrices(models[0])
    rate: Any = default_rate(weights, hidden) if learning_rate is None else stated
    own = None if optimizer is None else Recipe.of(optimizer, weights)
    options = {
        "runs": runs,
        "steps": steps,
        "first": first or None,
        "length": feed.length,
        "batch_size": feed.batch_size,
        "targets": targets,
        "where": feed.selection,
        "learning_rate": stated,
        "records": int(records),
        "snapshots": sorted(kept) if np.ndim(snapshots) else len(kept),
    }
    parts = {"model": models, "data": feed.identity, "reference": reference, "key": key}

    def updates(most: int, weights: Any = weights) -> Any:
        """An optimiser is code, so a checkpoint knows it by what it does."""
        # An array, so that the short and the long trial are one program.
        trials = on_device(np.array(most, np.int32))
        return rate if own is None else trees.named(trial_updates(own, weights, trials))

    identity = Identity(
        options,
        parts,
        lambda most: updates(min(steps, most)),
        lambda: [feed.measure(run, x) for run, x in enumerate(models)],
        checkpoint is not None,
    )
    if own is not None:
        identity.sign_optimizer(updates, weights)
    file, template = Checkpoint(checkpoint), model if runs is None else models
    start = opening(earlier, identity, template, key.shape)
    start = file.read(identity, template) or start
    if is_undescribed(start.settings):  # It goes on with the default that it began with.
        rate, hidden = stated, matrices_by_name(models[0])
    recipe = own or Recipe.default(steps, np.broadcast_to(rate, key.shape), hidden)
    own_mesh = sources[0].mesh if isinstance(sources[0], AbstractBayes) else None
    devices: Any = own_mesh if mesh is None else as_mesh(mesh)
    run = Run(start, feed, recipe, key, devices)
    with progress_display(first + steps, "step", progress and not jax.process_index()) as show:
        failure, result = _to_the_end(run, measured, kept, callback, show, file, every)
    wait_for_all(devices)  # So that no process reads the file before it is written.
    if failure:
        place = f"{file.path} holds" if file.path else "The error's .training is"
        left = f" {place} the run at step {run.step}." if run.step else ""
        raise TrainingDiverged(f"{failure} Try a lower learning rate.{left}", result)
    if result.diverged:
        stops = ", ".join(f"run {k} after step {x}" for k, x in result.diverged.items())
        warnings.warn(
            f"Some models diverged, and stand as they last were: {stops}. Their later records are "
            "NaN. Try a lower learning rate.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


@interruptible()
def _to_the_end(
    run: Run,
    measured: set[int],
    kept: set[int],
    callback: Callback | None,
    show: Show,
    file: Checkpoint,
    every: int,
) -> tuple[str | None, Training]:
    """What stopped the run early, if anything did, and the run. The file has it however it ends."""
    failure, written = None, run.step
    try:
        while not failure:
            if run.step in kept:
                run.snapshots[run.step] = run.model
            for model, record in run.record() if run.step in measured else ():
                if callback is not None:
                    callback(run.step, model, record)
            show(run.step, run.latest)
            if run.step == max(measured):
                break
            if run.step % every == 0 and run.step > written and file.path:
                file.write(run.result())
                written = run.step
            due = min(step for step in measured if step > run.step)
            failure = run.advance(min(due, run.step - run.step % every + every))
    finally:  # Also after Ctrl-C, or an error in the callback.
        result = run.result()
        if run.step > written:
            file.write(result)
    return failure, result
