import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.data.layout import Layout
from ensembler.errors import InputError
from ensembler.io.formats.table import Table
from ensembler.io.tabular.prediction_columns import find_prediction_columns

FLOATS, COMPLEMENTS, INTEGERS = [0.2, 0.7, 0.4], [0.8, 0.3, 0.6], [0, 1, 0]


def make_class_columns(y_pred, pattern="{}", names=None):
    return {
        pattern.format(name): column for name, column in zip(names or range(y_pred.shape[1]), y_pred.T, strict=True)
    }


@pytest.mark.parametrize(
    "pattern", ["{}", "c{}", "class_{}", "prediction_{}", "P({})", "{}_prob", "{}.0", " Class {:02} "]
)
def test_class_columns_matched_by_name(save, read, pattern):
    y = np.arange(36) % 12
    y_pred = np.random.default_rng(0).dirichlet(np.ones(12), 36)
    save("train.csv", {"target": y})
    columns = dict(sorted(make_class_columns(y_pred, pattern).items(), reverse=True))
    assert_array_equal(read(save("a.csv", columns)).pool.values[0], y_pred)


@pytest.mark.parametrize(
    "classes",
    [
        ["Iris setosa", "iris-virginica", "x"],
        [-1, 0, 1],
        ["A", "A+", "A-"],
        ["*", "=1", "^a.*$"],
        ["big cat", "cat", "dog"],
    ],
)
@pytest.mark.parametrize("pattern", ["{}", "prob_{}"])
def test_class_columns_with_arbitrary_text(save, read, three, classes, pattern):
    save("train.csv", {"target": np.array(classes)[three.y]})
    columns = dict(reversed(make_class_columns(three.a, pattern, classes).items()))
    dataset = read(save("a.csv", columns))
    assert dataset.labels.classes == tuple(map(str, classes))
    assert_array_equal(dataset.pool.values[0], three.a)


def test_class_columns_in_different_orders_aligned(save, read):
    save("train.csv", "id,label\n1,cat\n2,dog\n")
    save("oof/a.csv", "id,cat,dog\n1,.9,.1\n2,.3,.7\n")
    save("oof/b.csv", "id,dog,cat\n1,.2,.8\n2,.6,.4\n")
    dataset = read(positive="cat")
    assert dataset.labels.classes == ("dog", "cat")
    assert np.mean(dataset.pool.values, axis=0)[0] == pytest.approx(0.85)


def test_class_columns_among_unrelated_columns(save, read, three):
    unrelated = {
        "target": three.y,
        "fold": np.arange(60) % 3,
        "pred": three.a.argmax(1),
        "age": three.b[:, 0] * 90,
    }
    numbered = make_class_columns(three.b * 7, "f{}") | make_class_columns(np.eye(3, dtype=int)[three.y], "is_{}")
    file = save("a.csv", unrelated | numbered | make_class_columns(three.a, "c{}"), index=True)
    for labels in ("train.csv", None):
        dataset = read(file, labels, target="target")
        assert_array_equal(dataset.pool.values[0], three.a)
        assert_array_equal(dataset.labels.y, three.y)


def test_class_columns_beside_argmax_named_target(save, read, three):
    file = save("a.csv", {"target": three.a.argmax(1), **make_class_columns(three.a)})
    assert_array_equal(read(file).pool.values[0], three.a)


@pytest.mark.parametrize("name", ["target", "pred", "lgbm", "y_prob", "prob_1", "0", "*", "^a.*$"])
def test_single_column_with_any_name(save, read, binary, name):
    assert_array_equal(read(save("a.csv", {"id": binary.ids, name: binary.a})).pool.values[0], binary.a)


def test_single_column_prefers_probability_to_decision(save, read, binary):
    columns = {
        "x0": binary.b,
        "x1": binary.b / 2,
        "pred": binary.a.round(),
        "lgb_prob": binary.a,
        "y_true": binary.y,
    }
    assert_array_equal(read(save("a.csv", columns)).pool.values[0], binary.a)


def test_binary_one_or_two_columns_equivalent(save, read, binary):
    save("oof/a.csv", {"pred": binary.a})
    save("oof/b.csv", {"p1": binary.b, "p0": 1 - binary.b})
    dataset = read()
    assert_array_equal(dataset.pool.values, [binary.a, binary.b])
    assert "the positive class is '1'" in dataset.notes[0]


def test_single_column_for_negative_class_rejected(save, read, binary):
    file = save("a.csv", {"prob_0": 1 - binary.a})
    with pytest.raises(InputError, match=r"a\.csv.*none for '1'.*--positive"):
        read(file)
    assert_array_equal(read(file, positive="0").labels.y, 1 - binary.y)


def test_class_columns_missing_class_reported(save, read, three):
    save("oof/a.csv", make_class_columns(three.a, "c{}"))
    save("oof/b.csv", {"c0": three.b[:, 0], "c2": three.b[:, 2]})
    with pytest.raises(InputError, match=r"b\.csv has no column for class '1'"):
        read()


def test_class_columns_keep_class_without_rows(save, read, three):
    save("train.csv", {"target": three.y.clip(1, 2)})
    dataset = read(save("a.csv", make_class_columns(three.a, "c{}")))
    assert dataset.labels.classes == ("0", "1", "2")
    assert_array_equal(dataset.labels.y, three.y.clip(1, 2))


def test_numbered_columns_for_named_classes_require_pred(save, read, three):
    save("train.csv", {"target": np.array(["ant", "bee", "cow"])[three.y]})
    file = save("a.csv", make_class_columns(three.a, "p{}"))
    with pytest.raises(InputError, match=r"a\.csv.*--pred"):
        read(file)
    assert_array_equal(read(file, pred=["p0", "p1", "p2"]).pool.values[0], three.a)


@pytest.mark.parametrize("names", [("lgb", "xgb"), ("oof_0", "oof_1")])
def test_wide_table_requires_option(save, read, binary, names):
    file = save("a.csv", {"id": binary.ids, names[1]: binary.b, names[0]: binary.a, "target": binary.y, "fold": 0})
    with pytest.raises(InputError, match=r"a\.csv.*--pred.*--wide"):
        read(file)
    for labels in ("train.csv", None, file):
        dataset = read(file, labels, wide=True)
        assert dataset.pool.names == names
        assert_array_equal(dataset.pool.values, [binary.a, binary.b])
    assert_array_equal(read(file, pred=names[1]).pool.values, [binary.b])


def test_wide_table_with_class_columns(save, read, three):
    dataset = read(
        save("a.csv", make_class_columns(three.a, "lgb_{}") | make_class_columns(three.b, "xgb_{}")), wide=True
    )
    assert dataset.pool.names == ("lgb", "xgb")
    assert_array_equal(dataset.pool.values, [three.a, three.b])


def test_label_column_never_selected(save, read, binary):
    with pytest.raises(InputError, match="has no column of predictions"):
        read(save("a.csv", {"id": binary.ids, "target": binary.y}), None, target="target")


def test_replicates_averaged_unless_folds_overlap(save, read, regression):
    a, b, is_even = regression.a, regression.b, np.arange(60) % 2 == 0
    repeats = save("a.csv", {"pred_seed1": a, "pred_seed2": b})
    assert_allclose(read(repeats, metric="rmse").pool.values[0], (a + b) / 2)
    disjoint_folds = save(
        "b.csv", {"pred_fold0": np.where(is_even, a, np.nan), "pred_fold1": np.where(is_even, np.nan, a)}
    )
    assert_array_equal(read(disjoint_folds, metric="rmse").pool.values[0], a)
    with pytest.raises(InputError, match="cannot all be out of fold"):
        read(save("c.csv", {"pred_fold0": a, "pred_fold1": b}), metric="rmse")


@pytest.mark.parametrize(("metric", "task"), [("roc_auc", "multilabel"), ("rmse", "multitarget")])
def test_target_columns_matched_by_name(save, read, three, metric, task):
    y = (three.b[:, :2] > 0.3).astype(int)
    save("train.csv", {"id": three.ids, "toxic": y[:, 0], "severe toxic": y[:, 1]})
    save("oof/a.csv", {"id": three.ids, "severe toxic": three.a[:, 1], "toxic": three.a[:, 0]})
    save(
        "oof/b.csv",
        {
            "toxic": y[:, 0],
            "severe toxic": y[:, 1],
            **make_class_columns(three.b[:, :2], "pred_{}", ["toxic", "severe_toxic"]),
        },
    )
    dataset = read(metric=metric, target=["toxic", "severe toxic"])
    assert dataset.labels.task == task
    assert_array_equal(dataset.pool.values, [three.a[:, :2], three.b[:, :2]])


@pytest.mark.parametrize("numbers", [[0, 1, 2], [1, 2, 3]])
def test_numbered_columns_mapped_by_classes_option(save, read, three, numbers):
    classes = ["low", "mid", "high"]
    save("train.csv", {"target": np.array(classes)[three.y]})
    file = save("a.csv", dict(reversed(make_class_columns(three.a, "p{}", numbers).items())))
    with pytest.raises(InputError, match="--classes"):
        read(file)
    dataset = read(file, classes=classes)
    assert_array_equal(dataset.pool.values[0], three.a)
    assert_array_equal(dataset.labels.y, three.y)


def test_numbered_columns_mapped_to_booleans(save, read, binary):
    save("train.csv", {"target": binary.y == 1})
    assert_array_equal(read(save("a.csv", {"1": binary.a, "0": 1 - binary.a})).pool.values[0], binary.a)


def test_single_column_prefers_probability_to_logit(save, read, binary):
    assert_array_equal(read(save("a.csv", {"logit": 8 * binary.a - 4, "prob": binary.a})).pool.values[0], binary.a)


@pytest.mark.parametrize("header", [True, False])
def test_unnamed_columns_skip_pandas_index(save, read, three, header):
    assert_array_equal(read(save("a.csv", three.a, index=True, header=header)).pool.values[0], three.a)


def test_text_prediction_column_reports_cell(save, read, binary):
    with pytest.raises(InputError, match=r"a\.csv: column 'pred' has '\d+%' in row 1"):
        read(save("a.csv", {"id": binary.ids, "pred": [f"{y_pred:.0%}" for y_pred in binary.a]}))


def test_single_column_ambiguous_with_score_feature(save, read, regression):
    with pytest.raises(InputError, match="'lgb', 'credit_score'.*--pred"):
        read(save("a.csv", {"lgb": regression.a, "credit_score": regression.b}), metric="rmse")


def test_single_column_named_target_beside_y_true(save, read, regression):
    file = save("a.csv", {"y_true": regression.y + 0.0, "target": regression.a})
    assert_array_equal(read(file, metric="rmse").pool.values[0], regression.a)


def test_non_numeric_dtypes_ignored(save, read, binary):
    non_numeric = {
        "took": np.arange(60, dtype="m8[s]"),
        "raw": [b"\xff"] * 60,
        "tags": [["a"]] * 60,
        "box": [{"x": 1}] * 60,
    }
    assert_array_equal(read(save("a.parquet", non_numeric | {"lgb": binary.a})).pool.values[0], binary.a)


def test_wide_candidate_names_keep_decimals(save, read, three):
    pool = {"lr0.01": three.a, "lr0.1": three.b}
    columns = {f"{name}_c{index}": values[:, index] for name, values in pool.items() for index in range(3)}
    assert read(save("a.csv", columns), wide=True).pool.names == ("lr_0.01_c", "lr_0.1_c")


@pytest.mark.parametrize(
    ("rule", "columns", "options", "expected_names"),
    [
        ("unnamed_columns", {"column_0": FLOATS}, {}, ["column_0"]),
        ("pred_option", {"lgb": FLOATS, "pred": FLOATS}, {"pred": ("lgb",)}, ["lgb"]),
        ("class_columns", {"yes": FLOATS, "no": COMPLEMENTS, "pred": FLOATS}, {}, ["no", "yes"]),
        ("prediction_name", {"lgb_oof": FLOATS, "y_prob": FLOATS}, {}, ["y_prob"]),
        ("prediction_word", {"lgb": FLOATS, "lgb_oof": FLOATS}, {"columns": ("lgb",)}, ["lgb_oof"]),
        ("training_name", {"y": FLOATS, "lgb": FLOATS}, {"columns": ("y", "lgb")}, ["lgb"]),
        ("training_label_name", {"label": FLOATS, "y": FLOATS}, {"columns": ("y",)}, ["y"]),
        ("label_name_probability", {"yes": FLOATS, "y": FLOATS}, {}, ["y"]),
        ("positive_class_name", {"score": FLOATS, "yes": FLOATS}, {}, ["yes"]),
        ("score_name", {"lgb": FLOATS, "score": FLOATS}, {}, ["score"]),
        ("float_column", {"age": INTEGERS, "lgb": FLOATS}, {}, ["lgb"]),
        ("target_name", {"y": INTEGERS, "churn": INTEGERS}, {"target": ("churn",)}, ["churn"]),
        ("label_name", {"y": INTEGERS}, {}, ["y"]),
        ("numeric_column", {"y": INTEGERS, "lgb": INTEGERS}, {}, ["lgb"]),
        ("wide_columns", {"age": INTEGERS, "lgb": FLOATS}, {"wide": True}, ["lgb"]),
    ],
)
def test_selection_names_first_matching_rule(rule, columns, options, expected_names):
    has_header = "column_0" not in columns
    table = Table("a.csv", tuple(columns), [pl.Series(values) for values in columns.values()], has_header)
    layout = Layout(task="binary", classes=("no", "yes"), order=("no", "yes"), **options)
    (selection,) = find_prediction_columns(table, (), layout, is_unlabeled=False)
    assert (selection.rule, [table.names[index] for index in selection.columns]) == (rule, expected_names)
