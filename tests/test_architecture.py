import inspect
from graphlib import TopologicalSorter

import grimp
import pytest

import ensembler
from ensembler import extend


def test_import_graph_has_no_cycle():
    graph = grimp.build_graph("ensembler", "ensembler_plugins", cache_dir=None)  # It includes type-only imports.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


@pytest.mark.parametrize("module", [ensembler, extend])
def test_public_names_resolve(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_public_names_are_not_submodules():
    """A submodule resolves only if something else has imported it, so it would fail in a new process."""
    module_names = [getattr(value, "__name__", "") for _, value in inspect.getmembers(extend, inspect.ismodule)]
    assert [name for name in module_names if name.startswith("ensembler")] == []
