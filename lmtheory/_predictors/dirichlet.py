"""The Bayes reader of a Markov chain that it has never seen."""

from typing import final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from .._arguments.limits import count
from .._arguments.module import Module, replaced
from .._arguments.ours import built_in
from .._arguments.tables import SavedLogs, TableLike, as_parameter, as_table, to_log
from .._execution.compiling import compiled
from .._execution.options import Execution
from .._storage.saving import saved_as
from .._tasks.counting import dirichlet_log_probs, earlier_counts
from .._text.tokens import repeat_last_row, screen
from .parts import by_position


@saved_as("dirichlet", settings=["vocab_size", "order"], logs=["log_alpha"])
@built_in
@final
class DirichletPredictor(Module):
    """Predict by counting what has followed the present context so far.

    p(token | history) = (count + alpha) / (row total + V * alpha).

    The counts are of what followed the last `order` tokens earlier in the same sequence, so this is
    the posterior predictive of a chain with Dirichlet(alpha) rows and uniform first tokens. It
    builds no large table of contexts. `DirichletTasks` is the same law as a family of tasks.

    Args:
        vocab_size: The number V of tokens.
        order: The tokens of context.
        alpha: The pseudo-count of every token.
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
    def from_saved(cls, vocab_size: int, order: int, alpha: SavedLogs) -> "DirichletPredictor":
        with np.errstate(over="ignore"):
            checked = cls(vocab_size, order, np.exp(alpha.values, dtype=np.float64))
        return replaced(checked, log_alpha=as_parameter(alpha.values))

    @property
    def alpha(self) -> Float[Array, ""]:
        return jnp.exp(self.log_alpha)

    def next_log_probs(self, tokens: TableLike) -> Float[Array, "*batch time+1 vocab"]:
        """The log-law of the token after each prefix.

        Args:
            tokens: Ids `[..., time]`, padded on the right.

        Returns:
            Row t follows the first t tokens.
        """
        return by_position(_next_log_probs, self, tokens)


@compiled
def _next_log_probs(
    predictor: DirichletPredictor, tokens: Int[Array, "batch time"]
) -> Float[Array, "batch time+1 vocab"]:
    clean, spoilt = screen(tokens, predictor.vocab_size)
    counts = earlier_counts(clean, predictor.order, predictor.vocab_size, Execution())
    counts = repeat_last_row(counts, clean)
    log_probs = dirichlet_log_probs(counts, predictor.log_alpha[None, None])
    return jnp.where(spoilt[..., None], jnp.nan, log_probs)
