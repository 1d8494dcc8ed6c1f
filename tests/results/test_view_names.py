import pytest

import ensembler
from ensembler.results import summary_tables
from ensembler.results.view_names import parse_view_names
from samples import make_predictions


@pytest.mark.parametrize(
    ("names", "from_images", "expected"),
    [
        (["mlp_64x32", "mlp_128x64_dropout", "keras_64x32"], False, []),
        (["mlp_64x32", "EfficientNetB0_160x192"], False, ["EfficientNetB0_160x192"]),
        (["efficientnet_b0_160x192"], False, ["efficientnet_b0_160x192"]),
        (["own_8x8", "own_8x8_flip", "mlp_64x32"], False, ["own_8x8", "own_8x8_flip"]),
        (["own_8x8"], True, ["own_8x8"]),
    ],
)
def test_parse_view_names_requires_evidence_of_images(names, from_images, expected):
    assert list(parse_view_names(names, from_images)) == expected


@pytest.mark.parametrize(("model", "is_view"), [("mlp", False), ("EfficientNetB0", True)])
def test_result_shows_sizes_only_for_image_models(model, is_view):
    pool, y = make_predictions("regression")
    named = {f"{model}_{64 * index}x32": y_pred for index, y_pred in enumerate(pool, 1)}
    result = ensembler.blend(named, y, metric="rmse", search="greedy_blend", holdout=0)
    headers = (
        summary_tables.build_steps_table(result.steps, "rmse").header,
        summary_tables.build_members_table(result.record, 10).header,
    )
    assert [*("height" in header for header in headers), bool(result.report_data.view_scores)] == [is_view] * 3
