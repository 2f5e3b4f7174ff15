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
from .._arguments.parameters import LAWS
from .._arguments.tables import TableLike, log_table
from .._numerics.draws import categorical
from .._numerics.logspace import log_normalize, logaddexp, logsumexp
from .._numerics.ties import first_maximum
from .._storage.saving import saved_as
from .._text.axes import AbstractLabelled, Order, aligned
from ._arrays import best, one_further, refuse_to_list, score
from ._prior import AbstractPrior, Allowed
from ._weights import Steps, Summary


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

    def _log_prob(self, paths: Int[Array, "path steps"]) -> Float[Array, " path"]:
        return score(self.log_probs, paths)

    def _log_total(self, table: Steps) -> Float[Array, ""]:
        return jnp.sum(logsumexp(self.log_probs + table))

    def _summary(self, table: Steps) -> Summary:
        log_joint = self.log_probs + table
        log_total = self._log_total(table)
        marginals = jnp.where(jnp.isneginf(log_total), 0.0, jnp.exp(log_normalize(log_joint)))
        return Summary(log_total, marginals, first_maximum(log_joint))

    def _log_shells(self, table: Steps, reference: Int[Array, " steps"], last: int) -> Array:
        # The coefficients of the polynomial: the product over steps of (same + different * z).
        def step(log_shells: Array, here: tuple[Array, Array]) -> tuple[Array, None]:
            return logaddexp(log_shells + here[0], one_further(log_shells) + here[1]), None

        log_joint = self.log_probs + table
        same = jnp.arange(self.num_tasks, dtype=jnp.int32)[None] == reference[:, None]
        kept, changed = (logsumexp(jnp.where(mask, log_joint, -jnp.inf)) for mask in (same, ~same))
        start = jnp.full(last + 1, -jnp.inf, table.dtype).at[0].set(0.0)
        return lax.scan(step, start, (kept, changed))[0]

    def _top(self, table: Steps, k: int) -> tuple[Float[Array, " k"], Int[Array, "k steps"]]:
        # Each of the k best paths ends in one of the k best suffixes, so a beam of k is exact.
        def extend(suffixes: Float[Array, " k"], log_joint: Float[Array, " task"]) -> tuple:
            return best((log_joint[:, None] + suffixes[None]).ravel(), k)

        def follow(ranks: Int[Array, " k"], choices: Int[Array, " k"]) -> tuple[Array, Array]:
            return choices[ranks] % k, choices[ranks] // k

        empty = jnp.full(k, -jnp.inf, table.dtype).at[0].set(0.0)
        log_weights, choices = lax.scan(extend, empty, self.log_probs + table, reverse=True)
        return log_weights, lax.scan(follow, jnp.arange(k, dtype=jnp.int32), choices)[1].T

    def _draw(self, table: Steps, key: PRNGKeyArray, num: int) -> Int[Array, "num steps"]:
        draw = jax.vmap(lambda key, log_joint: categorical(key, log_joint, (num,)), out_axes=1)
        return draw(random.split(key, self.steps), self.log_probs + table)

    def _support(self, allowed: Allowed) -> Int[np.ndarray, "path steps"]:
        paths = np.zeros((1, 0), np.int32)
        options = self._options(allowed)
        refuse_to_list(math.prod(map(len, options)))
        if not all(map(len, options)):
            return np.zeros((0, self.steps), np.int32)
        for tasks in options:
            paths = np.column_stack([paths.repeat(len(tasks), axis=0), np.tile(tasks, len(paths))])
        return paths.astype(np.int32)

    def _separation(self, allowed: Allowed) -> int:
        return 1 if math.prod(map(len, self._options(allowed))) > 1 else self.steps

    def _options(self, allowed: Allowed) -> list[np.ndarray]:
        return [np.flatnonzero(row) for row in allowed & (np.asarray(self.log_probs) > -np.inf)]
