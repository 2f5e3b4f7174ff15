"""Languages written by hand in TOML or JSON. `docs/files.md` describes the keys."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arguments.limits import check_power, check_size
from .._interface.tasks import AbstractTasks
from .._language.language import Language
from .._tasks.change_point import ChangePointTasks
from .._tasks.context_tree import ContextTreeTasks
from .._tasks.delimited import Delimited
from .._tasks.dirichlet import DirichletTasks
from .._tasks.edge_hmm import EdgeHMMTasks
from .._tasks.hmm import HMMTasks
from .._tasks.ngram import NGramTasks
from .._tasks.switching import SwitchingTasks
from .._tasks.table import TableTasks
from .._tasks.union import UnionTasks
from .._text.characters import is_character
from .._text.documents import check_keys, number, read_document, whole_number
from .._text.names import as_names, canonical, find, quote
from .._text.vocabulary import Vocabulary
from .named_tables import MAX_ENTRIES, Axes, read_table

_FAMILY_KEYS = {  # At the top level, then required and optional in each task.
    "ngram": (["order"], ["transitions"], ["initial"]),
    "table": ([], ["tables"], []),
    "hmm": (["states"], ["initial", "transitions", "emissions"], []),
    "edge-hmm": (["states"], ["initial", "edges"], []),
    "dirichlet": ([], ["order", "alpha"], []),
    "context-tree": (["depth", "max_length"], [], ["alpha", "split"]),
    "switching": (["inner"], ["rate"], []),
    "change-point": (["inner"], ["hazards"], []),
    "union": (["parts"], [], []),
}
_OPTIONAL_KEYS = {"dirichlet": ["max_length"], "change-point": ["max_length"]}
_OWN_KEYS = ["tasks", "order", "states", "depth", "max_length", "inner", "parts"]
_MOST_FAMILIES = 64
_REMEDY = "Build it in Python and use lt.save."


def read_language(path: Path) -> Language:
    return read_document(path, _language)


def _language(spec: Any) -> Language:
    common = ["vocabulary", "unit", "delimiter", "eos", "delimited"]
    check_keys(spec, "", ["family", *common, *_OWN_KEYS], required=["family", "vocabulary"])
    for key in ("delimiter", "eos"):
        if not isinstance(spec.get(key, ""), str):
            raise ValueError(f"{key} must be the name of a token, in quotes.")
    words = Vocabulary.of(_listed(spec, "vocabulary"), spec.get("unit"))
    delimiter = spec.get("delimiter")
    own = {key: value for key, value in spec.items() if key not in common}
    tasks, named = _nested(own, words, spec.get("eos"), itertools.count(1))
    if "delimited" in spec:
        tasks, words, delimiter = _delimited(tasks, spec["delimited"], words, delimiter)
    return Language(
        tasks,
        _prior(named),
        vocabulary=words,
        task_names=list(named),
        delimiter=delimiter,
        eos=spec.get("eos"),
    )


def _nested(
    spec: Any, words: tuple[str, ...], eos: str | None, seen: Iterator[int]
) -> tuple[AbstractTasks, dict[str, Any]]:
    """A family, which may hold others, and the entry of each of its tasks by name."""

    def inside(node: Any, key: str) -> tuple[AbstractTasks, dict[str, Any]]:
        if next(seen) >= _MOST_FAMILIES:
            raise ValueError(f"A file may hold {_MOST_FAMILIES} families. {_REMEDY}")
        check_keys(node, key, ["family", *_OWN_KEYS], required=["family"])
        try:
            return _nested(node, words, eos, seen)
        except ValueError as error:
            raise ValueError(f"In {key}: {error}") from None

    families = list(_FAMILY_KEYS)
    family = families[find(str(spec["family"]).strip().lower(), families, "family")]
    own, required, optional = _FAMILY_KEYS[family]
    own = own if family == "union" else ["tasks", *own]
    for key in sorted(set(spec) - {"family", *own, *_OPTIONAL_KEYS.get(family, [])}):
        raise ValueError(f"The key {key!r} does not belong to the family {family!r}.")
    check_keys(spec, "", spec, required=own)
    if family == "union":
        if not isinstance(spec["parts"], list) or not spec["parts"]:
            raise ValueError("parts must be a list of families, each under its own [[parts]].")
        parts = [inside(part, f"parts[{i}]") for i, part in enumerate(spec["parts"])]
        as_names([name for _, named in parts for name in named], "The parts' tasks", spaces=True)
        return UnionTasks(*(x for x, _ in parts)), {k: x for _, y in parts for k, x in y.items()}
    if not isinstance(named := spec["tasks"], dict) or not named:
        raise ValueError("tasks must be a table with one entry for each task: [tasks.NAME].")
    for name, task in named.items():
        check_keys(task, f"tasks.{name}", [*required, *optional, "prior"], required)

    def each(key: str, read: Callable = number, default: Any = None) -> list[Any]:
        return [read(task.get(key, default), f"tasks.{name}.{key}") for name, task in named.items()]

    longest: Any = whole_number(spec["max_length"], "max_length") if "max_length" in spec else None
    if family == "dirichlet":
        orders = each("order", whole_number)
        return DirichletTasks(len(words), orders, each("alpha"), max_length=longest), named
    if family == "context-tree":
        depth, alpha = whole_number(spec["depth"], "depth"), each("alpha", default=0.5)
        options = {"max_length": longest, "alpha": alpha, "split": each("split", default=0.5)}
        return ContextTreeTasks(len(words), depth, **options), named
    if "inner" not in spec:
        return _family(family, spec, words, eos), named
    inner, entries = inside(spec["inner"], "inner")
    if family == "switching":
        return SwitchingTasks(inner, each("rate"), _prior(entries)), named
    check_size((len(named), longest or 0), "The hazards", _REMEDY, MAX_ENTRIES)
    hazards = each("hazards", functools.partial(_hazards, longest))
    return ChangePointTasks(inner, hazards, _prior(entries)), named


def _hazards(longest: int | None, node: Any, key: str) -> list[float]:
    if isinstance(node, list) != (longest is None):
        raise ValueError(f"{key} must be a list, or else one number beside a max_length.")
    if longest is not None:
        return [number(node, key)] * (longest - 1)
    return [number(x, f"{key}[{i}]") for i, x in enumerate(node)]


def _delimited(
    tasks: AbstractTasks, options: Any, words: Vocabulary, delimiter: str | None
) -> tuple[Delimited, Vocabulary, str]:
    check_keys(options, "delimited", ["every", "rate", "carry", "kinds"])
    more: dict[str, Any] = {
        key: number(options[key], f"delimited.{key}") for key in ("rate", "carry") if key in options
    }
    every = whole_number(options["every"], "delimited.every") if "every" in options else None
    if "kinds" in options:
        if not isinstance(kinds := options["kinds"], dict) or not kinds:
            raise ValueError('delimited.kinds must be a table such as {";" = 0.7, "|" = 0.3}.')
        names = _tokens(list(kinds), "delimited.kinds", words)
        for name in set(names) & set(words):
            raise ValueError(f"With delimited.kinds, leave {name!r} out of the vocabulary.")
        more["kinds"] = [number(x, f"delimited.kinds.{name}") for name, x in kinds.items()]
        words = Vocabulary(words + names, words.unit)
        return Delimited(tasks, every=every, **more), words, delimiter or names[0]
    delimiter = ";" if delimiter is None else _tokens([delimiter], "delimiter", words)[0]
    token = words.index(delimiter) if delimiter in words else None
    if token is not None and "rate" in options:
        raise ValueError(f"With delimited.rate, leave {delimiter!r} out of the vocabulary.")
    return Delimited(tasks, every=every, token=token, **more), words, delimiter


def _tokens(names: list[str], key: str, words: Vocabulary) -> tuple[str, ...]:
    """Names for more tokens of this vocabulary."""
    if words.unit == "words":
        return as_names(names, key, spaces=False)
    for name in (name for name in names if not is_character(name)):
        raise ValueError(f"{key} holds {quote(name)}, which is not one character.")
    return Vocabulary.of(names, words.unit)


def _listed(spec: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(spec[key], list) or not spec[key]:
        raise ValueError(f'{key} must be a list of names in quotes, such as ["a", "b"].')
    return spec[key]


def _family(
    family: str, spec: dict[str, Any], words: tuple[str, ...], eos: str | None
) -> AbstractTasks:
    tasks = spec["tasks"]
    end = canonical(eos) if eos is not None and family in ("ngram", "table") else None

    def stack(key: str, axes: Axes, outcome_axes: int = 1, level: int | None = None) -> np.ndarray:
        """Each task's table under `key`, or at that `level` of a list of them."""
        place, shape = key if level is None else f"{key}[{level}]", tuple(map(len, axes))
        check_size((len(tasks), *shape), f"The tasks' {place}", _REMEDY, MAX_ENTRIES)
        tables = np.full((len(tasks), *shape), 1 / np.prod(shape))
        for table, (name, task) in zip(tables, tasks.items(), strict=True):
            node = task.get(key) if level is None else task[key][level]
            if node is not None or (family, key) != ("ngram", "initial"):  # That may stay uniform.
                table[:] = read_table(node, f"tasks.{name}.{place}", axes, outcome_axes, end)
        return tables

    def words_on(axes: int) -> Axes:
        # One token counts as two, so that the number of axes is bounded as well.
        check_power(max(len(words), 2), axes, "entries in one table", _REMEDY, MAX_ENTRIES)
        return [words] * axes

    if family == "ngram":
        order = whole_number(spec["order"], "order")
        transitions = stack("transitions", words_on(order + 1))
        if order == 0 and any("initial" in task for task in tasks.values()):
            raise ValueError("initial is the law of the first `order` tokens, and order is 0.")
        initial = stack("initial", words_on(order), order) if order else None
        return NGramTasks(transitions, initial, order=order)
    if family == "table":
        sizes = {len(t["tables"]) if isinstance(t["tables"], list) else 0 for t in tasks.values()}
        if len(sizes) > 1 or 0 in sizes:
            raise ValueError("Each task's tables must be a list, of the same length for all tasks.")
        axes = words_on(sizes.pop())
        return TableTasks([stack("tables", axes[: n + 1], level=n) for n in range(len(axes))])
    states = as_names(_listed(spec, "states"), "states", spaces=False)
    initial = stack("initial", [states])
    if family == "hmm":
        return HMMTasks(
            initial, stack("transitions", [states] * 2), stack("emissions", [states, words])
        )
    return EdgeHMMTasks(initial, stack("edges", [states, words, states], 2).swapaxes(1, 2))


def _prior(tasks: dict[str, Any]) -> list[float] | None:
    lacking = [name for name, task in tasks.items() if "prior" not in task]
    if len(lacking) == len(tasks):
        return None
    if lacking:
        raise ValueError(f"tasks.{lacking[0]} has no prior. Give one for every task or for none.")
    return [number(task["prior"], f"tasks.{name}.prior") for name, task in tasks.items()]
