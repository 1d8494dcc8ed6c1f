import subprocess
import sys
from pathlib import Path

import pytest

from ensembler.data.options import LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements
from ensembler.errors import InputError
from ensembler_plugins.sources.predictions import Predictions

FILES = {
    "oof_a.csv": "id,y,pred\n1,0,0.2\n2,1,0.7\n",
    "oof_b.csv": "id,y,pred\n1,0,0.2\n2,1,inf\n",
    "oof_c.csv": "id,y,pred\n1,0,0.2\n3,1,0.7\n",
    "sub_a.csv": "id,y\n8,0.4\n",
}


@pytest.fixture
def source():
    for name, text in FILES.items():
        Path(name).write_text(text)
    return Predictions(files="oof_*.csv", test="sub_*.csv")


def test_inspect_files_lists_errors_and_keeps_usable_candidates(source):
    inspection = source.inspect_files(LabelOptions(), SubmissionOptions(), None)
    assert [Path(error.split()[0]).name for error in inspection.errors] == ["oof_b.csv", "oof_c.csv"]
    assert inspection.dataset.pool.names == ("oof_a",)
    assert inspection.dataset.labels.task == "binary"
    first = inspection.candidates[0]
    assert (first.id_column, first.label_columns, first.prediction_columns) == ("id", ("y",), ("pred",))
    assert [path.name for path in first.test_files] == ["sub_a.csv"]


def test_inspect_files_names_column_rule_with_and_without_cache(source):
    parsed, cached = (source.inspect_files(LabelOptions(), SubmissionOptions(), None) for _ in range(2))
    assert parsed.candidates[0].column_rule == cached.candidates[0].column_rule != ""


def test_load_raises_combined_error(source):
    with pytest.raises(InputError, match=r"(?s)2 problems.*oof_b\.csv.*oof_c\.csv"):
        source.load(
            LabelOptions(), SubmissionOptions(), MetricRequirements("accuracy", frozenset({"binary"}), "decisions")
        )


def test_source_import_loads_no_table_library():
    code = "import sys, ensembler_plugins.sources; print({'polars', 'clevercsv'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
