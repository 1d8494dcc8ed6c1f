"""What the column names of a table say about its content."""

from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table


def is_training_log(table: Table, layout: Layout) -> bool:
    """Whether `table` has a column such as `epoch` or `importance`, and neither the labels nor their key."""
    if layout.pred or any(table.find_column(name) is not None for name in (*as_tuple(layout.id), *layout.target)):
        return False
    return any(name_keywords.has_only_words(name, name_keywords.TRAINING_LOG) for name in table.names)


def list_integer_forecast_columns(table: Table, layout: Layout) -> tuple[str, ...]:
    """Return the integer columns that may be regression predictions, as a naive forecast of counts is."""
    return tuple(
        name
        for index, name in enumerate(table.names)
        if layout.task == "regression"
        and table.infer_kind(index) == "whole"
        and not name_keywords.has_word(name, name_keywords.PREDICTION)
    )


def has_prediction_header(table: Table, layout: Layout) -> bool:
    """Whether `table` has no header, or one that names predictions or classes."""
    if not table.has_header or len(table.names) == 1:
        return True
    keywords = name_keywords.PREDICTION | name_keywords.CLASS | {"p"}
    return any(
        name_keywords.has_word(name, keywords) or name[:1].isdigit() or name in layout.classes for name in table.names
    )
