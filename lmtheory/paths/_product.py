"""Steps that choose their tasks independently."""

import math
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.module import replaced
from .._arguments.parameters import LAWS, as_laws
from .._arguments.tables import TableLike, log_table
from .._numerics.draws import categorical
from .._numerics.logspace import log_normalize, logaddexp, logsumexp
from .._numerics.ties import first_maximum
from .._storage.saving import saved_as
from .._text.axes import AbstractLabelled, Order, aligned
from ._arrays import best, one_further, refuse_to_list, score
from ._prior import AbstractPrior
from ._solver import AbstractPathSolver, Allowed, Ranked, StepTable, Summary


@saved_as("product", logs=["log_probs"], optional=["_labels"])
@final
class Product(AbstractPrior, AbstractLabelled):
    """q(path) = the product over steps j of probs[j, path[j]].

    A posterior costs O(steps * tasks), and its shells O(steps^2) more.

    Args:
        probs: `[steps, task]`.
    """

    log_probs: Float[Array, "steps task"] = eqx.field(metadata=LAWS)

    def __init__(self, probs: TableLike) -> None:
        (probs,), self._labels = aligned({"probs": (probs, [None, "task"])})
        self.log_probs = log_table(probs, "probs", steps=None, task=None)

    def permuted(self, kind: str, order: Order) -> "Product":
        return replaced(self, log_probs=self.log_probs[:, order])

    @property
    def steps(self) -> int:
        return self.log_probs.shape[-2]

    @property
    def num_tasks(self) -> int:
        return self.log_probs.shape[-1]

    def choose_solver(self) -> AbstractPathSolver:
        return _Independent(as_laws(self.log_probs))


@final
class _Independent(AbstractPathSolver):
    log_probs: Float[Array, "steps task"]

    def log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        return score(self.log_probs, paths)

    def log_total(self, table: StepTable) -> Float[Array, ""]:
        return jnp.sum(logsumexp(self.log_probs + table))

    def summary(self, table: StepTable) -> Summary:
        log_joint = self.log_probs + table
        log_total = self.log_total(table)
        # One impossible step rules out every path, though the other rows could be normalised.
        marginals = jnp.where(jnp.isneginf(log_total), 0.0, jnp.exp(log_normalize(log_joint)))
        return Summary(log_total, marginals, first_maximum(log_joint))

    def log_shells(self, table: StepTable, reference: Int[Array, " steps"], last: int) -> Array:
        # The coefficients of the polynomial: the product over steps of (same + different * z).
        def step(log_shells: Array, here: tuple[Array, Array]) -> tuple[Array, None]:
            return logaddexp(log_shells + here[0], one_further(log_shells) + here[1]), None

        log_joint = self.log_probs + table
        same = jnp.arange(table.shape[1], dtype=jnp.int32)[None] == reference[:, None]
        kept, changed = (logsumexp(jnp.where(mask, log_joint, -jnp.inf)) for mask in (same, ~same))
        start = jnp.full(last + 1, -jnp.inf, table.dtype).at[0].set(0.0)
        return lax.scan(step, start, (kept, changed))[0]

    def top(self, table: StepTable, k: int) -> Ranked:
        # Each of the k best paths ends in one of the k best suffixes, so a beam of k is exact.
        def extend(suffixes: Float[Array, " k"], log_joint: Float[Array, " task"]) -> tuple:
            return best((log_joint[:, None] + suffixes[None]).ravel(), k)

        def follow(ranks: Int[Array, " k"], choices: Int[Array, " k"]) -> tuple[Array, Array]:
            return choices[ranks] % k, choices[ranks] // k

        empty = jnp.full(k, -jnp.inf, table.dtype).at[0].set(0.0)
        # From the last step to the first, so that ties come out in lexicographic order.
        log_weights, choices = lax.scan(extend, empty, self.log_probs + table, reverse=True)
        return log_weights, lax.scan(follow, jnp.arange(k, dtype=jnp.int32), choices)[1].T

    def draw(self, table: StepTable, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        draw = jax.vmap(lambda key, log_joint: categorical(key, log_joint, (num,)), out_axes=1)
        return draw(random.split(key, len(table)), self.log_probs + table)

    def support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        paths = np.zeros((1, 0), np.int32)
        options = self._options(allowed)
        refuse_to_list(math.prod(map(len, options)))
        if not all(map(len, options)):
            return np.zeros((0, len(allowed)), np.int32)
        for tasks in options:
            paths = np.column_stack([paths.repeat(len(tasks), axis=0), np.tile(tasks, len(paths))])
        return paths.astype(np.int32)

    def separation(self, allowed: Allowed) -> int:
        # If any step has two options, two paths differ at that step alone.
        return 1 if math.prod(map(len, self._options(allowed))) > 1 else len(allowed)

    def _options(self, allowed: Allowed) -> list[np.ndarray]:
        return [np.flatnonzero(row) for row in allowed & (np.asarray(self.log_probs) > -np.inf)]
