"""GINC, from Xie, Raghunathan, Liang and Ma (ICLR 2022), rebuilt from its seeds."""

import itertools
import string
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._arguments.limits import check_size, count
from .._arguments.module import replaced
from .._arguments.parameters import LAWS, Lawful, lawful
from .._arguments.tables import Logs, check_shape, log_table
from .._evaluation.fewshot import PromptSet, draw_examples
from .._evaluation.task_laws import answer_laws_alone
from .._execution.compiling import compiled
from .._execution.options import Execution
from .._language.language import Language
from .._storage.saving import saved_as
from .._tasks.delimited import Delimited
from .._tasks.generated import GeneratedTasks
from .._tasks.hmm import HMMTasks, sparse_width

_PUBLISHED_SEED = 1111
_MOST_STORED = 2**23
"""With more transitions than this in all, each concept's table is made when it is needed."""


def ginc(
    every: int | None = None,
    *,
    seed: int = _PUBLISHED_SEED,
    vocab_size: int = 50,
    concepts: int = 5,
    entities: int = 10,
    properties: int = 10,
) -> Language:
    """The mixture of hidden Markov models of Xie et al. (2022). The defaults are their instance.

    State `properties * entity + property` emits one fixed token, and property 0 emits the
    delimiter `/`.

    Args:
        every: Restart from the start law after every so many tokens and a `/`. This is the reader
            for few-shot prompts, most of which have probability zero as pretraining documents.
        seed: The seed of the instance.
        vocab_size: The number of tokens. They also use 100 and 150.
        concepts: The number of tasks. Fewer are the start of more, and their held-out concepts are
            tasks 5 to 9 of `concepts=10`.
        entities: The values of the slow part of the state, whose chain all concepts share.
        properties: The values of the fast part, whose chain is the concept.

    Returns:
        A language of `HMMTasks`, or of `GeneratedTasks` if there are very many.

    Example:
        ```python
        language = lt.zoo.ginc()
        sample = language.sample(jax.random.key(0), 8, 64)
        print((language.posterior(sample).dominant == sample.tasks).all())
        # True
        ```
    """
    parts = _parts(seed, vocab_size, concepts, entities, properties)
    if concepts * (entities * properties) ** 2 <= _MOST_STORED:
        tasks = HMMTasks(*_tables(*parts, vocab_size))
    else:
        tasks = GeneratedTasks(_Concepts(*parts, vocab_size), concepts)
    words = (itertools.permutations(string.ascii_lowercase, n) for n in range(1, 27))
    names = map("".join, itertools.chain("/", itertools.chain.from_iterable(words)))
    return Language(
        tasks if every is None else Delimited(tasks, every=every, token=0),
        vocabulary=list(itertools.islice(names, vocab_size)),
        task_names=[f"concept {i}" for i in range(concepts)],
        delimiter="/",
    )


@saved_as(
    "ginc-concepts",
    settings=["vocab_size"],
    logs=["log_initial", "log_entities", "log_properties"],
    arrays=["memory"],
    alone=False,
)
class _Concepts(Lawful):
    """Makes the concepts' tables from their two factors, in a hundredth of the room."""

    log_initial: Float[Array, "concept state"] = eqx.field(metadata=LAWS)
    log_entities: Float[Array, "entity entity"] = eqx.field(metadata=LAWS)
    log_properties: Float[Array, "concept property property"] = eqx.field(metadata=LAWS)
    memory: Int[Array, " state"]
    vocab_size: int = eqx.field(static=True)
    width: int | None = eqx.field(static=True)

    def __init__(
        self, initial: Any, entities: Any, properties: Any, memory: np.ndarray, vocab_size: int
    ) -> None:
        self.log_entities = log_table(entities, "entities", entity=None, entity_=None)
        self.log_properties = log_table(properties, "properties", task=None, one=None, other=None)
        states = len(self.log_entities) * self.log_properties.shape[1]
        self.log_initial = log_table(initial, "initial", task=self.num_tasks, state=states)
        check_shape(memory, "memory", state=states)
        self.memory, self.vocab_size = jax.device_put(memory.astype(np.int32)), vocab_size
        check_size(
            (states, states + vocab_size), "One concept", "Use fewer entities or properties."
        )
        self.width = sparse_width(
            np.where(memory[:, None] == np.arange(vocab_size), 0, -np.inf)[None]
        )

    @property
    def num_tasks(self) -> int:
        return self.log_properties.shape[0]

    def __call__(self, indices: Int[Array, " chunk"]) -> HMMTasks:
        own = lawful(self)
        moves = (
            own.log_properties[indices][:, None, :, None] + own.log_entities[None, :, None, :, None]
        )
        emitted = jnp.where(jax.nn.one_hot(self.memory, self.vocab_size, dtype=bool), 0.0, -jnp.inf)
        size = len(self.memory)
        tasks = HMMTasks(
            Logs(own.log_initial[indices]),
            Logs(moves.reshape(-1, size, size)),
            Logs(jnp.broadcast_to(emitted, (len(indices), *emitted.shape))),
        )
        # The emissions are traced here, so the constructor could not see that they are sparse.
        return replaced(tasks, _width=self.width)


def ginc_prompts(
    key: PRNGKeyArray,
    num: int,
    demonstrations: int,
    length: int,
    *,
    seed: int = _PUBLISHED_SEED,
    vocab_size: int = 50,
    concepts: int = 5,
    entities: int = 10,
    properties: int = 10,
) -> PromptSet:
    """GINC's own prompts and labels, to be read by `ginc(every=length)`.

    A prompt picks a concept and a start property other than 0. Each example starts there with a
    uniform entity and runs for `length` tokens. The label is the most likely token after the query
    for a reader who knows the concept and the start property.

    Args:
        key: A JAX random key.
        num: The number of prompts.
        demonstrations: The examples in each.
        length: The tokens in an example.
        seed: As in `ginc`, and so are the sizes that follow.
        vocab_size: The number of tokens.
        concepts: The number of tasks.
        entities: The number of entities.
        properties: The number of properties.

    Returns:
        Prompts for `few_shot_curves`.
    """
    parts, states = _parts(seed, vocab_size, concepts, entities, properties), entities * properties
    shape = concepts, properties - 1, states, states + vocab_size
    check_size(shape, "The writers of prompts", "Draw prompts from fewer concepts.", 2**27)
    _, transitions, emissions = tables = _tables(*parts, vocab_size)
    # One writer for each concept and start property, so that all of a prompt's examples share both.
    owners, starts = np.divmod(np.arange(concepts * (properties - 1)), properties - 1)
    initial = (np.arange(states) % properties == starts[:, None] + 1) / entities
    writers = HMMTasks(initial, transitions[owners], emissions[owners])
    examples, queries, drawn = draw_examples(Language(writers), key, num, demonstrations, length)
    tasks = drawn // (properties - 1)
    laws = _label_laws(HMMTasks(*tables), writers.log_initial[drawn], queries, tasks)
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
        return answer_laws_alone(started, query[None], task[None], 0, Execution())[0]

    return jax.vmap(law)(log_starts, queries, tasks)


def _parts(
    seed: int, vocab_size: int, concepts: int, entities: int, properties: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The start laws, the entities' chain, each concept's chain, and each state's token."""
    states = count(entities, "entities", 1) * count(properties, "properties", 2)
    remedy = "Use fewer concepts, entities, properties or tokens."
    check_size((count(concepts, "concepts", 1), states + properties**2), "GINC", remedy, 2**26)
    check_size((states, states + count(vocab_size, "vocab_size", 2)), "A concept", remedy, 2**26)
    # The order of the draws is the published one, and RandomState's stream is frozen by NumPy.
    rng = np.random.RandomState(count(seed, "seed"))
    memory = rng.randint(1, vocab_size, (entities, properties))
    memory[:, 0] = 0
    slow = 0.9 * np.eye(entities) + 0.1 * _random_chain(np.random.RandomState(seed + 3), entities)
    initial, fast = [], []
    for _ in range(concepts):
        initial.append(_softmax((rng.rand(states) - 0.5) / 10))
        fast.append(_random_chain(rng, properties))
    return np.array(initial), slow, np.array(fast), memory.ravel()


def _tables(
    initial: np.ndarray, slow: np.ndarray, fast: np.ndarray, memory: np.ndarray, vocab_size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    emissions = memory[:, None] == np.arange(vocab_size)
    # The entity and the property move independently, so the joint chain is a Kronecker product.
    return initial, np.kron(slow[None], fast), np.tile(emissions, (len(initial), 1, 1))


def _random_chain(rng: np.random.RandomState, size: int) -> Float[np.ndarray, "size size"]:
    """A mixture of `size` random permutation matrices, with very uneven weights."""
    weights = _softmax((rng.rand(size) - 0.5) / 0.1)
    return np.sum([weight * np.eye(size)[rng.permutation(size)] for weight in weights], axis=0)


def _softmax(logits: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
    return np.exp(logits) / np.exp(logits).sum()
