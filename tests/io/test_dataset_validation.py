import numpy as np
import pytest

import ensembler
from samples import make_predictions

POOL, Y = make_predictions("binary")


def run_custom_source(labels, **layout_fields):
    class CustomSource(ensembler.Source):
        name = "custom"

        def load(self, *_):
            layout = ensembler.Layout(task="binary", **layout_fields)
            return ensembler.Dataset(ensembler.Pool(("a", "b"), POOL[:2]), labels, layout)

    return ensembler.run({"candidates": CustomSource(), "metric": "log_loss", "holdout": 0}, out="run")


def test_layout_filled_from_pool_and_labels():
    result = run_custom_source(ensembler.Labels("binary", Y, ("no", "yes")))
    np.save("a.npy", POOL[0]), np.save("b.npy", POOL[1])
    assert ensembler.load("run").predict_labels(["a.npy", "b.npy"]).tolist() == [
        "yes" if probability > 0.5 else "no" for probability in result.oof
    ]


@pytest.mark.parametrize("labels", [ensembler.Labels("binary", Y), ensembler.Labels("binary", Y + 1, ("no", "yes"))])
def test_labels_without_classes_rejected(labels):
    with pytest.raises(ensembler.EnsemblerError, match="must name their `classes`"):
        run_custom_source(labels)


def test_candidate_name_with_invalid_utf8_rejected():
    with pytest.raises(ensembler.EnsemblerError, match="not valid UTF-8"):
        ensembler.blend({"mod\udce8le": POOL[0], "b": POOL[1]}, Y, metric="log_loss")


@pytest.mark.parametrize("classes", [("no", "yes"), ("1", "1.0"), ("0", "nan")])
def test_predict_labels_with_default_label_type_gives_class_names(classes):
    result = run_custom_source(ensembler.Labels("binary", Y, classes), classes=classes)
    assert result.predict_labels(POOL[:2]).tolist() == [classes[int(probability > 0.5)] for probability in result.oof]


@pytest.mark.parametrize(
    "layout_fields",
    [{"label_type": "int"}, {"label_type": "float"}, {"label_type": "bool"}, {"classes": ("yes", "no")}],
)
def test_layout_contradicting_labels_rejected(layout_fields):
    with pytest.raises(ensembler.EnsemblerError, match="A source's `Layout` has"):
        run_custom_source(ensembler.Labels("binary", Y, ("no", "yes")), **layout_fields)
