"""Each layer imports only from the layers before it."""

import ast
from pathlib import Path

import lmtheory

LAYERS = [
    ["_numerics", "_storage"],
    ["_text"],
    ["_tasks"],
    ["_inference"],
    ["paths", "markov", "nn"],
    ["zoo", "pretrained"],
    ["theory"],
    ["_io", "plot"],
    ["experiments"],
    ["_cli"],
]
RANK = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}


def test_imports_follow_the_layers():
    edges = set()
    root = Path(lmtheory.__file__).parent
    for path in root.glob("*/**/*.py"):
        parts = path.relative_to(root).parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                edges |= {(parts[0], name.split(".")[0]) for name in names}
    assert ("_inference", "_tasks") in edges
    assert [(a, b) for a, b in edges if RANK[a] <= RANK[b]] == []
