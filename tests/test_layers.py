"""Each layer imports only from the layers before it, and only what they offer."""

import ast
import collections
import graphlib
from pathlib import Path

import lmtheory

LAYERS = [
    ["_forking"],
    ["_numerics"],
    ["_arguments"],
    ["_storage", "_execution"],
    ["_text"],
    ["_interface"],
    ["_solvers"],
    ["_reader"],
    ["extend"],
    ["_tasks"],
    ["_language"],
    ["_predictors", "_statistics", "testing"],
    ["_searches", "_evaluation"],
    ["paths", "markov", "nn"],
    ["zoo", "pretrained", "regression"],
    ["theory"],
    ["_io", "_drawing"],
    ["experiments"],
    ["plot"],
    ["_cli"],
]
RANK = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
ROOT = Path(lmtheory.__file__).parent
TREES = {
    path.relative_to(ROOT).with_suffix("").parts: ast.parse(path.read_text("utf-8"))
    for path in ROOT.glob("**/*.py")
    if path.parent != ROOT or not path.name.startswith("__")
}


def imports():
    """Each importing module, the module that it imports, and the name that it takes, if any."""
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            assert "lmtheory" not in ast.unparse(node) or not isinstance(
                node, ast.Import | ast.ImportFrom
            ), f"{module} must use relative imports."
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
                for name in (alias.name for alias in node.names):
                    places = (*base, name), (*base, name, "__init__"), base, (*base, "__init__")
                    target = next((place for place in places if place in TREES), None)
                    if target is not None:  # Else it is `__version__`.
                        yield module, target, "" if target in places[:2] else name


IMPORTS = list(imports())


def test_imports_follow_the_layers():
    edges = {(a[0], b[0]) for a, b, _ in IMPORTS if a[0] != b[0]}
    assert ("_language", "_tasks") in edges
    assert [(a, b) for a, b in edges if RANK[a] <= RANK[b]] == []


def test_no_files_import_each_other():
    graph = graphlib.TopologicalSorter()
    for module, target, _ in IMPORTS:
        graph.add(module, target)
    assert len(list(graph.static_order())) > 100  # It raises at a cycle, and names the files.


def test_no_private_name_is_imported():
    assert [(a, name) for a, _, name in IMPORTS if name.startswith("_")] == []


def test_a_name_means_one_class():
    classes = collections.Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    twice = {name for name, times in classes.items() if times > 1 and name[0] != "_"}
    assert twice == {"Mixture", "Transformer"}  # `lt.regression` has its own of each.
