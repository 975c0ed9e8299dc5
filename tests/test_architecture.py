"""The package's import graph, including imports inside functions and those for type checking."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import hf_rope_ext

ROOT = Path(hf_rope_ext.__file__).parent
MODULES = {path.relative_to(ROOT).with_suffix("").parts: path for path in ROOT.rglob("*.py")}


def get_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, *parts in (name.split(".") for name in names):
            if package == "hf_rope_ext":
                candidates = [*parts], [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
                yield next(module for module in map(tuple, candidates) if module in MODULES)


IMPORTS = {module: set(get_imports(path)) for module, path in MODULES.items()}


@pytest.mark.parametrize("depth", [1, None], ids=["directories", "files"])
def test_no_import_cycles(depth):
    graph = {}
    for module, imports in IMPORTS.items():
        graph.setdefault(module[:depth], set()).update({each[:depth] for each in imports} - {module[:depth]})
    assert sum(map(len, graph.values())) > 100
    TopologicalSorter(graph).prepare()


def test_core_imports_no_method():
    core = {"utils", "settings", "config", "rotary", "quantization", "attention", "sparse_prefill", "cache"}
    core |= {"modeling", "generation", "prefix_cache", "integrations"}
    importers = {module[0] for module, imports in IMPORTS.items() if any(each[0] == "methods" for each in imports)}
    assert "methods" in importers and not importers & core
