import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from ensembler.data.options import LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements
from ensembler.errors import InputError
from ensembler_plugins.sources.embeddings import Embeddings


def make_feature_columns(matrix):
    return {f"f{index}": column for index, column in enumerate(matrix.T)}


def assert_pool_equal(dataset, **expected):
    assert dataset.pool.names == tuple(expected)
    for values, expected_values in zip(dataset.pool.values, expected.values(), strict=True):
        assert values.dtype == np.float32 and values.flags.c_contiguous
        assert_array_equal(values, expected_values)


def test_dict_sorted_without_copying_float32(case, pool):
    dataset = pool({"b": case.b.astype(float), "a": case.a, "c": case.a.copy()}, case.y)
    assert_pool_equal(dataset, a=case.a, b=case.b)
    assert dataset.pool.values[0] is case.a
    assert dataset.layout.candidates == ("b", "a", "c")
    assert "c = a" in dataset.notes[-1] and "row order" in dataset.notes[1]


@pytest.mark.parametrize("container", [list, np.stack])
def test_list_or_stacked_array_named_by_index(case, pool, container):
    arrays = [case.a + index for index in range(11)]
    assert_pool_equal(pool(container(arrays), case.y), **{str(index): values for index, values in enumerate(arrays)})


@pytest.mark.parametrize(
    ("y", "regression", "task"),
    [
        (np.arange(30) % 2, False, "binary"),
        (np.arange(30) % 3, False, "multiclass"),
        (np.arange(60).reshape(30, 2) % 3 == 0, False, "multilabel"),
        (np.arange(30) % 3, True, "regression"),
        (np.arange(60).reshape(30, 2) / 7, True, "multitarget"),
    ],
)
def test_task_inferred_from_labels_and_metric(case, pool, y, regression, task):
    dataset = pool([pd.DataFrame(case.a), case.b], y, regression)
    assert (dataset.labels.task, dataset.layout.two_columns) == (task, task == "binary")
    assert_array_equal(dataset.labels.y, y)


def test_every_format_matched_by_id(case, pool, save):
    ids, matrix = case.ids[case.shuffle], case.a[case.shuffle]
    save("e/a.npy", np.asfortranarray(case.a, float))
    save("e/b.npz", {"arr_0": case.a + 1})
    save("e/c.npz", {"ids": ids, "emb": matrix + 2})
    save("e/d.parquet", {**make_feature_columns(matrix + 3), "id": ids, "fold": case.y, "note": "text"})
    save("e/e.parquet", {"id": ids, "embedding": list(matrix + 4)})
    save("e/f.csv", {"id": ids, **make_feature_columns(matrix + 5)})
    save("e/y_train.npy", case.y)
    dataset = pool("e", path="train.csv")
    assert_pool_equal(dataset, **{name: case.a + index for index, name in enumerate("abcdef")})
    assert all(values.ctypes.data % 64 == 0 for values in dataset.pool.values)
    assert "4 candidates are matched by id" in dataset.notes[1] and "for 2 candidates" in dataset.notes[2]
    assert len(dataset.inputs) == 7


def test_archive_holds_several_candidates(case, pool, save):
    path = save("all.npz", {"b": case.b[::-1], "a": case.a[::-1], "id": case.ids[::-1], "y": case.y[::-1]})
    assert_pool_equal(pool(path, path="train.csv"), a=case.a, b=case.b)


def test_label_and_metadata_columns_not_features(case, pool, save):
    metadata = {"id": case.ids, "kind": case.y, "site": np.arange(30) // 10, "w": np.linspace(1, 2, 30)}
    save("e/a.parquet", {**metadata, **make_feature_columns(case.a)})
    save("e/b.parquet", pd.DataFrame({**metadata, **make_feature_columns(case.b)}).iloc[case.shuffle])
    dataset = pool("e", target="kind", group="site", weight="w")
    assert_pool_equal(dataset, a=case.a, b=case.b)
    assert_array_equal(dataset.labels.y, case.y)
    assert_array_equal(dataset.labels.groups, metadata["site"])


def test_frames_matched_by_id_or_shared_index(case, pool):
    frame = pl.DataFrame({"id": case.ids, **make_feature_columns(case.a)})[case.shuffle]
    assert_pool_equal(pool({"a": frame}, path="train.csv"), a=case.a)
    index = np.arange(30) * 2
    assert_pool_equal(pool({"a": pd.DataFrame(case.a, index).iloc[case.shuffle]}, pd.Series(case.y, index)), a=case.a)


def test_float32_file_memory_mapped_on_each_access(case, pool, save):
    path = save("a.npy", case.a)
    values = pool(path, case.y).pool.values
    assert str(values[0].base.filename) == path
    assert not np.shares_memory(values[0], values[0])
    save("a.npy", case.b)
    with pytest.raises(InputError, match="a.npy was changed"):
        values[0]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
def test_pool_holds_single_file_descriptor(case, pool, save):
    for index in range(20):
        save(f"e/m{index}.npy", (case.a + index).astype(float if index % 2 else np.float32))
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    dataset = pool("e", case.y)
    assert len(dataset.pool) == 20 and len(os.listdir("/proc/self/fd")) <= before + 1  # noqa: PTH208


@pytest.mark.parametrize("labels", [None, "emb/labels.csv"])
@pytest.mark.parametrize("files", ["emb", "emb/*", ["emb/a.npy", "emb/b.npy", "emb/embeddings.json", "emb/test"]])
def test_embed_directory_loaded_without_options(embedded, files, labels):
    needs = MetricRequirements("accuracy", frozenset({"multiclass"}), "decisions")
    dataset = Embeddings(files=files).load(LabelOptions(path=labels), SubmissionOptions(), needs)
    assert_pool_equal(dataset, a=embedded.a, b=embedded.b)
    assert dataset.labels.classes == ("+", "-", "none of them")
    assert_array_equal(dataset.labels.groups, np.arange(30) // 5)
    inputs = dataset.test(["b"])
    assert_array_equal(inputs.values, [embedded.b[:4] + 1])
    assert inputs.ids.to_list() == ["w.jpg", "x.jpg", "-y.jpg", "z.jpg"]
    assert {path.name for path in dataset.inputs} == {"a.npy", "b.npy", "labels.csv", "ids.csv"}


def test_external_labels_matched_by_embed_directory_ids(embedded, pool, save):
    order = embedded.shuffle
    dataset = pool("emb", path=save("other.csv", {"id": embedded.ids[order], "target": embedded.y[order]}))
    assert_pool_equal(dataset, a=embedded.a[order], b=embedded.b[order])
    assert_array_equal(dataset.labels.groups, order // 5)


def test_label_test_and_run_files_not_candidates(case, pool, save):
    for name in ("result.json", "recipe.yaml", "oof.csv"):
        save(f"run/{name}", "x")
    for name in "ab":
        save(f"{name}_train.npy", getattr(case, name))
        save(f"{name}_test.npy", getattr(case, name)[:3])
    dataset = pool(".", path="train.csv", test="*_test.npy")
    assert_pool_equal(dataset, a_train=case.a, b_train=case.b)
    assert_array_equal(dataset.test(["b_train"]).values, [case.b[:3]])


def test_all_invalid_candidates_reported_by_name(case, pool, save):
    save("e/short.npy", case.a[:29])
    save("e/nan.npy", np.where(np.arange(30)[:, None] == 6, np.nan, case.a))
    save("e/huge.npy", case.a.astype(float) * 1e300)
    save("e/flat.npy", case.a[:, 0])
    save("e/pickled.npy", np.array([{}], object))
    save("e/cut.npy", Path(save("whole.npy", case.a)).read_bytes()[:-9])
    save("e/uneven.npz", {"a": case.a, "b": case.b[:29]})
    save("e/ragged.parquet", {"emb": [[1.0], *case.a[1:].tolist()]})
    save("e/other_ids.npz", {"id": [*case.ids[1:], "new.jpg"], "x": case.a})
    with pytest.raises(InputError) as exception_info:
        pool("e", path="train.csv")
    for message in (
        "short.npy has 29 rows",
        "nan.npy has NaN or infinity in 1 row (7)",
        "huge.npy has values too large",
        "flat.npy has the shape (30,)",
        "pickled.npy holds pickled",
        "cut.npy is cut off",
        "uneven.npz: 'b' has the shape (29, 5)",
        "ragged.parquet: column 'emb' must hold as many",
        "other_ids.npz does not have the ids",
    ):
        assert message in str(exception_info.value)


def test_large_values_rejected_only_if_squares_overflow(case, pool):
    assert_pool_equal(pool({"a": case.a * 1e17}, case.y), a=case.a * 1e17)
    with pytest.raises(InputError, match="too large"):
        pool({"a": case.a * 1e20}, case.y)


def test_text_column_of_lists_read_as_matrix(case, pool, save):
    save("a.csv", {"id": case.ids, "embedding": list(map(str, case.a.tolist()))})
    assert_pool_equal(pool("a.csv", path="train.csv"), a=case.a)


def test_conflicting_id_orders_rejected_without_label_ids(case, pool):
    frame = pl.DataFrame({"id": case.ids, **make_feature_columns(case.a)})
    with pytest.raises(InputError, match="another order"):
        pool([frame, frame.reverse()], case.y)


def test_embedding_column_not_used_as_labels(case, pool, save):
    with pytest.raises(InputError, match="No labels were given"):
        pool(save("a.parquet", {"id": case.ids, "emb": list(case.a)}), regression=True)


def test_plain_arrays_import_neither_polars_nor_jax():
    code = (
        "import sys, numpy as np, ensembler_plugins.sources.embeddings as e\n"
        "from ensembler.io.embeddings.pool_loader import load_embedding_pool as load\n"
        "requirements = e.MetricRequirements('a', frozenset(['binary']), 'scores')\n"
        "load([np.eye(4)], [0, 1, 0, 1], e.LabelOptions(), requirements)\n"
        "assert not {'polars', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("regression", [False, True])
def test_reordered_label_column_rejected_without_ids(case, pool, regression):
    a, b = (pl.DataFrame({"kind": case.y, **make_feature_columns(matrix)}) for matrix in (case.a, case.b))
    assert_pool_equal(pool({"a": a, "b": b}, target="kind", regression=regression), a=case.a, b=case.b)
    with pytest.raises(InputError, match="'b' disagrees with candidate 'a' on the label .'kind'. in 20 rows"):
        pool({"a": a, "b": b.reverse()}, target="kind", regression=regression)


def test_embed_labels_file_may_be_reordered(embedded, pool, save):
    save("emb/embeddings.json", json.dumps({"ids": list(embedded.ids)}))
    pd.read_csv("emb/labels.csv").iloc[embedded.shuffle].to_csv("emb/labels.csv", index=False)
    assert_pool_equal(pool("emb"), a=embedded.a[embedded.shuffle], b=embedded.b[embedded.shuffle])


def test_label_copy_never_used_as_feature(case, pool):
    frame = pd.DataFrame(case.a).add_prefix("f").assign(species=7 - 2 * case.y)
    with pytest.raises(InputError, match="'species' is a copy of the labels"):
        pool({"a": frame}, case.y)
    assert_pool_equal(pool({"a": frame}, case.y, pred=("f1", "f0")), a=case.a[:, [1, 0]])
    np.savez("both.npz", X_train=case.a, Y_train=np.eye(3)[case.y])
    assert_array_equal(list(pool("both.npz", case.y).pool.values), [case.a])


def test_renamed_label_column_detects_shuffled_rows(case, pool):
    np.savez("a.npz", emb=case.a[case.shuffle], labels=case.y[case.shuffle])
    with pytest.raises(InputError, match="disagrees"):
        pool("a.npz", path="train.csv")
