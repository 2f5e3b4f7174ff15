"""What each savable class writes, and how it is built again.

A description holds a `kind`, its settings and its parts. Tensors are named by their path, such as
`tasks.log_emissions`, and hold logs, so that a probability below float32's range survives. Loading
goes through the public constructors, so a file is checked like any other input.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._inference.counts import CountPredictor
from .._inference.dirichlet import DirichletPredictor
from .._inference.language import Language
from .._numerics.logspace import float_dtype
from .._numerics.tables import is_traced, log_table
from .._storage.container import Tensors
from .._tasks.delimited import Delimited
from .._tasks.edge_hmm import EdgeHMMTasks
from .._tasks.hmm import HMMTasks
from .._tasks.lookup import first_row
from .._tasks.ngram import NGramTasks
from .._tasks.table import TableTasks
from ..markov import Source
from ..nn import Training, Transformer, _saving
from ..paths import Codebook, Markov, Mixture, Product, Stationary, World
from ..paths._roles import Roles
from ..paths._tasks import HiddenPathTasks, PathTasks


class Codec(NamedTuple):
    """`build` takes the settings, the parts, and the tables as probabilities without `log_`."""

    kind: str
    cls: type
    build: Callable[..., Any]
    tables: tuple[str, ...]
    settings: Callable[[Any], dict[str, Any]] = lambda _: {}
    parts: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()


def _levels(rows: np.ndarray, count: int) -> list[np.ndarray]:
    """The rows of a lookup family as one table for each length of history."""
    tasks, _, size = rows.shape
    return [
        rows[:, first_row(size, n) : first_row(size, n + 1)].reshape(tasks, *[size] * (n + 1))
        for n in range(count)
    ]


def _ngram(rows: np.ndarray, order: int) -> NGramTasks:
    *openings, transitions = _levels(rows, order + 1)
    initial = np.ones(len(rows))
    for level in openings:
        initial = initial[..., None] * level
    return NGramTasks(transitions, initial, order=order)


def _delimited(
    tasks: Any, every: int | None, token: int, rate: Any = None, carry: Any = None
) -> Delimited:
    return Delimited(
        tasks,
        every=every,
        rate=None if rate is None else rate[1],
        carry=0.0 if carry is None else carry[1],
        token=None if token == tasks.vocab_size else token,
    )


def _roles(families: Any, query_step: int, steps: int, query_probs: Any = None) -> Roles:
    if query_probs is not None:
        query_probs = log_table(query_probs, "query_probs", task_=None, task__=None)
    return Roles(families, query_probs, query_step, steps)


def _world(language: Language, prior: Any, roles: Roles) -> World:
    return eqx.tree_at(lambda world: world._roles, World(language, prior), roles)


def _counts(counts: np.ndarray, alpha: float) -> CountPredictor:
    if counts.ndim != 2 or counts.dtype != np.int32 or (counts < 0).any():
        raise ValueError("counts must be a table of whole numbers.")
    if np.count_nonzero(counts) + 2 > len(counts) or counts[-1].any():
        raise ValueError("counts lacks a row for some prefix.")
    empty = CountPredictor([[0]], counts.shape[1], alpha)
    return eqx.tree_at(lambda predictor: predictor.counts, empty, jax.device_put(counts))


def _source(transitions: np.ndarray, **settings: Any) -> Source:
    source = Source(transitions, **settings)
    rows = transitions.reshape(-1, source.vocab_size)
    if rows.dtype == np.float64 and np.allclose(rows.sum(axis=1), 1, rtol=0, atol=1e-14):
        source._analysis.table = rows  # Scaling again moved the last digits.
        rows.flags.writeable = False
    return source


def _named(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda thing: {name: getattr(thing, name) for name in names}


_CODECS = (
    Codec(
        "language",
        Language,
        Language,
        ("log_prior",),
        lambda language: {
            "vocabulary": language.vocabulary,
            "task_names": language._task_names,
            "delimiter": language.delimiter,
            "eos": language.eos,
        },
        ("tasks",),
    ),
    Codec("ngram", NGramTasks, _ngram, ("log_rows",), _named("order")),
    Codec(
        "table",
        TableTasks,
        lambda rows, max_length: TableTasks(_levels(rows, max_length)),
        ("log_rows",),
        _named("max_length"),
    ),
    Codec("hmm", HMMTasks, HMMTasks, ("log_initial", "log_transitions", "log_emissions")),
    Codec("edge-hmm", EdgeHMMTasks, EdgeHMMTasks, ("log_initial", "log_edges")),
    Codec(
        "delimited",
        Delimited,
        _delimited,
        ("log_rate", "log_carry"),
        _named("every", "token"),
        ("tasks",),
    ),
    Codec("product", Product, Product, ("log_probs",)),
    Codec("markov", Markov, Markov, ("log_initial", "log_transitions"), _named("steps")),
    Codec("stationary", Stationary, Stationary, ("log_probs",), _named("steps")),
    Codec(
        "codebook",
        Codebook,
        Codebook,
        ("log_probs",),
        lambda prior: {"num_tasks": prior._most_tasks},
        ids=("paths",),
    ),
    Codec(
        "mixture",
        Mixture,
        lambda listed, other, shares: Mixture(listed, other, shares[1]),
        ("log_shares",),
        parts=("listed", "other"),
    ),
    Codec(
        "roles", Roles, _roles, ("log_query_probs",), _named("query_step", "steps"), ("families",)
    ),
    Codec("world", World, _world, (), parts=("language", "prior", "_roles")),
    Codec(
        "paths", PathTasks, PathTasks, (), _named("lengths", "delimiter"), ("roles",), ("paths",)
    ),
    Codec("hidden-paths", HiddenPathTasks, HiddenPathTasks, (), _named("shown_steps"), ("full",)),
    Codec(
        "dirichlet",
        DirichletPredictor,
        DirichletPredictor,
        ("log_alpha",),
        _named("vocab_size", "order"),
    ),
    Codec(
        "source",
        Source,
        _source,
        (),
        _named("vocabulary", "unit", "max_steps"),
        ids=("transitions",),
    ),
    Codec("counts", CountPredictor, _counts, (), _named("alpha"), ids=("counts",)),
)


def describe(thing: Any, prefix: str = "") -> tuple[Any, Tensors]:
    if isinstance(thing, Transformer | Training):
        return _saving.describe(thing)
    if type(thing) is tuple and prefix:
        each = [describe(item, f"{prefix}{i}.") for i, item in enumerate(thing)]
        return [item for item, _ in each], {k: x for _, more in each for k, x in more.items()}
    codec = next((codec for codec in _CODECS if type(thing) is codec.cls), None)
    if codec is None:
        raise TypeError(
            f"A {type(thing).__name__} cannot be saved, because files hold no code. "
            "The built-in families, models, baselines and path priors can."
        )
    if is_traced(thing):
        raise TypeError("Traced tables have no values to save. Call save outside jit and grad.")
    description = {"kind": codec.kind, "settings": codec.settings(thing)}
    tables = {name: getattr(thing, name) for name in (*codec.tables, *codec.ids)}
    tensors = {prefix + name: np.asarray(logs) for name, logs in tables.items() if logs is not None}
    for part in codec.parts:
        name = part.lstrip("_")
        description[name], more = describe(getattr(thing, part), f"{prefix}{name}.")
        tensors |= more
    return description, tensors


def rebuild(description: Any, tensors: Tensors, prefix: str = "") -> Any:
    if isinstance(description, list):
        return tuple(rebuild(item, tensors, f"{prefix}{i}.") for i, item in enumerate(description))
    if description["kind"] in _saving.KINDS:
        return _saving.rebuild(description, tensors)
    codec = next((codec for codec in _CODECS if codec.kind == description["kind"]), None)
    if codec is None:
        raise ValueError(f"The kind {description['kind']!r} is unknown. Upgrade lmtheory.")
    logs = {name: tensors[prefix + name] for name in codec.tables if prefix + name in tensors}
    parts = [part.lstrip("_") for part in codec.parts]
    thing = codec.build(
        **description["settings"],
        **{part: rebuild(description[part], tensors, f"{prefix}{part}.") for part in parts},
        **{name: tensors[prefix + name] for name in codec.ids},
        **{name.removeprefix("log_"): np.exp(x.astype(np.float64)) for name, x in logs.items()},
    )
    # The round trip through probabilities moved the last digits. Put the saved ones back.
    for name, saved in logs.items():
        built = getattr(thing, name)
        if built is not None and saved.dtype == float_dtype() and saved.shape == built.shape:
            thing = eqx.tree_at(operator.attrgetter(name), thing, jax.device_put(saved))
    return thing
