"""Languages written by hand in TOML or JSON. `docs/files.md` describes the keys."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._arguments.limits import check_size
from .._interface.tasks import AbstractTasks
from .._language.language import Language
from .._tasks.change_point import ChangePointTasks
from .._tasks.context_tree import ContextTreeTasks
from .._tasks.delimited import Delimited
from .._tasks.dirichlet import DirichletTasks
from .._tasks.product import ProductTasks
from .._tasks.recall import RecallTasks
from .._tasks.switching import SwitchingTasks
from .._tasks.union import UnionTasks
from .._text.characters import is_character
from .._text.documents import check_keys, number, read_document, whole_number
from .._text.names import as_names, canonical, find, quote
from .._text.vocabulary import Vocabulary
from .named_tables import MAX_ENTRIES, REMEDY
from .simple_families import listed, simple_family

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
    "grammar": (["max_length"], ["rules"], []),
    "signed": (["states"], ["initial", "edges"], ["final"]),
    "product": (["factors"], [], []),
    "automata": (["lengths", "strings"], ["moves"], []),
    "recall": (["keys"], [], []),
}
_OPTIONAL_KEYS = {
    "dirichlet": ["max_length"],
    "change-point": ["max_length"],
    "product": ["chained"],
}
_OWN_KEYS = ["tasks", "order", "states", "depth", "max_length", "inner", "parts"]
_OWN_KEYS += ["factors", "chained", "lengths", "strings", "keys"]
_MOST_FAMILIES = 64


def read_language(path: Path) -> Language:
    return read_document(path, _language)


def _language(spec: Any) -> Language:
    common = ["vocabulary", "unit", "delimiter", "eos", "delimited"]
    check_keys(spec, "", ["family", *common, *_OWN_KEYS], required=["family"])
    if "factors" in spec and "vocabulary" not in spec:
        spec = spec | {"vocabulary": _joined([_words(x, i) for i, x in enumerate(_factors(spec))])}
    check_keys(spec, "", spec, required=["vocabulary"])
    for key in ("delimiter", "eos"):
        if not isinstance(spec.get(key, ""), str):
            raise ValueError(f"{key} must be the name of a token, in quotes.")
    words = Vocabulary.of(listed(spec, "vocabulary"), spec.get("unit"))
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

    def inside(
        node: Any, key: str, words: tuple[str, ...] = words, eos: str | None = eos
    ) -> tuple[AbstractTasks, dict[str, Any]]:
        # One count for the whole file bounds both the depth of the nesting and its breadth.
        if next(seen) >= _MOST_FAMILIES:
            raise ValueError(f"A file may hold {_MOST_FAMILIES} families. {REMEDY}")
        check_keys(node, key, ["family", *_OWN_KEYS], required=["family"])
        try:
            return _nested(node, words, eos, seen)
        except ValueError as error:
            raise ValueError(f"In {key}: {error}") from None

    families = list(_FAMILY_KEYS)
    family = families[find(str(spec["family"]).strip().lower(), families, "family")]
    own, required, optional = _FAMILY_KEYS[family]
    own = own if family in ("union", "product", "recall") else ["tasks", *own]
    for key in sorted(set(spec) - {"family", *own, *_OPTIONAL_KEYS.get(family, [])}):
        raise ValueError(f"The key {key!r} does not belong to the family {family!r}.")
    check_keys(spec, "", spec, required=own)
    if family == "union":
        if not isinstance(spec["parts"], list) or not spec["parts"]:
            raise ValueError("parts must be a list of families, each under its own [[parts]].")
        parts = [inside(part, f"parts[{i}]") for i, part in enumerate(spec["parts"])]
        as_names([name for _, named in parts for name in named], "The parts' tasks", spaces=True)
        return UnionTasks(*(x for x, _ in parts)), {k: x for _, y in parts for k, x in y.items()}
    if family == "product":
        return _product(spec, len(words), inside)
    if family == "recall":
        if not 0 < (keys := whole_number(spec["keys"], "keys")) < len(words):
            raise ValueError("keys is how many of the first tokens are keys. The rest are values.")
        return RecallTasks(keys, len(words) - keys), {"recall": {}}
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
        return simple_family(family, spec, words, eos), named
    inner, entries = inside(spec["inner"], "inner")
    if family == "switching":
        return SwitchingTasks(inner, each("rate"), _prior(entries)), named
    check_size((len(named), longest or 0), "The hazards", REMEDY, MAX_ENTRIES)
    hazards = each("hazards", functools.partial(_hazards, longest))
    return ChangePointTasks(inner, hazards, _prior(entries)), named


def _product(spec: dict[str, Any], size: int, inside: Callable) -> tuple[AbstractTasks, dict]:
    if not isinstance(chained := spec.get("chained", False), bool):
        raise ValueError("chained must be true or false.")
    families, entries, before = [], [], ()
    for i, node in enumerate(_factors(spec)):
        words, key = _words(node, i), f"factors[{i}]"
        own = {name: x for name, x in node.items() if name not in ("vocabulary", "eos")}
        family, named = inside(own, key, words, node.get("eos"))
        if chained and i:
            if sorted(names := list(map(canonical, named))) != sorted(before):
                raise ValueError(
                    f"In a chain, {key} needs the tasks {', '.join(map(quote, before))}."
                )
            # In a chain, token i of the factor before chooses task i, whatever the file's order.
            family = family.subfamily(np.array([names.index(x) for x in before])) or family
        else:
            entries.append(named)
        families.append(family)
        before = words
    tasks = ProductTasks(*families, chained=chained)
    if tasks.vocab_size != size:
        raise ValueError(f"The factors make {tasks.vocab_size} tokens, and vocabulary has {size}.")
    priors = [_prior(x) or [1 / len(x)] * len(x) for x in entries]
    joint = ({"prior": math.prod(x)} for x in itertools.product(*priors))
    given = any(map(_prior, entries))
    return tasks, {k: x if given else {} for k, x in zip(_joined(entries), joint, strict=True)}


def _factors(spec: dict[str, Any]) -> list[Any]:
    if not isinstance(spec["factors"], list) or not spec["factors"]:
        raise ValueError("factors must be a list of families, each under its own [[factors]].")
    return spec["factors"]


def _words(factor: Any, index: int) -> Vocabulary:
    key = f"factors[{index}]"
    check_keys(factor, key, ["family", "vocabulary", "eos", *_OWN_KEYS], required=["vocabulary"])
    return Vocabulary.of(listed(factor, "vocabulary"), "words")


def _joined(names: list[Any]) -> list[str]:
    """A name for each choice of one name from each."""
    check_size(tuple(map(len, names)), "The product", REMEDY, 2**18)
    joined = [",".join(x) for x in itertools.product(*names)]
    return list(as_names(joined, "The product of the factors' names", spaces=True))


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
        # Such delimiters take the next free ids, so none can be a token already.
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


def _prior(tasks: dict[str, Any]) -> list[float] | None:
    lacking = [name for name, task in tasks.items() if "prior" not in task]
    if len(lacking) == len(tasks):
        return None
    if lacking:
        raise ValueError(f"tasks.{lacking[0]} has no prior. Give one for every task or for none.")
    return [number(task["prior"], f"tasks.{name}.prior") for name, task in tasks.items()]
