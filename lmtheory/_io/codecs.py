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
from .._numerics.limits import MAX_ELEMENTS, check_size, count, require
from .._numerics.logspace import float_dtype
from .._numerics.tables import is_traced, log_table
from .._storage.container import Tensors
from .._tasks.contract import check_tasks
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

MAX_STEPS = 2**20
"""The most steps in a saved path, and tokens in one of its examples. No tensor bounds these."""


class Codec(NamedTuple):
    """`build` takes the settings, the parts, and the tables as probabilities without `log_`."""

    kind: str
    cls: type
    build: Callable[..., Any]
    tables: tuple[str, ...]
    settings: Callable[[Any], dict[str, Any]] = lambda _: {}
    parts: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()


def _levels(rows: np.ndarray, levels: int) -> list[np.ndarray]:
    """The rows of a lookup family as one table for each length of history."""
    tasks, _, size = rows.shape
    return [
        rows[:, first_row(size, n) : first_row(size, n + 1)].reshape(tasks, *[size] * (n + 1))
        for n in range(levels)
    ]


def _ngram(rows: np.ndarray, order: int) -> NGramTasks:
    tasks = NGramTasks(_levels(rows, count(order, "order") + 1)[-1], order=order)
    log_rows = log_table(rows, "rows", task_=None, row=tasks.log_rows.shape[1], token=None)
    return eqx.tree_at(lambda tasks: tasks.log_rows, tasks, log_rows)


def _delimited(
    tasks: Any, every: int | None, token: int, rate: Any = None, carry: Any = None
) -> Delimited:
    check_tasks(tasks)
    return Delimited(
        tasks,
        every=every,
        rate=None if rate is None else rate[1],
        carry=0.0 if carry is None else carry[1],
        token=None if token == tasks.vocab_size else token,
    )


def _roles(families: Any, query_step: int, steps: int, query_probs: Any = None) -> Roles:
    require(families, tuple, "families")
    for family in families:
        check_tasks(family)
    if count(query_step, "query_step") >= count(steps, "steps", 1):
        raise ValueError(f"query_step is {query_step}, but the steps end at {steps - 1}.")
    sizes = {(family.num_tasks, family.vocab_size) for family in families}
    if len(families) not in (1, steps + 1) or len(sizes) > 1:
        raise ValueError("families must be one for all roles or one for each, of the same size.")
    if query_probs is not None:
        size = families[0].num_tasks
        rows = 1 if query_probs.shape[:1] == (1,) else size
        query_probs = log_table(query_probs, "query_probs", task_=rows, task__=size)
    return Roles(families, query_probs, query_step, steps)


def _world(language: Language, prior: Any, roles: Roles) -> World:
    world = World(language, prior)
    require(roles, Roles, "roles")
    sizes = language.num_tasks, language.vocab_size, prior.steps
    if (roles.num_tasks, roles.vocab_size, roles.steps) != sizes:
        raise ValueError("The roles do not fit the language and the prior.")
    return world._with_roles(roles)


def _stationary(probs: np.ndarray, steps: int) -> Stationary:
    shape = probs.size, count(steps, "steps", 1)
    check_size(shape, "The stationary paths", "Use fewer steps.", 2**26)
    return Stationary(probs, steps)


def _paths(roles: Roles, paths: np.ndarray, lengths: list[int], delimiter: int) -> PathTasks:
    require(roles, Roles, "roles")
    sizes = tuple(count(length, "A length") for length in lengths)
    if paths.ndim != 2 or len(sizes) != roles.steps + 1 or not 0 < sum(sizes) <= MAX_STEPS:
        raise ValueError(f"The lengths must fit the paths, and sum to at most {MAX_STEPS:,}.")
    if count(delimiter, "delimiter") >= roles.vocab_size:
        raise ValueError(f"delimiter is {delimiter}, which is not a token.")
    return PathTasks(roles, paths, sizes, delimiter)


def _hidden_paths(full: PathTasks, shown_steps: list[int]) -> HiddenPathTasks:
    require(full, PathTasks, "full")
    if any(count(step, "A shown step") >= full.roles.steps for step in shown_steps):
        raise ValueError(f"shown_steps must be below {full.roles.steps}.")
    return HiddenPathTasks(full, tuple(shown_steps))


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
    Codec("stationary", Stationary, _stationary, ("log_probs",), _named("steps")),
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
    Codec("paths", PathTasks, _paths, (), _named("lengths", "delimiter"), ("roles",), ("paths",)),
    Codec("hidden-paths", HiddenPathTasks, _hidden_paths, (), _named("shown_steps"), ("full",)),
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
    if description["kind"] in _saving.KINDS and not prefix:
        return _saving.rebuild(description, tensors)
    codec = next((codec for codec in _CODECS if codec.kind == description["kind"]), None)
    if codec is None or (codec.cls is Roles and not prefix):
        raise ValueError(f"The kind {description['kind']!r} is unknown. Upgrade lmtheory.")
    logs = {name: tensors[prefix + name] for name in codec.tables if prefix + name in tensors}
    ids = {name: tensors[prefix + name] for name in codec.ids}
    _check(description["settings"], logs, ids)
    with np.errstate(over="ignore", invalid="ignore"):  # The constructors refuse inf and NaN.
        probs = {name: np.exp(x, dtype=np.float64) for name, x in logs.items()}
    parts = [part.lstrip("_") for part in codec.parts]
    thing = codec.build(
        **description["settings"],
        **{part: rebuild(description[part], tensors, f"{prefix}{part}.") for part in parts},
        **ids,
        **{name.removeprefix("log_"): x for name, x in probs.items()},
    )
    # The round trip through probabilities moved the last digits. Put the saved ones back.
    for name, saved in logs.items():
        built = getattr(thing, name)
        if built is None or saved.shape != built.shape:
            continue
        if saved.dtype != float_dtype():  # Normalised anew, but for what `exp` could not hold.
            saved = np.where(saved < -700, saved, built).astype(float_dtype())
        if np.allclose(probs[name], np.exp(built, dtype=np.float64), rtol=1e-4, atol=1e-6):
            thing = eqx.tree_at(operator.attrgetter(name), thing, jax.device_put(saved))
    return thing


def _check(settings: dict[str, Any], logs: Tensors, ids: Tensors) -> None:
    """Refuse sizes that cost a file nothing to state, before a constructor acts on them."""
    require(settings, dict, "settings")
    for name, value in settings.items():
        limit = MAX_STEPS if name == "steps" else MAX_ELEMENTS
        if name in ("steps", "every", "vocab_size", "num_tasks") and (value or 0) > limit:
            raise ValueError(f"{name} is {value}, and the limit in a file is {limit:,}.")
    for name, tensor in (logs | ids).items():
        if not tensor.size or tensor.dtype.kind not in ("f" if name in logs else "fi"):
            raise ValueError(f"{name} cannot be {tensor.dtype}{list(tensor.shape)}.")
