import gc
import shutil
import subprocess
import sys
import weakref
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import ensembler
from ensembler.cache import resumable_array
from ensembler.cache.directory import get_cache_directory, get_cache_usage
from ensembler.cli import main
from ensembler.errors import InputError, OutputError, RecipeError
from ensembler.runtime import subprocesses
from ensembler.vision import image_batches
from ensembler.vision.networks import compilation
from zoo_samples import (
    BUILT_SIZES,
    Pixels,
    build_small_model,
    find_noise_seeds,
    get_single_embedding,
    make_noise_image,
    run_embed,
    save_image,
    set_value,
    write_class_directories,
)


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths of the images that are decoded for embedding."""
    paths, decode = [], image_batches.decode_image
    monkeypatch.setattr(image_batches, "decode_image", lambda path, *args: paths.append(path) or decode(path, *args))
    BUILT_SIZES.clear()
    return paths


def test_embed_preserves_row_order_and_decodes_each_image_once(decoded_paths):
    embeddings = run_embed(write_class_directories(count=37), views={"size": [4, 8], "flip": [False, True]})
    assert find_noise_seeds(embeddings["pixels_8x8"]) == list(range(37))
    assert len(decoded_paths) == 37
    assert sorted(BUILT_SIZES) == [(4, 4), (8, 8)]


def test_embed_in_subprocesses_preserves_pixels_and_row_order(monkeypatch, decoded_paths):
    monkeypatch.setattr(subprocesses, "MIN_SUBPROCESS_CPUS", 0)
    monkeypatch.setattr(subprocesses, "MIN_SUBPROCESS_ITEMS", 0)
    embeddings = run_embed(write_class_directories(count=37), views={"size": 8})
    assert find_noise_seeds(embeddings["pixels_8x8"]) == list(range(37))
    assert not decoded_paths


def test_embed_in_mixed_precision_approximates_float32_with_own_cache_entry():
    directory = write_class_directories()
    full, mixed = (
        get_single_embedding(run_embed(directory, backbones={"use": "tiny", "mixed_precision": is_mixed}))
        for is_mixed in (False, True)
    )
    assert 0 < np.abs(mixed - full).max() < 0.03 * np.abs(full).max()


def test_embed_frees_networks_between_chunks(monkeypatch, request):
    live_networks, counts, build_network = weakref.WeakSet(), [], compilation.build_network

    def build_and_count(*args):
        live_networks.add(model := build_network(*args))
        counts.append(len(live_networks))
        return model

    monkeypatch.setattr(compilation, "build_network", build_and_count)
    gc.disable()  # The command rarely runs the garbage collector.
    request.addfinalizer(gc.enable)
    run_embed(write_class_directories(), views={"size": list(range(4, 14))})
    assert counts == [1, 2, 3, 4, 1, 2, 3, 4, 1, 2]


def test_cache_is_keyed_by_content_and_view(decoded_paths):
    run_embed(write_class_directories(), views={"size": [4, 8]})
    BUILT_SIZES.clear()
    run_embed(shutil.move("pets", "moved"), backbones={"use": "pixels", "label": "renamed"}, views={"size": [8, 4]})
    assert not BUILT_SIZES
    run_embed("moved", views={"size": [4, 6, 8]})
    assert BUILT_SIZES == [(6, 6)]


def test_cache_misses_after_image_or_filter_change():
    first = get_single_embedding(run_embed(write_class_directories(), views={"size": 5}))
    assert not np.array_equal(get_single_embedding(run_embed("pets", views={"size": 5, "resample": "nearest"})), first)
    save_image("pets/cat/01.png", make_noise_image(9))
    changed = (get_single_embedding(run_embed("pets", views={"size": 5})) != first).any(axis=1)
    assert changed.tolist() == [False, True, False, False]


@pytest.mark.usefixtures("use_cpu_device")
def test_embed_resumes_from_last_batch(decoded_paths):
    finished_batches = count()

    def interrupt_run(event):
        if event.stage == "embedding" and next(finished_batches) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_embed(write_class_directories(count=50), progress=interrupt_run)
    (partial_file,) = get_cache_directory("embeddings").glob("*.part")
    with partial_file.open("ab") as file:
        file.write(b"half of a row")
    decoded_paths.clear()
    assert find_noise_seeds(get_single_embedding(run_embed("pets"))) == list(range(50))
    assert len(decoded_paths) == 18


def test_cache_recomputes_truncated_entry():
    run_embed(write_class_directories())
    (entry,) = get_cache_directory("embeddings").glob("*.npy")
    entry.write_bytes(entry.read_bytes()[:-8])
    assert find_noise_seeds(get_single_embedding(run_embed("pets"))) == [0, 1, 2, 3]


def test_cache_entry_accepts_repeated_writes():
    entry, rows = resumable_array.VisionCache().get_entry("key", 4), np.arange(8.0).reshape(4, 2)
    for start in (0, 0, 2, 2):
        entry.write_rows(start, rows[start : start + 2])
    np.testing.assert_array_equal(entry.read_array(), rows)


def test_cache_limit_evicts_only_unused_entries(monkeypatch):
    monkeypatch.setenv("ENSEMBLER_CACHE_GB", "1e-6")
    run_embed(write_class_directories(), views={"size": 6})
    gc.collect()
    in_use = [run_embed("pets", views={"size": size}) for size in (7, 8)]
    assert [get_single_embedding(embeddings).shape for embeddings in in_use] == [(4, 147), (4, 192)]
    (validation_record,) = get_cache_directory("embeddings").glob("*.mark")
    assert get_cache_usage("embeddings") == (
        2,
        2 * 128 + 16 * (147 + 192) + validation_record.stat().st_size,
        1000,
    )
    main(["cache", "clear"])
    assert get_cache_usage("embeddings")[:2] == (0, 0)


def test_cache_limit_of_zero_stores_nothing(monkeypatch):
    monkeypatch.setenv("ENSEMBLER_CACHE_GB", "0")
    assert find_noise_seeds(get_single_embedding(run_embed(write_class_directories()))) == [0, 1, 2, 3]
    assert not get_cache_directory("embeddings").exists()


def test_embed_reports_plan_first_and_prints_nothing(capsys):
    events = []
    run_embed(
        write_class_directories(),
        views={"size": [100, 200], "flip": True},
        backbones=build_small_model(),
        progress=events.append,
    )
    stages = [event.plan or event.stage for event in events]
    cache_directory = get_cache_directory("embeddings")
    plan = f"2 candidates of 4 images: 2 to compute, 0 in the cache. Disk space needed: 0.1 MB in {cache_directory}."
    assert stages.index(plan) < stages.index("embedding")
    assert events[-1].done == events[-1].total > 0
    assert capsys.readouterr() == ("", "")


def test_embed_checks_disk_space_before_decoding(decoded_paths, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OutputError, match="need .* on the disk of .*out"):
        run_embed(write_class_directories(), out="out")
    assert not decoded_paths


def test_embed_rejects_unknown_layer_before_decoding(decoded_paths):
    with pytest.raises(RecipeError, match="pixels has no layer 'flot'. Did you mean 'flat'"):
        run_embed(
            write_class_directories(), backbones=["pixels", {"use": "pixels", "layer": "flot", "views": {"size": 50}}]
        )
    assert not decoded_paths


def test_embed_rejects_non_finite_features():
    model = build_small_model()
    set_value(model.get_layer("second").bias, [np.nan] * 6)
    with pytest.raises(InputError, match="small_8x8 returned NaN or infinite features for .*00.png"):
        run_embed(write_class_directories(), backbones=model, views={"size": 8})


def test_cached_embed_and_ls_do_not_import_keras():
    build_small_model((8, 8, 3)).save("custom.keras")
    run_embed(write_class_directories(), backbones="custom.keras")
    script = (
        "import sys, ensembler.cli; ensembler.cli.main(['ls', 'backbones']);"
        "print(ensembler.embed('pets', backbones='custom.keras')['custom_8x8'].shape, 'keras' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=Path.cwd())
    assert "Xception" in process.stdout
    assert process.stdout.endswith("(4, 6) False\n")


def test_cache_misses_after_view_module_change():
    view = "import ensembler\nBY = {}\nclass Dim(ensembler.View):\n name = 'dim'\n value: bool = False\n"
    features = []
    for factor in (0.5, 0.25):
        Path("dim.py").write_text(view.format(factor) + " def apply(self, images): return images * BY")
        registry = ensembler.Registry.installed("dim.py")
        registry.add(Pixels)
        features.append(
            get_single_embedding(
                ensembler.embed(write_class_directories(), backbones="pixels", views={"dim": True}, registry=registry)
            )
        )
    np.testing.assert_array_equal(features[0], 2 * features[1])
