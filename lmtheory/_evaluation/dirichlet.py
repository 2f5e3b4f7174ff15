"""The Bayes reader of a Markov chain that it has never seen."""

from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._numerics.compiling import compiled
from .._numerics.limits import check_size, count
from .._numerics.logspace import float_dtype, log_normalize, logaddexp, safe_log
from .._numerics.module import Module, replaced
from .._numerics.tables import SavedLogs, TableLike, as_parameter, as_table, to_log
from .._storage.saving import saved_as
from .._text.batch import Batch
from .._text.tokens import PAD, as_tokens, repeat_last_row, screen


@saved_as("dirichlet", settings=["vocab_size", "order"], logs=["log_alpha"])
@final
class DirichletPredictor(Module):
    """p(token | history) = (count + alpha) / (row total + V * alpha).

    The counts are of what followed the last `order` tokens earlier in the same sequence, so this is
    the posterior predictive of a chain with Dirichlet(alpha) rows and uniform first tokens. It
    costs O(time * (V + order * log time)) and builds no table of contexts.
    """

    log_alpha: Float[Array, ""]
    vocab_size: int = eqx.field(static=True)
    order: int = eqx.field(static=True)

    def __init__(self, vocab_size: int, order: int, alpha: ArrayLike) -> None:
        self.vocab_size, self.order = count(vocab_size, "vocab_size", 1), count(order, "order")
        value = as_table(alpha, "alpha")
        if value.ndim or (isinstance(value, np.ndarray) and not 0 < value < np.inf):
            raise ValueError(f"alpha must be one finite number above 0, but is {alpha}.")
        self.log_alpha = to_log(value)

    @classmethod
    def _restore(cls, vocab_size: int, order: int, alpha: SavedLogs) -> "DirichletPredictor":
        with np.errstate(over="ignore"):
            checked = cls(vocab_size, order, np.exp(alpha.values, dtype=np.float64))
        return replaced(checked, log_alpha=as_parameter(alpha.values))

    @property
    def alpha(self) -> Float[Array, ""]:
        return jnp.exp(self.log_alpha)

    def next_log_probs(self, tokens: TableLike) -> Float[Array, "*batch time+1 vocab"]:
        """The log-law of the token after each prefix."""
        ids = as_tokens(tokens, self.vocab_size)
        shape = (*ids.shape[:-1], ids.shape[-1] + 1, self.vocab_size)
        check_size(shape, "The result", "Pass fewer sequences at a time.")
        batch = Batch(ids)
        return batch.per_position(_next_log_probs(self, batch.tokens))


@compiled
def _next_log_probs(
    predictor: DirichletPredictor, tokens: Int[Array, "batch time"]
) -> Float[Array, "batch time+1 vocab"]:
    clean, spoilt = screen(tokens, predictor.vocab_size)
    order = min(predictor.order, tokens.shape[1])
    counts = jax.vmap(lambda tokens: _earlier_counts(tokens, order, predictor.vocab_size))(clean)
    log_counts = safe_log(repeat_last_row(counts, clean).astype(float_dtype()))
    log_probs = log_normalize(logaddexp(log_counts, predictor.log_alpha.astype(float_dtype())))
    return jnp.where(spoilt[..., None], jnp.nan, log_probs)


def _earlier_counts(
    tokens: Int[Array, " time"], order: int, vocab_size: int
) -> Int[Array, "time+1 vocab"]:
    """How often each token followed each position's context before that position."""
    positions = jnp.arange(len(tokens) + 1, dtype=jnp.int32)
    # The first contexts are filled with PAD, so each is unique and has no counts.
    history = jnp.pad(tokens, (order, 1), constant_values=PAD)
    lags = [history[lag : lag + len(positions)] for lag in range(order)]
    *contexts, places = lax.sort([*lags, positions], num_keys=order + 1)
    opens = positions == 0
    for context in contexts:
        opens |= context != jnp.roll(context, 1)
    seen = jax.nn.one_hot(history[order:][places], vocab_size, dtype=jnp.int32)
    before = jnp.cumsum(seen, axis=0, dtype=jnp.int32) - seen
    counts = before - before[lax.cummax(jnp.where(opens, positions, 0))]
    return jnp.zeros_like(counts).at[places].set(counts)
