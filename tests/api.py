"""The public names, and the classes that they lead to."""

import ast
import functools
import inspect
import itertools
import re
import sys
from types import ModuleType
from typing import Any, NamedTuple

import lmtheory as lt
from lmtheory._reader.operations import Forecast
from lmtheory.classification._items import JointLaw
from lmtheory.markov._chain import Chain
from lmtheory.nn._models.layers import Attention, Block
from lmtheory.regression._decision_tree import DecisionTree

NAMESPACES = (
    "extend",
    "zoo",
    "paths",
    "nn",
    "regression",
    "classification",
    "markov",
    "theory",
    "pretrained",
    "experiments",
    "plot",
    "testing",
)
MODULES = {"lt": lt} | {f"lt.{name}": getattr(lt, name) for name in NAMESPACES}

_RECEIVED = Attention, Block, Chain
"""Beside the named tuples, the results that users do not make themselves."""


_UNNAMED = Forecast, JointLaw, DecisionTree
"""Results that no annotation names, as their class depends on the process."""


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


def results() -> list[str]:
    """Where the classes are that public functions return, or that those hold, unless exported."""
    reached = [*_public(), *_UNNAMED]
    for thing in reached:
        parts = members(thing).values() if inspect.isclass(thing) else [(thing, _definition(thing))]
        for owner, node, *_ in parts:
            for name in re.findall(r"\w+", _annotation(node)):
                cls = getattr(sys.modules[owner.__module__], name, None)
                internal = name == "Vocabulary" or name.startswith("Abstract")
                if inspect.isclass(cls) and _is_ours(cls) and not internal and cls not in reached:
                    reached.append(cls)
    return sorted(f"{x.__module__}.{x.__name__}" for x in reached if x not in _public())


@functools.cache
def _public() -> list[Any]:
    return [x for module in MODULES.values() for x in exported(module).values() if callable(x)]


def _is_result(thing: Any) -> bool:
    return inspect.isclass(thing) and (issubclass(thing, tuple) or thing in _RECEIVED)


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


def public_things():
    return {
        f"{prefix}.{name}": thing
        for prefix, module in MODULES.items()
        for name, thing in exported(module).items()
    }
