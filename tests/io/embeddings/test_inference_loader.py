import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from ensembler.errors import InputError
from ensembler.io.embeddings import inference_loader

WIDTHS = {"b": 5, "a": 12}


@pytest.fixture
def layout(case, pool):
    return pool({"a": case.a, "b": case.b, "c": case.b + 1}, path="train.csv").layout


def assert_values_equal(inputs, *expected):
    for values, expected_values in zip(inputs.values, expected, strict=True):
        assert_array_equal(values, expected_values)


def test_values_ordered_by_widths(case, layout):
    for data in ({"a": case.a, "b": case.b, "c": None}, [case.a, case.b, None], [case.b, case.a]):
        assert_values_equal(inference_loader.load_inference_embeddings(data, layout, WIDTHS), case.b, case.a)
    assert_values_equal(inference_loader.load_inference_embeddings(case.a, layout, {"a": 12}), case.a)
    assert_values_equal(
        inference_loader.load_inference_embeddings(np.stack([case.b, case.b + 1]), layout, {"c": 5, "b": 5}),
        case.b,
        case.b + 1,
    )


def test_features_matched_by_name_or_position(case, pool):
    frame = pd.DataFrame(case.a, columns=[f"f{12 - index}" for index in range(12)])
    dataset = pool({"a": frame}, case.y)
    assert_array_equal(dataset.pool.values[0], case.a)
    for data in (frame, frame[sorted(frame)], case.a):
        assert_values_equal(inference_loader.load_inference_embeddings({"a": data}, dataset.layout, {"a": 12}), case.a)
    with pytest.raises(InputError, match="other features .* f1, g1"):
        inference_loader.load_inference_embeddings({"a": frame.rename(columns={"f1": "g1"})}, dataset.layout, {"a": 12})


def test_files_paired_by_name_in_template_order(case, layout, save):
    save("new/test_a.npz", {"id": case.ids, "x": case.a})
    save("new/test_b.parquet", {"id": case.ids[::-1], "emb": list(case.b[::-1])})
    save("new/test_c.npy", b"cut off")
    sample = save("new/sample.csv", {"id": case.ids[case.shuffle], "target": 0})
    inputs = inference_loader.load_inference_embeddings("new", layout, WIDTHS, sample)
    assert_values_equal(inputs, case.b[case.shuffle], case.a[case.shuffle])
    assert inputs.ids.to_list() == case.ids[case.shuffle].tolist()
    assert [path.name for path in inputs.input_paths] == ["test_b.parquet", "test_a.npz", "sample.csv"]


def test_archive_paired_by_keys(case, layout, save):
    assert_values_equal(
        inference_loader.load_inference_embeddings(save("new.npz", {"a": case.a, "b": case.b}), layout, WIDTHS),
        case.b,
        case.a,
    )
    with pytest.raises(InputError, match="'c' has no usable"):
        inference_loader.load_inference_embeddings(save("new.npz", {"b": case.b}), layout, {"c": 5})


def test_single_file_matches_single_member_unless_named_for_another(case, layout, save):
    assert_values_equal(
        inference_loader.load_inference_embeddings(save("anything.npy", case.b), layout, {"b": 5}), case.b
    )
    with pytest.raises(InputError, match="'b' has no usable"):
        inference_loader.load_inference_embeddings(save("c.npy", case.b), layout, {"b": 5})


def test_embed_directory_gives_rows_and_ids(embedded, layout):
    inputs = inference_loader.load_inference_embeddings("emb", layout, WIDTHS)
    assert_values_equal(inputs, embedded.b, embedded.a)
    assert inputs.ids.to_list() == embedded.ids.tolist()
    assert_values_equal(
        inference_loader.load_inference_embeddings("emb/test", layout, WIDTHS), embedded.b[:4] + 1, embedded.a[:4] + 1
    )


def test_invalid_members_reported_by_name(case, layout):
    with pytest.raises(
        InputError, match="(?s)'b' has the width 12, but 'b' had 5.*'a' has 29 rows.*'c' has NaN or inf"
    ):
        inference_loader.load_inference_embeddings(
            {"b": case.a, "a": case.a[1:], "c": case.b * np.inf}, layout, {**WIDTHS, "c": 5}
        )


def test_member_without_ids_rejected_when_others_reordered(case, layout, save):
    sample = save("sample.csv", {"id": case.ids[::-1], "target": 0})
    with pytest.raises(InputError, match="'b' has no ids"):
        inference_loader.load_inference_embeddings(
            {"a": pd.DataFrame(case.a, case.ids), "b": case.b}, layout, WIDTHS, sample
        )
