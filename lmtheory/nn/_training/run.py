"""A run in progress: its state on the device, and what has been recorded of it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..._arguments.tables import on_device
from ..._execution.compiling import compiled
from ..._execution.devices import place
from ..._numerics.optimize import State, initial_moments
from ..._storage import trees
from .data import Data, Examples, Measure, block_key
from .optimizer import Recipe
from .result import Training
from .step import advance, cannot_overflow, spot_check


class Run:
    """One model, or a tuple of them stacked on a first axis, with a key for each."""

    def __init__(
        self,
        start: Training,
        data: Data,
        recipe: Recipe,
        key: PRNGKeyArray,
        mesh: Mesh | None,
    ) -> None:
        self._data, self._recipe, self._key, self._mesh = data, recipe, key, mesh
        self._settings, self._several = start.settings, type(start.model) is tuple
        self.step, self.snapshots = start.step, dict(start.snapshots)
        self._losses = np.zeros((*key.shape, start.settings["steps"]), np.float32)
        self._losses[..., : start.step] = start.losses
        self._history = {name: column.tolist() for name, column in start.history.items()}
        self._block: tuple[int, Examples] | None = None

        models = start.model if self._several else (start.model,)
        weights, self._rest = eqx.partition(models[0], eqx.is_inexact_array)
        if self._several:
            each = eqx.filter(models, eqx.is_inexact_array)
            weights = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
        moments = _initial_moments(recipe, weights, self._several)
        if start.step:
            # Some of optax's constants follow jax_enable_x64, which may have changed since.
            types = {name: x.dtype for name, x in trees.named(moments).items()}
            saved = {k: x.astype(types.get(k, x.dtype)) for k, x in start.optimizer_state.items()}
            try:
                moments = trees.fill(moments, saved)
            except ValueError as error:
                raise ValueError(f"The checkpoint is from another optimizer. {error}") from None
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
        """The last record in words, averaged over the runs."""
        runs = len(self._key) if self._several else 1
        names = {"loss": "loss", "kl": "KL", "distance": "distance"}
        return ", ".join(
            f"{label} {np.mean(self._history[name][-runs:]):.4g}"
            for name, label in names.items()
            if name in self._history
        )

    def result(self) -> Training:
        history = {name: np.array(column) for name, column in self._history.items()}
        losses, moments = (
            self._losses[..., : self.step].copy(),
            trees.named(self._state.optimizer),
        )
        return Training(
            self.model, self.step, history, losses, dict(self.snapshots), moments, self._settings
        )

    def record(self, evaluate: Measure) -> None:
        """Measure this step, unless that is done. An interruption leaves no half of a record."""
        if self._history.get("step", [None])[-1] == self.step:
            return
        rows = [
            ({"run": run} if self._several else {}) | {"step": self.step} | evaluate(model)
            for run, model in enumerate(self.models)
        ]
        self._history = {
            name: self._history.get(name, []) + [row[name] for row in rows] for name in rows[0]
        }

    def advance(self, stop: int) -> str | None:
        """Go toward step `stop`, within one block. On a failure, stay put and say what it was."""
        size = self._data.block_size
        base = self.step - self.step % size
        if self._block is None or self._block[0] != base:
            self._block = base, place(self._draw(base // size), self._mesh)
        first, last = self.step - base, min(stop - base, size)
        bounds = on_device(np.array(first, np.int32)), on_device(np.array(last, np.int32))
        state, losses, largest = advance(
            self._state,
            self._rest,
            self._recipe,
            self._block[1],
            *bounds,
            self._mesh,
            self._several,
        )
        losses = np.asarray(losses)[..., first:last]
        for index, *run in np.argwhere(~np.isfinite(losses.T))[:1]:
            whose = f" of run {run[0]}" if run else ""
            return f"The loss{whose} was {losses.T[index, *run]} at step {self.step + index + 1}."
        if not np.isfinite(largest := np.asarray(largest).max()):
            return f"A weight was no longer finite after step {base + last}."
        if (
            not cannot_overflow(self._rest, float(largest))
            and not np.isfinite(
                spot_check(state.weights, self._rest, self._block[1], self._several)
            ).all()
        ):
            return f"The loss was no longer finite after step {base + last}."
        self._losses[..., self.step : base + last] = losses
        self._state, self.step = state, base + last
        return None

    def _draw(self, number: int) -> Examples:
        if not self._several:
            return self._data.block(block_key(self._key, number))
        blocks = [self._data.block(block_key(key, number)) for key in self._key]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *blocks)


@compiled
def _initial_moments(recipe: Recipe, weights: Any, several: bool) -> Any:
    optimizer = recipe.made_for(weights)
    if several:
        return jax.vmap(lambda weights: initial_moments(optimizer, weights))(weights)
    return initial_moments(optimizer, weights)
