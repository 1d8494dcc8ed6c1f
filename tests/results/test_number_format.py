import pytest

from ensembler.results.number_format import choose_score_format, format_gain_with_percent, format_percent_column


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([17.368655, 17.56006], ["17.37", "17.56"]),
        ([0.9912341, 0.9912712], ["0.991234", "0.991271"]),
        ([0.5, 0.5 + 1e-15], ["0.5000", "0.5000"]),
        ([123456.78, 130000.0], ["123,457", "130,000"]),
        ([1.23456e-9, 1.5e-9], ["1.235e-09", "1.500e-09"]),
        ([0.0], ["0.000"]),
    ],
)
def test_score_format_resolves_differences(scores, expected):
    assert [format(score, choose_score_format(scores)) for score in scores] == expected


@pytest.mark.parametrize(
    ("gain", "reference", "expected"),
    [
        (0.191405, 17.56, "+0.19 (+1.1%)"),
        (-0.0996, -0.5, "-0.10 (-20%)"),
        (12345.6, 1e6, "+12,346 (+1.2%)"),
        (3e-7, 1e-5, "+3.0e-07 (+3.0%)"),
        (1e-17, 0.5, "0"),
        (0.25, 0, "+0.25"),
    ],
)
def test_format_gain_with_percent_keeps_two_digits(gain, reference, expected):
    assert format_gain_with_percent(gain, reference) == expected


def test_format_percent_column_aligns_decimals():
    assert format_percent_column([0.25, -0.0011, 0, 1], [2, 10, 1, 0]) == ["+12.500%", "-0.011%", "+0.000%", "n/a"]
