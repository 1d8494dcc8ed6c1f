import gc
import os
from pathlib import Path

import numpy as np
import pytest

from ensembler.cache.directory import get_cache_directory
from zoo_samples import get_single_embedding, run_embed, write_class_directories

MAPS = Path("/proc/self/maps")


@pytest.mark.skipif(not MAPS.exists(), reason="needs the process's list of memory mappings")
@pytest.mark.parametrize("limit", ["20", "1e-6", "0"])
def test_cache_never_renames_or_deletes_mapped_file(limit, monkeypatch):
    """Windows refuses both operations."""
    mapped_paths = []

    def wrap_operation(operation):
        def record_mapped_paths(*paths, **options):
            mapped_paths.extend(path for path in paths if f"/{Path(path).name}\n" in MAPS.read_text())
            return operation(*paths, **options)

        return record_mapped_paths

    monkeypatch.setenv("ENSEMBLER_CACHE_GB", limit)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))
    get_single_embedding(run_embed(write_class_directories()))
    for path in get_cache_directory("embeddings").glob("*.npy"):
        np.save(path, np.zeros(3))  # An entry of the wrong shape is mapped to be checked, and then replaced.
    get_single_embedding(run_embed("pets"))
    gc.collect()
    features = run_embed("pets", views={"size": 4})["pixels_4x4"]  # It outlives its `Embeddings`.
    gc.collect()
    get_single_embedding(run_embed("pets", views={"size": 5}))
    del features
    assert mapped_paths == []
