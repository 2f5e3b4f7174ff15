"""A real prompt, with the tasks that it might be about."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import numpy as np

from .._arguments.containers import labels_of
from .._arguments.tables import as_array, normalized
from .._text.documents import check_keys, number, read_document, show
from .._text.labelled import by_name
from .._text.names import as_names, canonical
from ._files import load_demonstrations

Demonstration = str | Sequence[str] | Mapping[str, str]

EXAMPLES = {"einstein": Path(__file__).with_name("einstein.toml")}


@final
@dataclass(frozen=True)
class Spec:
    """Tasks, demonstrations and a query. Accents are composed, and the text is otherwise kept.

    Chat templates differ, and these rules keep their scores comparable.

    - If a template has no system role, as Gemma's, or moves that message to the last turn, as
      Mistral's, the header opens the first turn.
    - If it writes the last reply in its own way, as Qwen3's does with a thinking block, each reply
      is written as the last one, under both scorings. Whole scoring then takes a pass for each
      pair.
    - If it writes today's date, as Llama 3.2's does, the date is 26 July 2024.

    Attributes:
        tasks: From each task's name to its header, which usually ends with a newline.
        demonstrations: Each is a text, or a pair `{"input": x, "output": y}`, or for a chain of
            thought a list `[x, y1, ..., yL]`. A newline is added to each.
        query: The text whose continuation is wanted.
        prior: The tasks' probabilities, by name or in order. Uniform by default.
        answers: Continuations of the query, each with its own leading space. Chat drops it.
        pool: Further demonstrations to choose from.
        template: How to write a pair, such as "Review: {input}\\nSentiment: {output}". The query
            is then an input, and each answer an output. By default a space joins a pair.
        chat: Whether to use the model's chat template. A header is then the system message, inputs
            and the query are the user's turns, and outputs and answers the assistant's.
        chat_options: Variables for that template, such as `{"enable_thinking": False}`. A name that
            the template does not contain is an error.
    """

    tasks: Mapping[str, str]
    demonstrations: Sequence[Demonstration] = ()
    query: str = ""
    prior: Mapping[str, float] | Sequence[float] | None = None
    answers: Sequence[str] = ()
    pool: Sequence[Demonstration] = ()
    template: str | None = None
    chat: bool = False
    chat_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.tasks, Mapping) or not self.tasks:
            raise TypeError("tasks must be a table from each task's name to its header text.")
        names = as_names(list(self.tasks), "tasks", spaces=True)
        headers = [_text(header, f"tasks.{name}") for name, header in self.tasks.items()]
        checked = {
            "tasks": dict(zip(names, headers, strict=True)),
            "demonstrations": _demonstrations(self.demonstrations, "demonstrations"),
            "query": _text(self.query, "query"),
            "prior": _prior(self.prior, names),
            "answers": tuple(_filled(*item) for item in _items(self.answers, "answers")),
            "pool": _demonstrations(self.pool, "pool"),
            "template": _template(self.template),
            "chat_options": _chat_options(self.chat_options, self.chat),
        }
        if not isinstance(self.chat, bool):
            raise TypeError(f"chat must be true or false, but is {show(self.chat)}.")
        if len({_form(x) for x in checked["demonstrations"]}) > 1:
            raise ValueError(
                "demonstrations must all be texts, all be pairs, or all be lists with the same "
                "number of steps."
            )
        forms = {_form(x) for x in (*checked["demonstrations"], *checked["pool"])}
        for needs, reason in (
            (self.chat, "chat is on"),
            (self.template, "there is a template"),
            ("pair" in forms, "one is a pair"),
        ):
            if needs and forms - {"pair"}:
                raise ValueError(
                    f"As {reason}, the demonstrations and the pool must all be pairs, each with an "
                    '"input" and an "output".'
                )
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Spec":
        """From a TOML or JSON file with these keys, of up to 16 MiB. "einstein" is built in.

        In the file, `demonstrations` and `pool` may each be a table of a `file`, beside this one,
        and the `input` and `output` of `load_demonstrations`.

        Args:
            path: The file.

        Returns:
            The spec.
        """
        path = (
            EXAMPLES.get(path, path) if isinstance(path, str) and not Path(path).is_file() else path
        )
        source = Path(path).expanduser()

        def build(node: Any) -> Spec:
            keys = [field.name for field in dataclasses.fields(cls)]
            # In TOML, a key that is written below [tasks] belongs to that table.
            if isinstance(node, dict) and isinstance(node.get("tasks"), dict):
                for key in (key for key in keys if key in node["tasks"] and key not in node):
                    if key == "query" or not isinstance(node["tasks"][key], str):
                        raise ValueError(f"{key} is inside [tasks]. Move it above that line.")
            check_keys(node, "", keys, required=["tasks", "query"])
            for key in ("demonstrations", "pool"):
                if isinstance(node.get(key), dict):
                    node[key] = _from_file(node[key], key, source.parent)
            return cls(**node)

        return read_document(source, build)

    @property
    def steps(self) -> int:
        """The number of steps in each demonstration, or 0 if they are texts or pairs."""
        return max((len(x) - 1 for x in self.demonstrations if isinstance(x, tuple)), default=0)


def _form(demonstration: Demonstration) -> str | int:
    if isinstance(demonstration, Mapping):
        return "pair"
    return "text" if isinstance(demonstration, str) else len(demonstration)


def _from_file(node: dict[str, Any], key: str, folder: Path) -> Sequence[Demonstration]:
    check_keys(node, key, ["file", "input", "output"], required=["file"])
    _text(node["file"], f"{key}.file")  # Only to check it: a file's name keeps its accents apart.
    file = folder / Path(node["file"]).expanduser()
    if not file.is_file():
        raise ValueError(f"{key}.file is {file}, and there is no such file.")
    return load_demonstrations(file, node.get("input"), node.get("output"))


def _template(template: Any) -> str | None:
    if template is None:
        return None
    template = _text(template, "template")
    if re.findall(r"\{(input|output)\}", template) != ["input", "output"]:
        raise ValueError(
            f"template must hold {{input}} and then {{output}}, once each, but is {show(template)}."
        )
    return template


def _chat_options(options: Any, chat: bool) -> dict[str, Any]:
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise TypeError(f"chat_options must be a table of names and values, not {show(options)}.")
    if options and not chat:
        raise ValueError("chat_options are for the chat template, so they need chat to be true.")
    return dict(options)


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{key} must be text in quotes, but is {show(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{key} holds half of a surrogate pair, which is not text.") from None
    return canonical(str(value))


def _filled(value: Any, key: str) -> str:
    if not (text := _text(value, key)):
        raise ValueError(f"{key} is empty, so there is nothing to score.")
    return text


def _items(values: Any, key: str) -> list[tuple[Any, str]]:
    if not isinstance(values, list | tuple | np.ndarray):
        raise TypeError(f"{key} must be a list, but is {show(values)}.")
    return [(value, f"{key}[{index}]") for index, value in enumerate(values)]


def _demonstrations(values: Any, key: str) -> tuple[Demonstration, ...]:
    def one(value: Any, key: str) -> Demonstration:
        if isinstance(value, Mapping):
            check_keys(dict(value), key, ["input", "output"], required=["input", "output"])
            return {x: _filled(value[x], f"{key}.{x}") for x in ("input", "output")}
        if not isinstance(value, list | tuple):
            return _filled(value, key)
        if len(value) < 2:
            raise ValueError(f"{key} must be a text, or a list of an input and its steps.")
        first, *steps = _items(value, key)
        return _text(*first), *(_filled(*step) for step in steps)

    return tuple(one(*item) for item in _items(values, key))


def _prior(prior: Any, names: tuple[str, ...]) -> tuple[float, ...] | None:
    if prior is None:
        return None
    if isinstance(prior, Mapping):
        named = {canonical(str(name)): value for name, value in prior.items()}
        check_keys(named, "prior", names, required=names)
        items = [(named[name], f"prior.{name}") for name in names]
    else:
        if labels_of(prior) is not None:
            prior = by_name(prior, names, len(names), "task", "prior")
        listed = prior if isinstance(prior, list | tuple) else as_array(prior, "prior").tolist()
        items = _items(listed, "prior")
    if len(items) != len(names):
        raise ValueError(f"prior has {len(items)} entries for {len(names)} tasks.")
    probs = np.array([number(*item) for item in items])
    return tuple(normalized(probs, "prior", labels=[names]).tolist())
