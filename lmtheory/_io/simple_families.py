"""The hand-written families that hold no other family, from their tables or rules."""

from typing import Any

import numpy as np

from .._arguments.limits import check_power, check_size
from .._grammars.reading import merged, rules_in
from .._interface.tasks import AbstractTasks
from .._tasks.automata import AutomatonTasks, as_moves
from .._tasks.edge_hmm import EdgeHMMTasks
from .._tasks.hmm import HMMTasks
from .._tasks.ngram import NGramTasks
from .._tasks.signed import SignedTasks
from .._tasks.table import TableTasks
from .._text.documents import whole_number
from .._text.names import as_names, canonical, find
from .named_tables import MAX_ENTRIES, REMEDY, Axes, read_table


def listed(spec: dict[str, Any], key: str) -> list[Any]:
    if not isinstance(spec[key], list) or not spec[key]:
        raise ValueError(f'{key} must be a list of names in quotes, such as ["a", "b"].')
    return spec[key]


def simple_family(
    family: str, spec: dict[str, Any], words: tuple[str, ...], eos: str | None
) -> AbstractTasks:
    if family in ("grammar", "automata"):
        return (_grammars if family == "grammar" else _automata)(spec, words, eos)
    tasks = spec["tasks"]
    end = canonical(eos) if eos is not None and family in ("ngram", "table") else None

    def stack(key: str, axes: Axes, outcome_axes: int = 1, level: int | None = None) -> np.ndarray:
        """Each task's table under `key`, or at that `level` of a list of them."""
        place, shape = key if level is None else f"{key}[{level}]", tuple(map(len, axes))
        check_size((len(tasks), *shape), f"The tasks' {place}", REMEDY, MAX_ENTRIES)
        tables = np.full((len(tasks), *shape), 1 / np.prod(shape))
        for table, (name, task) in zip(tables, tasks.items(), strict=True):
            node = task.get(key) if level is None else task[key][level]
            if node is not None or (family, key) != ("ngram", "initial"):  # That may stay uniform.
                table[:] = read_table(node, f"tasks.{name}.{place}", axes, outcome_axes, end)
        return tables

    def words_on(axes: int) -> Axes:
        # One token counts as two, so that the number of axes is bounded as well.
        check_power(max(len(words), 2), axes, "entries in one table", REMEDY, MAX_ENTRIES)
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
    states = as_names(listed(spec, "states"), "states", spaces=False)
    if family == "signed":
        given = {"final" in task for task in tasks.values()}
        if len(given) > 1:
            raise ValueError("Give final for every task or for none.")
        final = stack("final", [states], 0) if given.pop() else None
        # A file lists (state, token, next state), and the families take the token first.
        edges = stack("edges", [states, words, states], 0).swapaxes(1, 2)
        return SignedTasks(stack("initial", [states], 0), edges, final)
    initial = stack("initial", [states])
    if family == "hmm":
        return HMMTasks(
            initial, stack("transitions", [states] * 2), stack("emissions", [states, words])
        )
    return EdgeHMMTasks(initial, stack("edges", [states, words, states], 2).swapaxes(1, 2))


def _grammars(spec: dict[str, Any], words: tuple[str, ...], eos: str | None) -> AbstractTasks:
    if eos is None:
        raise ValueError("A grammar needs the key eos, with the token that follows a sentence.")
    written = {}
    for name, task in spec["tasks"].items():
        if not isinstance(task["rules"], str):
            raise ValueError(f"tasks.{name}.rules must be text, with one rule on each line.")
        written[f"tasks.{name}.rules"] = rules_in(task["rules"], f"tasks.{name}.rules")
    longest = whole_number(spec["max_length"], "max_length")
    return merged(written, words, find(eos, words, "eos"), longest)


def _automata(spec: dict[str, Any], words: tuple[str, ...], eos: str | None) -> AbstractTasks:
    if len(words) < 3 or eos is None or canonical(eos) != words[-1]:
        raise ValueError(
            "The vocabulary of automata is the letters, the token between two strings, and then "
            "the token that the key eos names."
        )
    moves = {f"tasks.{name}.moves": task["moves"] for name, task in spec["tasks"].items()}
    return AutomatonTasks(as_moves(moves, words[:-2]), spec["lengths"], spec["strings"])
