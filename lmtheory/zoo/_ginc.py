"""GINC, from Xie, Raghunathan, Liang and Ma (ICLR 2022), rebuilt from its seeds."""

import itertools
import string
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._evaluation.fewshot import PromptSet, draw_examples, task_laws
from .._inference.language import Language
from .._numerics.compiling import compiled
from .._numerics.limits import count
from .._tasks.delimited import Delimited
from .._tasks.hmm import HMMTasks

_CONCEPTS, _ENTITIES, _PROPERTIES, _TOKENS = 5, 10, 10, 50
_PUBLISHED_SEED = 1111


def ginc(every: int | None = None, *, seed: int = _PUBLISHED_SEED) -> Language:
    """Five concepts, each an HMM over 10 entities by 10 properties, on 50 tokens.

    The default seed gives the published instance. State `10 * entity + property` emits one fixed
    token, and property 0 emits the delimiter `/`.

    Args:
        every: Restart from the start law after every so many tokens and a `/`. This is the reader
            for few-shot prompts, most of which have probability zero as pretraining documents.
        seed: The seed of the instance.
    """
    tasks = HMMTasks(*_tables(seed))
    letters = string.ascii_lowercase
    pairs = map("".join, itertools.permutations(letters, 2))
    return Language(
        tasks if every is None else Delimited(tasks, every=every, token=0),
        vocabulary=list(itertools.islice(itertools.chain("/", letters, pairs), _TOKENS)),
        task_names=[f"concept {i}" for i in range(_CONCEPTS)],
        delimiter="/",
    )


def ginc_prompts(
    key: PRNGKeyArray, num: int, demonstrations: int, length: int, *, seed: int = _PUBLISHED_SEED
) -> PromptSet:
    """GINC's own prompts and labels, to be read by `ginc(every=length)`.

    A prompt picks a concept and a start property other than 0. Each example starts there with a
    uniform entity and runs for `length` tokens. The label is the most likely token after the query
    for a reader who knows the concept and the start property.
    """
    _, transitions, emissions = _tables(seed)
    concepts, starts = np.divmod(np.arange(_CONCEPTS * (_PROPERTIES - 1)), _PROPERTIES - 1)
    initial = (np.arange(_ENTITIES * _PROPERTIES) % _PROPERTIES == starts[:, None] + 1) / _ENTITIES
    writers = HMMTasks(initial, transitions[concepts], emissions[concepts])
    examples, queries, drawn = draw_examples(Language(writers), key, num, demonstrations, length)
    tasks = drawn // (_PROPERTIES - 1)
    laws = _label_laws(ginc(seed=seed).tasks, writers.log_initial[drawn], queries, tasks)
    return PromptSet(examples, queries, tasks, laws, delimiter=0)


@compiled
def _label_laws(
    concepts: Any,
    log_starts: Float[Array, "num state"],
    queries: Int[Array, "num time"],
    tasks: Int[Array, " num"],
) -> Float[Array, "num vocab"]:
    def law(log_start: Array, query: Array, task: Array) -> Array:
        log_initial = jnp.broadcast_to(log_start, concepts.log_initial.shape)
        started = eqx.tree_at(lambda hmm: hmm.log_initial, concepts, log_initial)
        return task_laws(started, query[None], task[None])[0]

    return jax.vmap(law)(log_starts, queries, tasks)


def _tables(seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # The order of the draws is the published one, and RandomState's stream is frozen by NumPy.
    rng = np.random.RandomState(count(seed, "seed"))
    memory = rng.randint(1, _TOKENS, (_ENTITIES, _PROPERTIES))
    memory[:, 0] = 0
    entities = 0.9 * np.eye(_ENTITIES) + 0.1 * _random_chain(
        np.random.RandomState(seed + 3), _ENTITIES
    )
    initial, transitions = [], []
    for _ in range(_CONCEPTS):
        initial.append(_softmax((rng.rand(_ENTITIES * _PROPERTIES) - 0.5) / 10))
        transitions.append(np.kron(entities, _random_chain(rng, _PROPERTIES)))
    emissions = np.tile(np.eye(_TOKENS)[memory.ravel()], (_CONCEPTS, 1, 1))
    return np.array(initial), np.array(transitions), emissions


def _random_chain(rng: np.random.RandomState, size: int) -> Float[np.ndarray, "size size"]:
    """A mixture of `size` random permutation matrices, with very uneven weights."""
    weights = _softmax((rng.rand(size) - 0.5) / 0.1)
    return np.sum([weight * np.eye(size)[rng.permutation(size)] for weight in weights], axis=0)


def _softmax(logits: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
    return np.exp(logits) / np.exp(logits).sum()
