"""How a `Language` ties names to the ids of its tokens and tasks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from .._arguments.containers import as_list
from .._arguments.module import replaced
from .._arguments.tables import as_parameter, is_traced, namespace
from .._interface.structure import TextStructure
from .._interface.tasks import AbstractTasks
from .._interface.wrapped import AbstractWrappedTasks
from .._tasks.delimited import Delimited
from .._tasks.union import UnionTasks
from .._text.axes import AbstractLabelled, in_order_of, labels_in, unlabelled
from .._text.names import as_names, find
from .._text.prompt import Prompt
from .._text.tokens import Ragged, Tokens, as_ids, as_tokens, narrow
from .._text.vocabulary import Text, Vocabulary
from .sampling import Sample, StateSample


def name_tokens(
    tasks: AbstractTasks, names: Sequence[str] | None, delimiter: str | int | None, unit: str | None
) -> tuple[Vocabulary, int | None]:
    """The whole vocabulary, and the id that joins a prompt."""
    structure = tasks.text_structure()
    own, added = structure.delimiter, structure.reserved
    if names is None:
        names = [str(i) for i in range(tasks.vocab_size)]
        if added and isinstance(delimiter, str) and delimiter not in names:
            names[-structure.kinds] = delimiter
    vocabulary = Vocabulary.of(names, unit)
    if added and len(vocabulary) == tasks.vocab_size - structure.kinds:
        name = delimiter if isinstance(delimiter, str) else ";"
        if name in vocabulary:
            reusable = structure.every is not None and structure.kinds == 1
            raise ValueError(
                f"Delimited adds a new token, but {name!r} is already in the vocabulary. Name the "
                "new one with delimiter="
                + (", or reuse the old one with Delimited(token=...)." if reusable else ".")
            )
        if structure.kinds > 1 and vocabulary.unit == "characters":
            raise ValueError(f"End vocabulary with the {structure.kinds} delimiters' characters.")
        more = [f"{name}{kind}" for kind in range(2, structure.kinds + 1)]
        vocabulary = Vocabulary.of([*vocabulary, name, *more], vocabulary.unit)
    if len(vocabulary) != tasks.vocab_size:
        raise ValueError(
            f"vocabulary has {len(vocabulary)} names, but the tasks have {tasks.vocab_size} tokens."
        )
    if delimiter is None:
        return vocabulary, own
    chosen = find(delimiter, vocabulary, "delimiter")
    if own is not None and not structure.is_delimiter(chosen):
        raise ValueError(
            f"delimiter is {vocabulary[chosen]!r}, but the tasks are reset by {vocabulary[own]!r}."
        )
    return vocabulary, chosen


def name_tasks(tasks: AbstractTasks, names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    checked = as_names(names, "task_names", spaces=True)
    if len(checked) != tasks.num_tasks:
        raise ValueError(f"task_names has {len(checked)} names for {tasks.num_tasks} tasks.")
    return checked


def in_named_order(
    tasks: AbstractTasks, tokens: Sequence[str] | None, names: Sequence[str] | None
) -> AbstractTasks:
    """The family, with any labelled tables in the order of the tokens' and the tasks' names."""
    tasks = in_order_of(tokens, "token", tasks, "vocabulary")
    if names is not None and labels_in(tasks, "task"):
        tasks = _tasks_in_order(tasks, names, 0)
    return unlabelled(tasks)


def _tasks_in_order(tasks: AbstractTasks, names: Sequence[str], first: int) -> AbstractTasks:
    """The family's tasks are the language's from `first` on. A switch's inner ones are not."""
    if isinstance(tasks, UnionTasks):
        firsts = itertools.accumulate((x.num_tasks for x in tasks.families), initial=first)
        parts = (
            _tasks_in_order(x, names, at) for x, at in zip(tasks.families, firsts, strict=False)
        )
        return replaced(tasks, families=tuple(parts))
    if (
        isinstance(tasks, Delimited | AbstractWrappedTasks)
        and tasks.num_tasks == tasks.tasks.num_tasks
    ):
        return replaced(tasks, tasks=_tasks_in_order(tasks.tasks, names, first))
    if not isinstance(tasks, AbstractLabelled):
        return tasks
    last = first + tasks.num_tasks
    where = "task_names" if tasks.num_tasks == len(names) else f"task_names[{first}:{last}]"
    return in_order_of(names[first:last], "task", tasks, where)


def task_ids(
    tasks: Any, names: tuple[str, ...] | None, num_tasks: int, num: int | None = None
) -> np.ndarray | Array:
    """int32 ids of one task, or of a list of `num` tasks, given by name or id."""
    tasks = as_list(tasks)
    if isinstance(tasks, str):
        tasks = find(tasks, names or tuple(map(str, range(num_tasks))), "task")
    elif isinstance(tasks, list | tuple) and any(isinstance(task, str) for task in tasks):
        tasks = [task_ids(task, names, num_tasks) for task in tasks]
    ids = as_ids(tasks, "Tasks")
    if ids.shape not in ((), (num,)):
        wanted = "one task" if num is None else f"one task or a list of {num}"
        raise ValueError(f"Expected {wanted}, but got an array of shape {ids.shape}.")
    if not isinstance(ids, np.ndarray):
        return narrow(ids, num_tasks)
    outside = ids[(ids < 0) | (ids >= num_tasks)]
    if outside.size:
        raise ValueError(f"There is no task {outside[0]}: the ids run from 0 to {num_tasks - 1}.")
    return ids.astype(np.int32)


def task_of_each(
    task: Any, names: tuple[str, ...] | None, num_tasks: int, batch: tuple[int, ...]
) -> np.ndarray | Array:
    """The id of each text's task, flat, from one task for all or from one for each."""
    task = as_list(task)
    if np.shape(task) not in ((), batch):
        raise ValueError(
            f"task must be one task, or one for each text, of shape {batch}, but has shape "
            f"{np.shape(task)}."
        )
    size, task = math.prod(batch), task.reshape(-1) if is_traced(task) else task
    if len(batch) > 1 and np.ndim(task) and not is_traced(task):
        task = np.ravel(np.asarray(task, object)).tolist()
    ids = task_ids(task, names, num_tasks, np.size(task))
    return namespace(ids).broadcast_to(ids, (size,))


def point_mass(task: Any, names: tuple[str, ...] | None, num_tasks: int) -> Float[Array, " task"]:
    """The log-prior of a reader who is told the task."""
    index = task_ids(task, names, num_tasks)
    xp = namespace(index)
    return as_parameter(xp.where(xp.arange(num_tasks, dtype=np.int32) == index, 0.0, -np.inf))


def encode_delimiters(
    prompt: Prompt, structure: TextStructure, vocabulary: Vocabulary, default: int | None
) -> list[int]:
    """The token after each demonstration."""
    if default is None and prompt.demonstrations:
        raise ValueError(
            "This language has no delimiter to join demonstrations with. Wrap its tasks in "
            "lt.Delimited, or name an existing token with Language(delimiter=...)."
        )
    ids = []
    for index, given in enumerate(prompt.delimiters):
        try:
            tokens = vocabulary.encode_part(given)
        except ValueError as error:
            raise ValueError(f"In delimiter {index}: {error}") from None
        if len(tokens) != 1:
            raise ValueError(f"Delimiter {index} must be one token, but has {len(tokens)}.")
        if structure.delimiter is not None and not structure.is_delimiter(tokens[0]):
            own = vocabulary[structure.delimiter : structure.delimiter + structure.kinds]
            raise ValueError(
                f"Delimiter {index} is {vocabulary[tokens[0]]!r}, but the tasks are reset by "
                f"{' or '.join(map(repr, own))}. Delimited(kinds=...) adds more."
            )
        ids.append(int(tokens[0]))
    # `default` is None only if there are no demonstrations, and the list is then empty.
    return ids or [default or 0] * len(prompt.demonstrations)


def encode_demonstrations(
    prompt: Prompt, vocabulary: Vocabulary
) -> list[list[Int[np.ndarray, " time"] | None]]:
    """The tokens of each part of each demonstration, with None for a hidden step."""
    encoded = []
    for index, parts in enumerate(prompt.demonstrations):
        try:
            encoded.append([None if x is None else vocabulary.encode_part(x) for x in parts])
        except ValueError as error:
            raise ValueError(f"In demonstration {index}: {error}") from None
    return encoded


def read(
    text: Text, tasks: AbstractTasks, vocabulary: Vocabulary, delimiter: int | None
) -> Tokens | Ragged:
    """Checked ids, from any form of text. A ragged list is not padded yet."""
    text = text.tokens if isinstance(text, Sample | StateSample) else text
    return vocabulary.read(text, lambda prompt: join(prompt, tasks, vocabulary, delimiter))


def join(
    prompt: Prompt, tasks: AbstractTasks, vocabulary: Vocabulary, delimiter: int | None
) -> Int[np.ndarray, " time"]:
    """`x1 y1 ; ... ; xm ym ; query`, as in Section 6 of Jiao et al. (2026)."""
    structure, pieces = tasks.text_structure(), []
    adjoins = structure.adjoins and delimiter is None and not prompt.delimiters
    ends = [] if adjoins else encode_delimiters(prompt, structure, vocabulary, delimiter)
    for index, parts in enumerate(encode_demonstrations(prompt, vocabulary)):
        shown = tuple(j for j, step in enumerate(parts[1:]) if step is not None)
        if len(shown) < len(parts) - 1 and shown != structure.shown_steps:
            raise ValueError(
                f"Demonstration {index} hides a step that this language shows. "
                "lt.paths.World sums hidden steps out."
            )
        pieces += [part for part in parts if part is not None]
        pieces.append(np.array(ends[index : index + 1], np.int32))
    pieces.append(vocabulary.encode_part(prompt.query))
    return np.asarray(as_tokens(np.concatenate(pieces), len(vocabulary)))
