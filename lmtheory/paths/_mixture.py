"""A list of paths that leaks some of its mass to another prior."""

from typing import Any, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import random
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._arguments.limits import WORKING_ELEMENTS
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, as_laws
from .._arguments.tables import SavedLogs, log_coin, log_table, probability
from .._numerics.draws import categorical
from .._numerics.logspace import log_normalize, logaddexp, logsumexp
from .._numerics.ties import first_maximum
from .._storage.saving import saved_as
from .._text.axes import in_order_of
from ._arrays import best, score
from ._listed import AbstractListedPrior, ListSolver
from ._posterior import infer
from ._prior import AbstractPrior, require_tasks
from ._solver import AbstractPathSolver, Allowed, Ranked, StepTable, Summary


@saved_as("mixture", logs=["log_shares"], parts=["listed", "other"])
@final
class Mixture(AbstractPrior):
    """q(path) = (1 - leak) * listed(path) + leak * other(path).

    With a `Stationary` list this is pretraining that now and then shows a composition. It costs
    what its two parts cost.

    Args:
        listed: A `Codebook` or a `Stationary` prior.
        other: Any prior. The two may share paths.
        leak: The weight of `other`.
    """

    listed: AbstractListedPrior
    other: AbstractPrior
    log_shares: Float[Array, " 2"] = eqx.field(metadata=LAWS)

    def __init__(self, listed: AbstractListedPrior, other: AbstractPrior, leak: ArrayLike) -> None:
        if not isinstance(listed, AbstractListedPrior) or not isinstance(other, AbstractPrior):
            raise TypeError("Mixture takes a Codebook or a Stationary prior, then any prior.")
        if listed.steps != other.steps:
            raise ValueError(f"One prior has {listed.steps} steps and the other {other.steps}.")
        self.listed, self.other = in_order_of(None, "task", (listed, other), "listed")
        self.log_shares = log_coin(probability(leak, "leak"))
        for part in (listed, other):
            require_tasks(part, self.num_tasks)

    @classmethod
    def from_saved(cls, listed: Any, other: Any, shares: SavedLogs) -> "Mixture":
        return replaced(cls(listed, other, 0.5), log_shares=log_table(shares, "shares", part=2))

    @property
    def steps(self) -> int:
        return self.listed.steps

    @property
    def num_tasks(self) -> int:
        return max(self.listed.num_tasks, self.other.num_tasks)

    @property
    def max_tasks(self) -> int | None:
        return self.listed.max_tasks or self.other.max_tasks

    def choose_solver(self) -> AbstractPathSolver:
        parts = self.listed.choose_solver(), self.other.choose_solver()
        return _Leaking(*parts, as_laws(self.log_shares))


@final
class _Leaking(AbstractPathSolver):
    listed: ListSolver
    other: AbstractPathSolver
    log_shares: Float[Array, " 2"]

    @property
    def enumerates(self) -> bool:
        return self.other.enumerates

    def _mix(self, log_listed: Array, log_other: Array) -> Array:
        return logaddexp(self.log_shares[0] + log_listed, self.log_shares[1] + log_other)

    def log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        return self._mix(self.listed.log_prob(paths), self.other.log_prob(paths))

    def log_total(self, table: StepTable) -> Float[Array, ""]:
        return self._mix(self.listed.log_total(table), self.other.log_total(table))

    def _candidates(self, table: StepTable, rivals: Int[Array, "k steps"]) -> tuple[Array, Array]:
        """The listed paths and the other prior's best, each once, in lexicographic order.

        Only a listed path can overtake another here, so the k best paths are among these.
        """
        paths = jnp.concatenate([self.listed.paths, rivals])
        paths = paths[jnp.lexsort(paths.T[::-1])]
        repeated = jnp.pad(jnp.all(paths[1:] == paths[:-1], axis=1), (1, 0))
        return jnp.where(repeated, -jnp.inf, self.log_prob(paths) + score(table, paths)), paths

    def summary(self, table: StepTable) -> Summary:
        listed, other = self.listed.summary(table), self.other.summary(table)
        log_parts = self.log_shares + jnp.stack([listed.log_total, other.log_total])
        shares = jnp.exp(log_normalize(log_parts))
        # A path in both parts has the sum of its weights, so neither part's best need win.
        log_weights, paths = self._candidates(table, other.dominant[None])
        return Summary(
            logsumexp(log_parts),
            shares[0] * listed.marginals + shares[1] * other.marginals,
            paths[first_maximum(log_weights)],
        )

    def log_shells(self, table: StepTable, reference: Int[Array, " steps"], last: int) -> Array:
        return self._mix(*(part.log_shells(table, reference, last) for part in self._parts))

    def top(self, table: StepTable, k: int) -> Ranked:
        log_weights, paths = self._candidates(table, self.other.top(table, k)[1])
        log_weights, indices = best(log_weights, k)
        return log_weights, paths[indices]

    def draw(self, table: StepTable, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        coin_key, listed_key, other_key = random.split(key, 3)
        log_parts = self.log_shares + jnp.stack([part.log_total(table) for part in self._parts])
        return jnp.where(
            categorical(coin_key, log_parts, (num, 1)) == 0,
            self.listed.draw(table, listed_key, num),
            self.other.draw(table, other_key, num),
        )

    def support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        return np.unique(np.concatenate([part.support(allowed) for part in self._live]), axis=0)

    def separation(self, allowed: Allowed) -> int:
        if len(self._live) == 1:
            return self._live[0].separation(allowed)
        if isinstance(self.other, ListSolver) or self.enumerates:
            return super().separation(allowed)
        # The other prior's shells about a listed path show how near its own paths come.
        least = min(part.separation(allowed) for part in self._parts)
        paths = self.listed.support(allowed)
        rivals = infer(self.other, np.where(allowed, 0.0, -np.inf))
        size = max(1, min(len(paths), WORKING_ELEMENTS // allowed.size))
        for start in range(0, len(paths) * (least > 1), size):
            # The last part is filled up with repeats, so that all share one compiled program.
            part = np.resize(paths[start : start + size], (size, len(allowed)))
            reached = (np.asarray(rivals.log_shells(part))[:, 1:] > -np.inf).any(axis=0)
            least = int((np.flatnonzero(reached) + 1).min(initial=least))
        return least

    @property
    def _parts(self) -> tuple[AbstractPathSolver, AbstractPathSolver]:
        return self.listed, self.other

    @property
    def _live(self) -> list[AbstractPathSolver]:
        shares = np.asarray(self.log_shares)
        return [part for part, share in zip(self._parts, shares, strict=True) if share > -np.inf]
