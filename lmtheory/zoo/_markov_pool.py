"""A finite pool of random Markov chains."""

import numpy as np

from .._inference.language import Language
from .._numerics.limits import MAX_ELEMENTS, check_power, check_size, count
from .._tasks.ngram import NGramTasks


def markov_pool(
    num_tasks: int = 64, vocab_size: int = 10, order: int = 1, alpha: float = 1.0, *, seed: int = 0
) -> Language:
    """Chains with Dirichlet(alpha) rows and uniform first tokens.

    The setting of Park et al. (2025) and Edelman et al. (2024). This language's Bayes reader has
    memorised the pool; `DirichletPredictor(vocab_size, order, alpha)` is the reader that
    generalises. For one seed, a smaller pool is the start of a larger one, and another seed gives
    fresh chains.
    """
    num_tasks, vocab_size = count(num_tasks, "num_tasks", 1), count(vocab_size, "vocab_size", 2)
    order = count(order, "order")
    if not 0 < alpha < np.inf:
        raise ValueError(f"alpha must be a finite number above 0, but is {alpha}.")
    remedy = "Lower the order, the vocabulary or the number of tasks."
    cells = check_power(vocab_size, order + 1, "entries in each chain", remedy, MAX_ELEMENTS)
    check_size((num_tasks, cells), "The pool", remedy)
    rng = np.random.default_rng(count(seed, "seed"))
    rows = rng.dirichlet(np.full(vocab_size, alpha), (num_tasks, *[vocab_size] * order))
    return Language(NGramTasks(rows, order=order))
