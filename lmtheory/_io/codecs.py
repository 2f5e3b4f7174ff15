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

from .._inference.dirichlet import DirichletPredictor
from .._inference.language import Language
from .._numerics.logspace import float_dtype
from .._numerics.tables import is_traced
from .._tasks.delimited import Delimited
from .._tasks.edge_hmm import EdgeHMMTasks
from .._tasks.hmm import HMMTasks
from .._tasks.lookup import first_row
from .._tasks.ngram import NGramTasks
from .._tasks.table import TableTasks
from .container import Tensors


class Codec(NamedTuple):
    """`build` takes the settings, the parts, and the tables as probabilities without `log_`."""

    kind: str
    cls: type
    build: Callable[..., Any]
    tables: tuple[str, ...]
    settings: Callable[[Any], dict[str, Any]] = lambda _: {}
    parts: tuple[str, ...] = ()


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
    Codec("ngram", NGramTasks, _ngram, ("log_rows",), lambda tasks: {"order": tasks.order}),
    Codec(
        "table",
        TableTasks,
        lambda rows, max_length: TableTasks(_levels(rows, max_length)),
        ("log_rows",),
        lambda tasks: {"max_length": tasks.max_length},
    ),
    Codec("hmm", HMMTasks, HMMTasks, ("log_initial", "log_transitions", "log_emissions")),
    Codec("edge-hmm", EdgeHMMTasks, EdgeHMMTasks, ("log_initial", "log_edges")),
    Codec(
        "delimited",
        Delimited,
        _delimited,
        ("log_rate", "log_carry"),
        lambda tasks: {"every": tasks.every, "token": tasks.token},
        ("tasks",),
    ),
    Codec(
        "dirichlet",
        DirichletPredictor,
        DirichletPredictor,
        ("log_alpha",),
        lambda predictor: {"vocab_size": predictor.vocab_size, "order": predictor.order},
    ),
)


def describe(thing: Any, prefix: str = "") -> tuple[dict[str, Any], Tensors]:
    codec = next((codec for codec in _CODECS if type(thing) is codec.cls), None)
    if codec is None:
        raise TypeError(
            f"A {type(thing).__name__} cannot be saved, because files hold no code. "
            f"These can: {', '.join(codec.cls.__name__ for codec in _CODECS)}."
        )
    if is_traced(thing):
        raise TypeError("Traced tables have no values to save. Call save outside jit and grad.")
    description = {"kind": codec.kind, "settings": codec.settings(thing)}
    tables = {name: getattr(thing, name) for name in codec.tables}
    tensors = {prefix + name: np.asarray(logs) for name, logs in tables.items() if logs is not None}
    for part in codec.parts:
        description[part], more = describe(getattr(thing, part), f"{prefix}{part}.")
        tensors |= more
    return description, tensors


def rebuild(description: dict[str, Any], tensors: Tensors, prefix: str = "") -> Any:
    codec = next((codec for codec in _CODECS if codec.kind == description["kind"]), None)
    if codec is None:
        raise ValueError(f"The kind {description['kind']!r} is unknown. Upgrade lmtheory.")
    logs = {name: tensors[prefix + name] for name in codec.tables if prefix + name in tensors}
    thing = codec.build(
        **description["settings"],
        **{part: rebuild(description[part], tensors, f"{prefix}{part}.") for part in codec.parts},
        **{name.removeprefix("log_"): np.exp(x.astype(np.float64)) for name, x in logs.items()},
    )
    # The round trip through probabilities moved the last digits. Put the saved ones back.
    for name, saved in logs.items():
        built = getattr(thing, name)
        if built is not None and saved.dtype == float_dtype() and saved.shape == built.shape:
            thing = eqx.tree_at(operator.attrgetter(name), thing, jax.device_put(saved))
    return thing
