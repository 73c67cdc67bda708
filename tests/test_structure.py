"""Rules on the package's source that import-linter does not check."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import moeedge

# Each of these means one thing, which several back ends or the store hold in a form of their own.
SHARED_NAMES = {"Kernel", "Matrix", "Recorder", "Routing", "Rows", "Table"}


def test_no_modules_import_each_other():
    graph = grimp.build_graph("moeedge", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_unrelated_classes_have_different_names():
    homes = defaultdict(list)
    for path in Path(moeedge.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(path)
    assert {name for name, paths in homes.items() if len(paths) > 1} == SHARED_NAMES
