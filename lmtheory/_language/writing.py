"""How a next token is chosen from a law, and the Bayes reader writing on by that rule."""

from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._arguments.module import Module
from .._execution.compiling import compiled
from .._numerics.draws import categorical
from .._numerics.logspace import finite_max, float_dtype
from .._numerics.ties import tied_for_best
from .._reader import cursor
from .._text.tokens import PAD
from .core import TextCore, log_probs_ahead

UNDEFINED = -2
"""What is chosen from a law that holds NaN. A law with no probability gives `PAD`."""


@final
class Chooser(Module):
    """The rule by which every predictor writes, so that one key draws alike from equal laws.

    A draw depends on the key, the text's number and the token's place alone. So it does not matter
    how the texts are cut into parts. The settings are arrays, and share one compiled program.
    """

    key: PRNGKeyArray
    temperature: Float[Array | np.ndarray, ""]
    fair: Bool[Array | np.ndarray, ""]
    """Whether tokens that tie at temperature 0 have equal chances. If not, the lowest id wins."""
    banned: tuple[int, ...] = eqx.field(static=True, default=())

    def __call__(
        self,
        log_probs: Float[Array, "num vocab"],
        numbers: Int[Array, " num"],
        places: Int[Array, " num"],
    ) -> Int[Array, " num"]:
        """The token of each text, which has so many before it."""

        def one(log_probs: Array, number: Array, place: Array) -> Array:
            ids = jnp.arange(len(log_probs), dtype=jnp.int32)
            log_probs = jnp.where(np.isin(np.arange(len(ids)), self.banned), -jnp.inf, log_probs)
            best = tied_for_best(log_probs) & (log_probs > -jnp.inf)
            best &= self.fair | (ids == lax.argmax(best, 0, jnp.int32))
            # The best token stays at 0, or a temperature that rounds to 0 would give NaN.
            below = (log_probs - finite_max(log_probs)).astype(float_dtype())
            temperature = jnp.asarray(self.temperature, below.dtype)
            warm = jnp.where(below == 0, 0.0, below / temperature)
            log_weights = jnp.where(temperature == 0, jnp.where(best, 0.0, -jnp.inf), warm)
            key = random.fold_in(random.fold_in(self.key, place + 1), number)
            return jnp.where(jnp.isnan(log_probs).any(), UNDEFINED, categorical(key, log_weights))

        return jax.vmap(one)(lax.stop_gradient(log_probs), numbers, places)


def repeated(tree: Any, copies: int) -> Any:
    """What was kept of each prompt, once for each of its continuations."""
    return jax.tree.map(lambda x: jnp.repeat(x, copies, axis=0), tree)


@compiled
def write_on(
    core: TextCore,
    start: cursor.Cursor,
    choose: Callable[[Array, Array, Array], Array],
    numbers: Int[Array, "num copy"],
    length: int,
) -> Int[Array, "text length"]:
    """Continuations of what has been read, at the same cost for every token."""

    def step(now: cursor.Cursor, _: None) -> tuple[cursor.Cursor, Array]:
        tokens = choose(log_probs_ahead(core, now), numbers.ravel(), now.length)
        # `UNDEFINED` is read as padding here, and is reported to the caller in `tokens`.
        return cursor.extend(core, now, jnp.maximum(tokens, PAD)[:, None])[0], tokens

    return lax.scan(step, repeated(start, numbers.shape[1]), length=length)[1].T
