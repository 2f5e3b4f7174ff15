"""Associative recall."""

from .._language.language import Language
from .._tasks.recall import RecallTasks


def recall(keys: int, values: int) -> Language:
    """Pairs of a key and its value, under a new dictionary for each text (Arora et al., 2023).

    Each key is drawn uniformly. Its value is drawn uniformly when it first appears, and is the same
    from then on. The values are the language's "answers", and `lt.sample_prompts` draws its
    prompts, which have no delimiter.

    Args:
        keys: The number of keys. They are the tokens from 0, named "k0", "k1", ...
        values: The number of values. They are the tokens from `keys`, named "v0", "v1", ...

    Returns:
        A language with one task, whose reader sums over all dictionaries.

    Example:
        ```python
        print(jax.numpy.exp(lt.zoo.recall(2, 3).next_log_probs("k0 v2 k1 v0 k0")[-1]))
        # [0. 0. 0. 0. 1.]
        ```
    """
    tasks = RecallTasks(keys, values)
    names = [f"k{i}" for i in range(tasks.keys)] + [f"v{i}" for i in range(tasks.values)]
    return Language(tasks, vocabulary=names)
