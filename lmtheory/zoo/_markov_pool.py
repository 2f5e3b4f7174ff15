"""A finite pool of random Markov chains."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from .._inference.language import Language
from .._numerics.limits import MAX_ELEMENTS, check_power, check_size, count, positive
from .._tasks.ngram import NGramTasks


def markov_pool(
    num_tasks: int = 64, vocab_size: int = 10, order: int = 1, alpha: float = 1.0, *, seed: int = 0
) -> Language:
    """Chains with Dirichlet(alpha) rows and uniform first tokens.

    The setting of Park et al. (2025) and Edelman et al. (2024). This language's Bayes reader has
    memorised the pool; `DirichletPredictor(vocab_size, order, alpha)` is the reader that
    generalises. For one seed, a smaller pool is the start of a larger one, and another seed gives
    fresh chains. No transition is impossible, however small `alpha` is.
    """
    num_tasks, vocab_size = count(num_tasks, "num_tasks", 1), count(vocab_size, "vocab_size", 2)
    order = count(order, "order")
    alpha = positive(alpha, "alpha")
    remedy = "Lower the order, the vocabulary or the number of tasks."
    cells = check_power(vocab_size, order + 1, "entries in each chain", remedy, MAX_ELEMENTS)
    check_size((num_tasks, cells), "The pool", remedy)
    rng = np.random.default_rng(count(seed, "seed"))
    rows = rng.dirichlet(np.full(vocab_size, alpha), (num_tasks, *[vocab_size] * order))
    tasks = NGramTasks(rows, order=order)
    if not rows.all():
        logs, log_rows = _without_zeros(rows, alpha, rng), np.array(tasks.log_rows)
        log_rows[np.isneginf(log_rows)] = logs[rows == 0]
        tasks = eqx.tree_at(lambda tasks: tasks.log_rows, tasks, jax.device_put(log_rows))
    return Language(tasks)


def _without_zeros(
    rows: Float[np.ndarray, "*row vocab"], alpha: float, rng: np.random.Generator
) -> Float[np.ndarray, "*row vocab"]:
    """Logs for the entries that NumPy rounded to 0, drawn given that they are so small.

    For a small alpha, NumPy breaks a stick. Where a piece takes all but 2^-53 of what is left, the
    later entries are 0. Their sum is Beta(their alphas, alpha), whose law near 0 is a power, and
    they share it as a Dirichlet. An earlier entry is 0 only if it underflowed.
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
