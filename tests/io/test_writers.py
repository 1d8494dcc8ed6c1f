import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ensembler.errors import InputError
from ensembler.io import inference_loader, writers


@pytest.fixture
def submit(save, read):
    """The submission of a pool with one member."""

    def build_submission(oof, test, sample=None, metric="accuracy", **options):
        sample = sample and save("sample.csv", sample)
        dataset = read(save("a.npy", oof), metric=metric, test=save("sub.csv", test), sample=sample, **options)
        inputs = dataset.test(["a"])
        return writers.build_submission_table(inputs, inputs.values[0], dataset.layout).write_csv()

    return build_submission


@pytest.mark.parametrize(
    ("sample", "metric", "expected"),
    [
        (None, "accuracy", "id,target\n007,0\n615.0,1\n=a,0\n"),
        (None, "log_loss", "id,target\n007,0.25\n615.0,0.75\n=a,0.5\n"),
        ("ID,p\n615,.5\n=a,.5\n007,.5\n", "accuracy", "ID,p\n615,0.75\n=a,0.5\n007,0.25\n"),
        ("id,y\n615,0\n=a,0\n007,0\n", "roc_auc", "id,y\n615,0.75\n=a,0.5\n007,0.25\n"),
        ("id,y\n615,0\n=a,0\n007,0\n", "accuracy", "id,y\n615,1\n=a,0\n007,0\n"),
        ("y,id\n0,615\n1,=a\n0,007\n", "log_loss", "y,id\n1,615\n0,=a\n0,007\n"),
        (
            "id,c1,c0\n615,0,1\n=a,0,1\n007,0,1\n",
            "accuracy",
            "id,c1,c0\n615,0.75,0.25\n=a,0.5,0.5\n007,0.25,0.75\n",
        ),
    ],
)
def test_submission_follows_template(submit, binary, sample, metric, expected):
    assert submit(binary.a, "id,pred\n007,0.25\n615.0,0.75\n=a,0.5\n", sample, metric) == expected


def test_submission_keeps_label_spelling_and_breaks_ties_by_first_class(save, submit, three):
    save("train.csv", {"grade": np.array(["01", "02", "10"])[three.y]})
    test = "row,p_10,p_02,p_01\n5,.4,.4,.2\n6,.8,.1,.1\n"
    assert submit(three.a, test) == "row,grade\n5,02\n6,10\n"
    sample = "row,10,01,02\n6,0,0,0\n5,0,0,0\n"
    assert submit(three.a, test, sample) == "row,10,01,02\n6,0.8,0.1,0.1\n5,0.4,0.2,0.4\n"


def test_template_on_another_scale_requires_scale(save, submit, binary):
    save("train.csv", {"target": binary.b})
    arguments = binary.a, "id,pred\nx,0.25\ny,0.5\n", "id,score\ny,67.5\nx,21\n", "rmse"
    with pytest.raises(InputError, match=r"sample\.csv has values from 21 to 67\.5.*--scale"):
        submit(*arguments)
    assert submit(*arguments, out_scale=100) == "id,score\ny,50.0\nx,25.0\n"


def test_template_constant_treated_as_placeholder(submit, regression):
    assert submit(regression.a, "pred\n30.5\n", "id,y\nx,0\n", "rmse") == "id,y\nx,30.5\n"


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("id,y\nx,0\nz,0\n", r"1 id missing \(z\)"),
        ("id,c0,c1,c2,c3\nx,0,0,0,0\n", "'c3', which the predictions lack"),
        ("id,c0,c1\nx,0,0\n", "a column for each"),
    ],
)
def test_unfillable_template_rejected(submit, three, sample, message):
    with pytest.raises(InputError, match=message):
        submit(three.a, "id,0,1,2\nx,.2,.3,.5\n", sample)


@pytest.mark.parametrize(("problem", "metric"), [("binary", "accuracy"), ("three", "log_loss"), ("regression", "rmse")])
def test_oof_table_round_trips(save, read, request, problem, metric):
    problem = request.getfixturevalue(problem)
    y_pred = problem.a / 3 + problem.b * 2 / 3
    writers.build_oof_table(read(save("a.npy", problem.a), metric=metric), y_pred).write_csv("again.csv")
    for labels in ("train.csv", None):
        dataset = read("again.csv", labels, metric)
        assert_array_equal(dataset.pool.values[0], y_pred)
        assert_array_equal(dataset.labels.y, problem.y)


@pytest.mark.parametrize("classes", [[False, True], [3, 7], [0.0, 1.0], ["no", "yes"], ["0", "1"]])
def test_decode_predictions_restores_label_type(load, binary, classes):
    classes = np.array(classes)
    labels = writers.decode_predictions(np.array([0.5, 0.51]), load([binary.a], classes[binary.y]).layout)
    assert labels.dtype.kind == classes.dtype.kind
    assert_array_equal(labels, classes)


@pytest.mark.parametrize("positive", ["0", "1"])
def test_to_input_shape_restores_binary_columns(load, binary, positive):
    pair = np.stack([1 - binary.a, binary.a], axis=1)
    dataset = load([pair], binary.y, positive=positive)
    np.testing.assert_allclose(writers.to_input_shape(dataset.pool.values[0], dataset.layout), pair)


def test_predictions_table_has_label_and_probabilities(load, three):
    layout = load([three.a], np.array(["=a", "b", "c"])[three.y]).layout
    inputs = inference_loader.load_inference_predictions([[[0.5, 0.2, 0.3]]], layout, ["0"])
    assert (
        writers.build_predictions_table(inputs, inputs.values[0], layout).write_csv()
        == "label,prob_=a,prob_b,prob_c\n=a,0.5,0.2,0.3\n"
    )


def test_escape_formula_quotes_formula_prefixes():
    assert [writers.escape_formula(name) for name in ("=1+1", "@a", "-b", "a=b")] == ["'=1+1", "'@a", "'-b", "a=b"]


def test_boolean_template_filled_from_integer_labels(submit, binary):
    assert submit(binary.a, "id,p\nx,0.25\nz,0.75\n", "id,y\nx,FALSE\nz,FALSE\n") == "id,y\nx,FALSE\nz,TRUE\n"


def test_template_with_other_classes_rejected(submit, three):
    with pytest.raises(InputError, match="has the labels ant, bee, but the classes are 0, 1, 2"):
        submit(three.a, "id,0,1,2\nx,.2,.3,.5\nz,.2,.3,.5\n", "id,y\nx,ant\nz,bee\n")


def test_oof_table_header_escaped(save, read, binary):
    save("train.csv", {"@id": binary.ids, "=y": binary.y})
    table = writers.build_oof_table(read(save("a.npy", binary.a)), binary.a)
    assert table.columns == ["'@id", "'=y", "pred"]
    table.write_csv("again.csv")
    assert_array_equal(read("again.csv").pool.values[0], binary.a)


@pytest.mark.parametrize(
    ("metric", "row"), [("accuracy", "x,1,0"), ("roc_auc", "x,0.75,0.25"), ("rmse", "x,0.75,0.25")]
)
def test_multiple_targets_fill_template_by_name(save, submit, three, metric, row):
    save("train.csv", {"id": three.ids, "u": (three.b[:, 0] > 0.3) * 1, "v": (three.b[:, 1] > 0.3) * 1})
    submission = submit(three.a[:, :2], "id,u,v\nx,0.25,0.75\n", "id,v,u\nx,0,0\n", metric, target=["u", "v"])
    assert submission == f"id,v,u\n{row}\n"
