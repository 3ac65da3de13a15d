"""The package keeps its shape."""

from collections import Counter
from graphlib import TopologicalSorter

import grimp
from conftest import ROOT


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("simstudy", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_no_folder_is_crowded():
    paths = (path for top in ("simstudy", "tests") for path in (ROOT / top).rglob("[!_]*.py"))
    files = Counter(path.parent for path in paths)
    assert {folder for folder, count in files.items() if count > 16} == set()
