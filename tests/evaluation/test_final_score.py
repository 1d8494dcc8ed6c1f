from dataclasses import replace

import numpy as np
import pytest

from ensembler.evaluation.final_score import score_test_rows
from ensembler.testing.synthetic_data import make_task_labels
from samples import METRICS, make_predictions

POOL, Y = make_predictions("regression")
LABELS, ERRORS = make_task_labels("regression", Y), abs(POOL[0] - Y)


def test_score_test_rows_matches_mean_and_its_standard_error():
    test = score_test_rows(METRICS["mae"](), LABELS, POOL[0], 0)
    assert test.score == pytest.approx(ERRORS.mean())
    assert test.standard_error == pytest.approx(ERRORS.std(ddof=1) / np.sqrt(len(Y)), rel=0.15)


def test_score_test_rows_drops_rows_of_weight_zero():
    test = score_test_rows(METRICS["mae"](), replace(LABELS, weights=1.0 * (np.arange(len(Y)) < 50)), POOL[0], 0)
    assert (test.score, test.rows) == pytest.approx((ERRORS[:50].mean(), 50))


def test_score_test_rows_with_undefined_metric_has_no_score():
    labels = make_task_labels("binary", np.ones(5, int))
    assert score_test_rows(METRICS["roc_auc"](), labels, np.linspace(0, 1, 5), 0).score is None
