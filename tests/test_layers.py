"""Each layer imports only from the layers before it, and only what they offer."""

import ast
import collections
import graphlib
import inspect
from pathlib import Path

import lmtheory

from . import api

LAYERS = [
    ["_forking", "_interrupts"],
    ["_numerics"],
    ["_arguments"],
    ["_storage", "_execution"],
    ["_text"],
    ["_interface", "_sweeps"],
    ["_solvers"],
    ["_reader"],
    ["extend"],
    ["_tasks"],
    ["_language"],
    ["_grammars", "_predictors", "_statistics", "testing"],
    ["_searches", "_evaluation"],
    ["_fitting", "paths", "markov", "nn"],
    ["_points"],
    ["zoo", "pretrained", "regression", "classification"],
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


ON_THE_INTERFACE = [
    module
    for module in TREES
    if module[0] == "_tasks"
    or module in [("regression", x) for x in ("_prior", "_priors", "_tasks", "_trees", "_points")]
    or module in [("classification", x) for x in ("_priors", "_items", "_repeats", "_bursts")]
    or module in [("classification", "_sampling"), ("regression", "_decision_tree")]
    or module in [("paths", "_tasks"), ("paths", "_ending")]
]
"""The built-in families, and the priors over points."""


def test_families_and_priors_use_the_public_interface_alone():
    public = {*lmtheory.extend.__all__, "AbstractTasks", "AbstractWrappedTasks", "TextStructure"}
    # Arithmetic and checks of arguments, which know nothing of a process or a reader.
    helpers = {"_numerics", "_arguments", "_text"}
    assert all(RANK[package] < RANK["_interface"] for package in helpers)
    used = [(a, b, name) for a, b, name in IMPORTS if a in ON_THE_INTERFACE and a[0] != b[0]]
    assert {"HMMSolver", "AbstractRowsSolver", "Reader"} <= {name for _, _, name in used}
    public.add("ImpossibleEvidence")
    public.add("compiled")  # `eqx.filter_jit`, with a limit on the programs that a process keeps.
    allowed = {*helpers, "_tasks"}  # A family may be made of others.
    assert [x for x in used if x[1][0] not in allowed and x[2] not in public] == []


def test_the_interface_has_no_private_hook():
    def private(cls):
        return {
            name
            for name, x in vars(cls).items()
            if name[0] == "_" != name[1] and name != "_abc_impl"
        }

    def below(cls):
        return [y for x in cls.__subclasses__() for y in (x, *below(x))]

    lmtheory.load  # noqa: B018  It imports every family.
    extend = lmtheory.extend
    bases = (
        extend.AbstractProcess,
        lmtheory.AbstractTasks,
        extend.Solver,
        extend.AbstractRowsSolver,
        extend.Reader,
    )
    for base in bases:
        own = {
            name
            for cls in base.__mro__
            if cls.__module__.startswith("lmtheory._")
            for name in private(cls)
        }
        hooks = {
            name
            for name in own
            if callable(getattr(base, name)) or isinstance(getattr(base, name), property)
        }
        assert len(below(base)) >= 2
        assert [(cls, private(cls) & hooks) for cls in below(base) if private(cls) & hooks] == []


def test_no_exported_class_has_a_private_abstract_method():
    classes = [x for x in api.public_things().values() if inspect.isabstract(x)]
    assert len(classes) >= 5
    assert [(x, name) for x in classes for name in x.__abstractmethods__ if name[0] == "_"] == []


def test_a_name_means_one_class():
    classes = collections.Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    twice = {name for name, times in classes.items() if times > 1 and name[0] != "_"}
    assert twice == {"Mixture", "Pool", "Transformer"}  # `lt.regression` has its own of each.
