"""One data set, saved in many ways, gives the clean submission or an `InputError`."""

import random
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ensembler
from ensembler.errors import InputError

CLASSES = ["ant", "bee", "cow"]
ROW_COUNT = 200
KEYS = {"none": [], "id": ["id"], "compound": ["store", "day"], "partial": ["store"], "all": ["id", "store", "day"]}
OPTIONS = {"metric": "log_loss", "search": {"use": "greedy_blend", "step": 0.1}, "holdout": 0}


def make_split(seed):
    """The keys, the class indices and two models' probabilities."""
    rng, rows = np.random.default_rng(seed), np.arange(ROW_COUNT)
    keys = pd.DataFrame({"id": [f"row{seed}_{row}" for row in rows], "store": rows // 10, "day": 10 * seed + rows % 10})
    y = rng.integers(3, size=ROW_COUNT)
    exponentials = np.exp(
        2 * np.eye(3)[y] + 0.7 * rng.normal(size=(ROW_COUNT, 3)) + 0.7 * rng.normal(size=(2, ROW_COUNT, 3))
    )
    return keys, y, exponentials / exponentials.sum(axis=2, keepdims=True)


TRAIN_KEYS, Y, OOF = make_split(0)
TEST_KEYS, _, TEST = make_split(1)


@dataclass(frozen=True)
class Form:
    """How one file is saved. An order is a seed, and 0 is the clean order."""

    key: str
    is_array: bool
    row_order: int
    column_order: int
    suffix: str

    @property
    def rows(self):
        return np.random.default_rng(self.row_order).permutation(ROW_COUNT) if self.row_order else np.arange(ROW_COUNT)

    @property
    def columns(self):
        return [[0, 1, 2], [2, 0, 1], [1, 0, 2]][self.column_order]

    @property
    def key_columns(self):
        return set() if self.is_array else set(KEYS[self.key])

    def is_joinable(self, other):
        shared = self.key_columns & other.key_columns
        return "id" in shared or shared == {"store", "day"}

    def save(self, path, keys, values):
        """`values` is a frame of labels, or of a column for each class."""
        values = values.iloc[:, self.columns] if values.shape[1] == 3 else values
        if self.is_array:
            array = values.to_numpy(dtype=str if values.shape[1] == 1 else float)
            np.save(path := path.with_suffix(".npy"), array[self.rows].squeeze())
            return path
        columns = [keys[KEYS[self.key]], values]
        frame = pd.concat(columns[::-1] if self.column_order == 2 else columns, axis=1).iloc[self.rows]
        getattr(frame, f"to_{self.suffix}")(path := path.with_suffix(f".{self.suffix}"), index=False)
        return path


def draw_form(rng, usual_key, array_probability=0.1):
    return Form(
        key=usual_key if rng.random() < 0.7 else rng.choice(list(KEYS)),
        is_array=rng.random() < array_probability,
        row_order=rng.choice([0, 0, 0, 1, 2]),
        column_order=rng.choice([0, 0, 0, 1, 2]),
        suffix=rng.choice(["csv", "parquet"]),
    )


def draw_data_set_forms(seed):
    """The forms of the labels, two out-of-fold files, two test files and the sample."""
    rng = random.Random(seed)
    usual_key = rng.choice(["id", "compound", "all", "none"])
    while True:
        labels, *files = (draw_form(rng, usual_key) for _ in range(5))
        sample = draw_form(rng, usual_key, array_probability=0)
        if not is_undetectable(files[2:], sample):
            return labels, files[:2], files[2:], sample


def is_undetectable(tests, sample):
    """The cases that docs/inputs.md lists, where the same bytes are also a valid input with another meaning."""
    is_tied_to_sample = [test.is_joinable(sample) or test.key_columns & sample.key_columns for test in tests]
    has_unknown_rows = tests[0].row_order == tests[1].row_order != sample.row_order and not any(is_tied_to_sample)
    has_unknown_columns = all(test.is_array for test in tests) and tests[0].column_order == tests[1].column_order != 0
    return has_unknown_rows or has_unknown_columns


def is_unambiguous(labels, oofs, tests, sample):
    """Whether every file has named columns and a key in common with its reference, so it must be accepted."""
    return all(oof.is_joinable(labels) for oof in oofs) and all(test.is_joinable(sample) for test in tests)


def save_data_set(directory, labels, oofs, tests, sample):
    (directory / "runs").mkdir()
    for name, oof_form, test_form, oof, test in zip("ab", oofs, tests, OOF, TEST, strict=True):
        oof_form.save(directory / f"runs/oof_{name}", TRAIN_KEYS, pd.DataFrame(oof, columns=CLASSES))
        test_form.save(directory / f"runs/test_{name}", TEST_KEYS, pd.DataFrame(test, columns=CLASSES))
    return (
        labels.save(directory / "train", TRAIN_KEYS, pd.DataFrame({"target": np.array(CLASSES)[Y]})),
        sample.save(directory / "sample", TEST_KEYS, pd.DataFrame(1 / 3, TEST_KEYS.index, CLASSES)),
    )


@pytest.mark.parametrize("seed", range(300))
def test_submission_is_clean_or_rejected(seed, tmp_path):
    labels, oofs, tests, sample = draw_data_set_forms(seed)
    labels_path, sample_path = save_data_set(tmp_path, labels, oofs, tests, sample)
    try:
        result = ensembler.blend(
            tmp_path / "runs", labels_path, test=tmp_path / "runs", sample_submission=sample_path, **OPTIONS
        )
    except InputError:
        assert not is_unambiguous(labels, oofs, tests, sample)
        return
    with (tmp_path / "submission.csv").open("wb") as file:
        result.files["submission.csv"](file)
    expected = ensembler.blend({"oof_a": OOF[0], "oof_b": OOF[1]}, Y, **OPTIONS).predict(list(TEST))
    assert_allclose(pd.read_csv(tmp_path / "submission.csv")[CLASSES], expected[sample.rows], atol=1e-9)
