"""Write `reference.md` from the docstrings: python docs/build_reference.py"""

import ast
import functools
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import lmtheory as lt

PAGE = Path(__file__).with_name("reference.md")
NAMESPACES = (
    "zoo",
    "paths",
    "nn",
    "regression",
    "markov",
    "theory",
    "pretrained",
    "experiments",
    "plot",
    "testing",
)
MODULES = {"lt": lt} | {f"lt.{name}": getattr(lt, name) for name in NAMESPACES}

_PREFACE = """# API reference

Made from the docstrings by `python docs/build_reference.py`, with `import lmtheory as lt`. What is
not listed here is private. An array is shown by its kind and axes, as in `Float[*batch task]`.
`Columns` is a table: a dict of NumPy arrays of one length.
"""
_FROM_FIELDS = lt.Logs, lt.TextStructure, lt.nn.FeedForward, lt.pretrained.Spec
"""The dataclasses that users make with the generated constructor."""
_RECEIVED = lt.nn.Attention, lt.nn.Block, lt.markov.Chain
"""Beside the named tuples, the results that users do not make themselves."""


class Member(NamedTuple):
    owner: type
    node: ast.FunctionDef | ast.AnnAssign
    doc: str


def exported(module: ModuleType) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: x for name, x in found.items() if not isinstance(x, ModuleType)}


def members(cls: type) -> dict[str, Member]:
    """The public fields, properties and methods that the package gives a class."""
    found = {}
    for owner in filter(_is_ours, reversed(cls.__mro__)):
        for node, after in itertools.pairwise([*_definition(owner).body, None]):
            if isinstance(node, ast.FunctionDef):
                name, doc = node.name, ast.get_docstring(node) or ""
            elif isinstance(node, ast.AnnAssign):
                name = ast.unparse(node.target)
                doc = inspect.cleandoc(after.value.value) if isinstance(after, ast.Expr) else ""
            else:
                continue
            builds_a_result = _is_result(cls) and _has(node, "classmethod", "staticmethod")
            public = name == "__call__" or not (name.startswith("_") or builds_a_result)
            if public and (doc or name not in found):
                found[name] = Member(owner, node, doc)
    return found


def unexported() -> dict[str, type]:
    """The classes that public functions return, or that those hold, but that are not exported."""
    reached = list(_public())
    for thing in reached:
        parts = members(thing).values() if inspect.isclass(thing) else [(thing, _definition(thing))]
        for owner, node, *_ in parts:
            for name in re.findall(r"\w+", _annotation(node)):
                cls = getattr(sys.modules[owner.__module__], name, None)
                internal = name == "Vocabulary" or name.startswith("Abstract")
                if inspect.isclass(cls) and _is_ours(cls) and not internal and cls not in reached:
                    reached.append(cls)
    return dict(sorted((cls.__name__, cls) for cls in reached if cls not in _public()))


def arguments(thing: Any) -> str:
    """With defaults and without types. Empty for a class that users only receive or subclass."""
    if inspect.isclass(thing):
        if _is_result(thing) or thing is lt.theory.Draw or issubclass(thing, Exception):
            return ""
        if thing not in _FROM_FIELDS and "__init__" not in map(_name, _definition(thing).body):
            return ""
        thing = thing.__init__
    parameters = inspect.signature(thing).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return re.sub(r"<class '([\w.]+)'>", r"\1", str(inspect.Signature(bare)))


def usage(cls: type, name: str) -> str:
    """A member's name, and for a method its arguments."""
    node = members(cls)[name].node
    is_method = isinstance(node, ast.FunctionDef) and not _has(node, "property", "cached_property")
    return name + arguments(getattr(cls, name)) if is_method else name


def page() -> str:
    links = [f"[`{name}`](#{name.replace('.', '')})" for name in MODULES]
    parts = [_PREFACE, ", ".join(links)]
    for prefix, module in MODULES.items():
        parts += [f"## {prefix}", "" if module is lt else _markdown(inspect.getdoc(module))]
        for name, thing in exported(module).items():
            parts += _entry(f"{prefix}.{name}", thing)
    return "\n\n".join(part.strip("\n") for part in parts if part) + "\n"


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### {name}"
    if not callable(thing):
        yield f"`{thing!r}`"
        return
    node, is_class = _definition(thing), inspect.isclass(thing)
    if arguments(thing):
        yield f"`{node.name}{arguments(thing)}`{'' if is_class else _gives(node)}"
    yield _markdown(ast.get_docstring(node) or "")
    if not is_class:
        return
    bases = [base for base in thing.__mro__[1:] if base in _public()]
    inherited = {member for base in bases for member in members(base)}
    items = [
        f"`{usage(thing, member)}`{_gives(node)}{'. ' if doc else ''}{_markdown(doc)}"
        for member, (_, node, doc) in members(thing).items()
        if member not in inherited
    ]
    if items:
        yield f"Members{''.join(f', beside those of `{base.__name__}`' for base in bases)}:"
        yield "\n".join("- " + textwrap.indent(item, "  ").lstrip() for item in items)


def _gives(node: ast.FunctionDef | ast.AnnAssign) -> str:
    """The type of a field or of what a function returns, with a link if it is a result."""
    text = re.sub(r"eqx\.AbstractVar\[(.*)\]", r"\1", _annotation(node))
    text = re.sub(r"\[[\w.]+, ' ?(.*?)'\]", r"[\1]", text).replace("'", "").replace("[]", "")
    if text in ("Any", "None", "Vocabulary") or "AbstractListed" in text:
        return ""
    links = [_anchors()[name] for name in re.findall(r"\w+", text) if name in _anchors()]
    return f" → [`{text}`](#{links[0]})" if links else f" → `{text}`"


def _markdown(doc: str) -> str:
    """Google's sections become lists, and mathematics is not read as emphasis or as tags."""
    doc = re.sub(r"(?m)(?<=:\n\n)(?:(?: {4}.*)?(?:\n|\Z))+", _fenced, doc)
    pieces = re.split(r"(`[^`]*`)", doc)
    pieces[::2] = [re.sub(r"(\*|~|<(?=\w))", r"\\\1", piece) for piece in pieces[::2]]

    def section(match: re.Match) -> str:
        title, body = match[1], textwrap.dedent(match[2])
        if title != "Returns":
            body = re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"{title.replace('Args', 'Arguments')}:\n\n" + body.replace("\n    ", "\n  ")

    pattern = r"^(Args|Returns|Raises|Attributes):\n((?:(?: +.*)?(?:\n|\Z))+)"
    return re.sub(pattern, section, "".join(pieces), flags=re.MULTILINE)


def _fenced(example: re.Match) -> str:
    return f"```py\n{textwrap.dedent(example[0]).strip()}\n```\n" if example[0].strip() else ""


@functools.cache
def _public() -> list[Any]:
    return [x for module in MODULES.values() for x in exported(module).values() if callable(x)]


def _is_result(thing: Any) -> bool:
    return inspect.isclass(thing) and (issubclass(thing, tuple) or thing in _RECEIVED)


@functools.cache
def _anchors() -> dict[str, str]:
    return {
        name: f"{prefix}{name}".replace(".", "").lower()
        for prefix, module in MODULES.items()
        for name, thing in exported(module).items()
        if _is_result(thing)
    }


@functools.cache
def _definition(thing: Any) -> Any:
    source = inspect.getsource(sys.modules[thing.__module__])
    return next(node for node in ast.parse(source).body if _name(node) == thing.__name__)


def _annotation(node: Any) -> str:
    return ast.unparse(node.returns if isinstance(node, ast.FunctionDef) else node.annotation)


def _has(node: ast.stmt, *decorators: str) -> bool:
    found = [ast.unparse(x).split(".")[-1] for x in getattr(node, "decorator_list", [])]
    return any(name in found for name in decorators)


def _name(node: ast.stmt) -> str | None:
    return getattr(node, "name", None)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("lmtheory")


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
