"""A finite pool of random Markov chains."""

from typing import Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from .._arguments.limits import MAX_ELEMENTS, check_power, check_size, choice, count, positive
from .._arguments.tables import Logs, TableLike
from .._language.language import Language
from .._tasks.ngram import NGramTasks
from ._stationary import log_stationary


def markov_pool(
    num_tasks: int = 64,
    vocab_size: int = 10,
    order: int = 1,
    alpha: float = 1.0,
    *,
    seed: int = 0,
    start: Literal["uniform", "stationary"] = "uniform",
    prior: TableLike | None = None,
) -> Language:
    """A fixed pool of Markov chains with Dirichlet(alpha) rows, as in Park et al. (2025).

    This language's Bayes reader has memorised the pool; `DirichletPredictor(vocab_size, order,
    alpha)` is the reader that generalises. No transition is impossible, however small `alpha` is.

    Args:
        num_tasks: The number of chains. For one seed, a smaller pool is the start of a larger one.
        vocab_size: The number of tokens.
        order: The tokens of context.
        alpha: The concentration of each row. A small one makes the chains nearly deterministic.
        seed: Fixes the chains.
        start: The law of the first `order` tokens. Park et al. use each chain's stationary law.
        prior: The probability of each chain, uniform by default.

    Returns:
        A language of `NGramTasks`.

    Example:
        ```python
        print(lt.zoo.markov_pool(8, 3, start="stationary").tasks.transitions.shape)
        # (8, 3, 3)
        ```
    """
    choice(start, "start", "uniform", "stationary")
    num_tasks, vocab_size = count(num_tasks, "num_tasks", 1), count(vocab_size, "vocab_size", 2)
    order = count(order, "order")
    alpha = positive(alpha, "alpha")
    remedy = "Lower the order, the vocabulary or the number of tasks."
    cells = check_power(vocab_size, order + 1, "entries in each chain", remedy, MAX_ELEMENTS)
    check_size((num_tasks, cells), "The pool", remedy)
    rng = np.random.default_rng(count(seed, "seed"))
    rows = rng.dirichlet(np.full(vocab_size, alpha), (num_tasks, *[vocab_size] * order))
    tasks = NGramTasks(rows, order=order)
    # With a small alpha NumPy gives exact zeros, and one such transition would rule a chain out.
    if not rows.all():
        logs, log_rows = _without_zeros(rows, alpha, rng), np.array(tasks.log_rows)
        log_rows[np.isneginf(log_rows)] = logs[rows == 0]
        tasks = eqx.tree_at(lambda tasks: tasks.log_rows, tasks, jax.device_put(log_rows))
    if start == "stationary" and order:
        log_rows = np.asarray(tasks.log_rows, np.float64)[:, -(vocab_size**order) :]
        log_initial = log_stationary(log_rows).reshape(rows.shape[:-1])
        tasks = NGramTasks(Logs(log_rows.reshape(rows.shape)), Logs(log_initial), order=order)
    return Language(tasks, prior)


def _without_zeros(
    rows: Float[np.ndarray, "*row vocab"], alpha: float, rng: np.random.Generator
) -> Float[np.ndarray, "*row vocab"]:
    """Logs for the entries that NumPy rounded to 0, drawn given that they are so small.

    For a small alpha, NumPy breaks a stick. Where a piece takes all but 2^-53 of what is left, the
    later entries are 0. Their sum is Beta(their alphas, alpha), whose law near 0 is a power, and
    they share it as a Dirichlet. An earlier entry is 0 only if it underflowed. NumPy 2.0
    underflows too early for this, which is why 2.1 is required.
    """
    # A stream for each purpose keeps a smaller pool the start of a larger one.
    for_rests, for_tails, for_gammas = rng.spawn(3)
    size = rows.shape[-1]
    later = np.argmax(rows[..., ::-1] > 0, axis=-1, keepdims=True)
    trailing = np.arange(size) >= size - later
    log_rest = np.log(np.take_along_axis(rows, size - 1 - later, axis=-1)) - 53 * np.log(2)
    log_rest -= for_rests.exponential(size=later.shape) / (alpha * np.maximum(later, 1))
    log_tails = -for_tails.exponential(size=rows.shape) / alpha
    log_gammas = np.log(for_gammas.gamma(alpha + 1, size=rows.shape)) + log_tails
    log_total = np.logaddexp.reduce(log_gammas, -1, keepdims=True, where=trailing, initial=-np.inf)
    log_least = np.log(np.finfo(np.float64).smallest_subnormal)
    return np.where(trailing, log_rest + log_gammas - log_total, log_least + log_tails)
