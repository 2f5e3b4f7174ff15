"""A run in progress: its state on the device, and what has been recorded of it."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, PRNGKeyArray

from ..._arguments.tables import on_device
from ..._execution.compiling import compiled
from ..._execution.devices import place
from ..._numerics.arrays import select
from ..._numerics.optimize import State, initial_moments
from ..._storage import trees
from .data import Examples, block_key
from .feed import Feed
from .optimizer import Recipe
from .result import Training
from .step import advance, cannot_overflow, spot_check


class Run:
    """One model, or a tuple of them stacked on a first axis, with a key for each."""

    def __init__(
        self,
        start: Training,
        feed: Feed,
        recipe: Recipe,
        key: PRNGKeyArray,
        mesh: Mesh | None,
    ) -> None:
        # A stage on other data gets other batches. From 2^31 on, no block has that number.
        if stream := start.settings.get("stream"):
            key = jax.vmap(block_key, (0, None))(key.reshape(-1), 2**31 + stream).reshape(key.shape)
        self._feed, self._recipe, self._key, self._mesh = feed, recipe, key, mesh
        first, self._diverged = start.settings.get("first") or 0, dict(start.diverged)
        self._settings, self._several = start.settings, type(start.model) is tuple
        self.step, self.snapshots = start.step, dict(start.snapshots)
        self._losses = np.zeros((*key.shape, first + start.settings["steps"]), np.float32)
        self._losses[..., : start.step] = start.losses
        self._history = {name: column.tolist() for name, column in start.history.items()}
        self._block: tuple[int, Examples] | None = None

        models = start.model if self._several else (start.model,)
        weights, self._rest = eqx.partition(models[0], eqx.is_inexact_array)
        if self._several:
            each = eqx.filter(models, eqx.is_inexact_array)
            weights = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        moments = _initial_moments(recipe, weights, self._several)
        if start.step > first or start.optimizer_state:
            # Some of optax's constants follow jax_enable_x64, which may have changed since.
            types = {name: x.dtype for name, x in trees.named(moments).items()}
            saved = {k: x.astype(types.get(k, x.dtype)) for k, x in start.optimizer_state.items()}
            try:
                fresh, moments = moments, trees.fill(moments, saved)
            except ValueError as error:
                raise ValueError(f"The checkpoint is from another optimizer. {error}") from None
            if start.step == first:  # A schedule that had run down would train nothing.
                moments = jax.tree.map(
                    lambda new, old: new if _is_schedule(new) else old,
                    fresh,
                    moments,
                    is_leaf=_is_schedule,
                )
        # Through the host, so that a resumed run has the very types of a new one.
        state = State(weights, moments)
        self._state: State = place(trees.fill(state, trees.named(state)), mesh)

    @property
    def models(self) -> tuple[Any, ...]:
        if not self._several:
            return (eqx.combine(self._state.weights, self._rest),)
        leaves, structure = jax.tree.flatten(self._state.weights)
        each = zip(*map(np.asarray, leaves), strict=True)
        return tuple(
            eqx.combine(jax.device_put(jax.tree.unflatten(structure, one)), self._rest)
            for one in each
        )

    @property
    def model(self) -> Any:
        return self.models if self._several else self.models[0]

    @property
    def latest(self) -> str:
        """The last record in words, averaged over the runs that go on."""
        rows = [x - self._key.size for x in range(self._key.size) if x not in self._diverged]
        names = {"loss": "loss", "kl": "KL", "distance": "distance"}
        means = {
            label: sum(self._history[name][row] for row in rows) / max(len(rows), 1)
            for name, label in names.items()
            if name in self._history
        }
        return ", ".join(f"{label} {x:.4g}" for label, x in means.items() if not math.isnan(x))

    def result(self) -> Training:
        history = {name: np.array(column) for name, column in self._history.items()}
        losses, moments = self._losses[..., : self.step].copy(), trees.named(self._state.optimizer)
        rest = dict(self.snapshots), moments, self._settings, self._diverged
        return Training(self.model, self.step, history, losses, *rest)

    def record(self) -> list[tuple[Any, dict[str, Any]]]:
        """Measure this step, unless that is done, and give each model with its new row.

        An interruption leaves no half of a record.
        """
        place = {"stage": self._settings["stage"]} if "stage" in self._settings else {}
        place["step"] = self.step
        # A resumed run may have recorded this step before it stopped.
        if all(self._history.get(name, [None])[-1] == x for name, x in place.items()):
            return []
        models, rows, before = self.models, [], len(self._history.get("step", ()))
        for run, model in enumerate(models):
            found = self._feed.measure(run, model)
            found = dict.fromkeys(found, math.nan) if run in self._diverged else found
            rows.append(({"run": run} if self._several else {}) | place | found)
        # A stage with no reference has no KL.
        self._history = {
            name: self._history.get(name, [math.nan] * before)
            + [x.get(name, math.nan) for x in rows]
            for name in [*rows[0], *self._history]
        }
        return list(zip(models, rows, strict=True))

    def advance(self, stop: int) -> str | None:
        """Go toward step `stop`, within one block. If every model fails, stay put and say how."""
        size = self._feed.block_size
        base = self.step - self.step % size
        if self._block is None or self._block[0] != base:
            self._block = base, place(self._feed.block(self._key, base // size), self._mesh)
        first, last, block = self.step - base, min(stop - base, size), self._block[1]
        bounds = on_device(np.array(first, np.int32)), on_device(np.array(last, np.int32))
        state, losses, largest = advance(
            self._state, self._rest, self._recipe, block, *bounds, self._mesh, self._several
        )
        losses = np.array(losses)[..., first:last]
        failures = self._failures(state, block, np.atleast_2d(losses), np.atleast_1d(largest))
        stopped = [*self._diverged, *failures]
        if len(stopped) == self._key.size:
            return " ".join(failures.values()) or "Every model had already diverged."
        # Under vmap every model takes the steps, so those that diverged are put back.
        if stopped:
            losses[stopped] = np.nan
            state = _held(np.isin(np.arange(self._key.size), stopped), self._state, state)
        self._losses[..., self.step : base + last] = losses
        diverged = self._diverged | dict.fromkeys(failures, self.step)
        self._state, self.step, self._diverged = state, base + last, diverged
        return None

    def _failures(
        self, state: State, block: Examples, losses: np.ndarray, largest: np.ndarray
    ) -> dict[int, str]:
        """What went wrong in each run that has diverged since the last step that was kept."""
        found, end, checked = {}, self.step + losses.shape[1], None
        for run in (x for x in range(len(losses)) if x not in self._diverged):
            whose, bad = f" of run {run}" * self._several, ~np.isfinite(losses[run])
            if bad.any():
                value, step = losses[run, bad.argmax()], self.step + bad.argmax() + 1
                found[run] = f"The loss{whose} was {value} at step {step}."
            # Each loss is from before its step, so none of them shows what the last step did.
            elif not np.isfinite(largest[run]):
                found[run] = f"A weight{whose} was no longer finite after step {end}."
            elif not cannot_overflow(self._rest, float(largest[run])):
                if checked is None:
                    checked = np.ravel(spot_check(state.weights, self._rest, block, self._several))
                if not np.isfinite(checked[run]):
                    found[run] = f"The loss{whose} was no longer finite after step {end}."
        return found


def _is_schedule(state: Any) -> bool:
    """optax has several states that count a schedule's steps, and only their names are alike."""
    return "Schedule" in type(state).__name__


@compiled
def _held(stopped: Bool[Array | np.ndarray, " run"], before: State, after: State) -> State:
    return jax.vmap(select)(jnp.asarray(stopped), before, after)


@compiled
def _initial_moments(recipe: Recipe, weights: Any, several: bool) -> Any:
    def of(recipe: Recipe, weights: Any) -> Any:
        return initial_moments(recipe.made_for(weights), weights)

    return (jax.vmap(of) if several else of)(recipe, weights)
