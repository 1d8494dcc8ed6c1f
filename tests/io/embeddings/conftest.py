"""A small pool of embeddings, and a fixture that loads one."""

from types import SimpleNamespace

import numpy as np
import pytest

from ensembler.data.options import LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements
from ensembler.io.embeddings import pool_loader

ACCURACY = MetricRequirements("accuracy", frozenset({"binary", "multiclass", "multilabel"}), "decisions")
RMSE = MetricRequirements("rmse", frozenset({"regression", "multitarget"}), "scores")


@pytest.fixture
def case(save):
    """Candidates `a` and `b` of 30 rows, with their labels in train.csv."""
    rng = np.random.default_rng(0)
    ids, y = np.array([f"{index}.jpg" for index in range(30)]), np.arange(30) % 3
    save("train.csv", {"id": ids, "target": y})
    a, b = (rng.normal(size=(30, width)).astype(np.float32) for width in (12, 5))
    return SimpleNamespace(ids=ids, y=y, a=a, b=b, shuffle=rng.permutation(30))


@pytest.fixture
def pool():
    def load_pool(candidates, y=None, regression=False, sample=None, **options):
        label_options = LabelOptions(
            **{key: options.pop(key) for key in list(options) if key in LabelOptions.model_fields}
        )
        requirements = RMSE if regression else ACCURACY
        return pool_loader.load_embedding_pool(
            candidates, y, label_options, requirements, submission=SubmissionOptions(sample=sample), **options
        )

    return load_pool


@pytest.fixture
def embedded(case, save):
    """The directory `emb`, as `ensembler embed` writes it, with four test rows."""
    save("emb/embeddings.json", "{}")
    labels = np.array(["'+", "'-", "none of them"])[case.y]
    save("emb/labels.csv", {"image": case.ids, "disease": labels, "group": np.arange(30) // 5, "fold": case.y})
    save("emb/test/ids.csv", {"id": ["w.jpg", "x.jpg", "'-y.jpg", "z.jpg"]})
    for name in "ab":
        save(f"emb/{name}.npy", getattr(case, name))
        save(f"emb/test/{name}.npy", getattr(case, name)[:4] + 1)
    return case
