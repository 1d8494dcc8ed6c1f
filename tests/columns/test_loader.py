import numpy as np
import polars as pl
import pytest

from ensembler.errors import InputError
from table_samples import inspect_tickets, make_tickets

IS_CARDS = pl.col("queue") == "cards"


def test_inspect_table_describes_each_role():
    tickets = make_tickets(fold=np.arange(60) % 3, patient=np.arange(60) % 6, importance=np.linspace(1, 2, 60))
    table = inspect_tickets(tickets, {"target": "queue", "weight": "importance"})
    assert table.roles.describe() == (
        "Columns: text: body; tabular: amount, plan; ignored: ticket_id (id), fold (fold), patient (group), "
        "importance (weight)."
    )


def test_inspect_table_takes_splits_from_column_names():
    labels = inspect_tickets(make_tickets(fold=np.arange(60) % 3, patient=np.arange(60) % 6)).label_table.labels
    assert (labels.folds == np.arange(60) % 3).all() and (labels.groups == np.arange(60) % 6).all()


def test_inspect_table_does_not_take_leading_text_for_an_id():
    tickets = make_tickets().select("body", "queue")
    table = inspect_tickets(pl.concat([tickets, tickets[:2]]), {"task": "binary"})
    assert (table.roles.text, table.label_table.layout.id, table.label_table.layout.target) == (
        ("body",),
        None,
        ("queue",),
    )


def test_inspect_table_accepts_repeated_ids():
    tickets = make_tickets()
    assert inspect_tickets(pl.concat([tickets, tickets[:2]])).roles.roles["ticket_id"] == "id"


def test_inspect_table_aligns_a_labels_file_by_id():
    tickets = make_tickets()
    tickets.select("ticket_id", "queue").reverse().write_csv("labels.csv")
    table = inspect_tickets(tickets.drop("queue"), {"path": "labels.csv"})
    assert table.rows.read_texts("body") == tickets["body"].reverse().to_list()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tabular": ()}, ("body",)),
        ({"text": (), "tabular": "plan"}, ("plan",)),
        ({"exclude": ("a*", "body")}, ("plan",)),
        ({"text": "Ticket ID"}, ("ticket_id", "amount", "plan")),
        ({"test": make_tickets().drop("amount")}, ("body", "plan")),
    ],
)
def test_inspect_table_options_override_inference(options, expected):
    assert inspect_tickets(make_tickets(), **options).roles.features == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "bdy"}, "no column 'bdy'.*Did you mean 'body'"),
        ({"exclude": "x*"}, r"no column 'x\*'"),
        ({"text": "plan", "tabular": "plan"}, "both text and tabular"),
        ({"tabular": "queue"}, "'queue' is the target"),
    ],
)
def test_inspect_table_rejects_invalid_roles(options, message):
    with pytest.raises(InputError, match=message):
        inspect_tickets(make_tickets(), **options)


@pytest.mark.parametrize(
    "copy",
    [
        IS_CARDS,
        IS_CARDS * 2.5,
        pl.col("queue") + " and related questions",
        pl.when(IS_CARDS).then(1),
        pl.when(pl.col("plan") != "basic").then(IS_CARDS * 3),
        pl.when(pl.col("plan") != "basic").then("queue"),
    ],
)
def test_inspect_table_rejects_a_copy_of_the_classes(copy):
    with pytest.raises(InputError, match="'team' is a copy of the labels.*--exclude"):
        inspect_tickets(make_tickets(team=copy))


def test_inspect_table_rejects_a_transformed_regression_target():
    with pytest.raises(InputError, match="'cost' is a copy of the labels"):
        inspect_tickets(make_tickets(cost=pl.col("amount").log()), {"target": "amount"})


def test_inspect_table_accepts_text_in_a_table_sorted_by_its_target():
    assert "body" in inspect_tickets(make_tickets(amount=np.linspace(0, 1, 60)), {"target": "amount"}).roles.features


@pytest.mark.parametrize("name", ["queue_code", "label_text"])
def test_inspect_table_ignores_a_copy_named_like_the_target(name):
    assert inspect_tickets(make_tickets(**{name: IS_CARDS * 1})).roles.roles[name] == "copy of the labels"


def test_inspect_table_ignores_row_numbers_of_a_table_sorted_by_class():
    tickets = make_tickets().sort("queue").with_row_index("line")
    assert inspect_tickets(tickets).roles.roles["line"] == "row number"


def test_inspect_table_warns_of_a_subclass_column():
    (note,) = inspect_tickets(make_tickets(100, team=pl.col("queue") + pl.col("plan"))).notes
    assert "'team' occurs in only one class" in note


def test_inspect_table_reports_text_among_numbers():
    (note,) = inspect_tickets(make_tickets(age=["about 30", "NA", *map(str, np.arange(58) // 2)])).notes
    assert note.endswith("'about 30' in age.")


def test_inspect_table_matches_bare_labels_by_position():
    tickets = pl.concat([make_tickets()] * 2)
    tickets.select("queue").write_csv("labels.csv")
    assert inspect_tickets(tickets.select("body"), {"path": "labels.csv"}).roles.features == ("body",)


def test_inspect_table_accepts_a_repeated_pandas_index():
    tickets = make_tickets().drop("ticket_id").to_pandas().set_axis(np.arange(60) // 2)
    assert inspect_tickets(tickets).roles.features == ("body", "amount", "plan")
