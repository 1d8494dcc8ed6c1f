import numpy as np
import polars as pl
import pytest

import ensembler
from ensembler.errors import Cancelled, InputError, PluginError, RecipeError
from ensembler.io.row_relations import resolve_relations
from ensembler.runtime.progress import track_progress
from table_samples import LetterCounts, count_letters, load_table_dataset, make_tickets


class NonFiniteEncoder(LetterCounts):
    def load_text_function(self):
        return lambda texts: np.full((len(texts), 2), np.nan)


@pytest.fixture(autouse=True)
def clear_encoder_calls():
    LetterCounts.batches.clear()
    LetterCounts.load_counts.clear()


def get_values(dataset, name):
    return dataset.pool.values[dataset.pool.names.index(name)]


def test_table_dataset_has_a_candidate_and_a_cost_for_each_column_and_backbone():
    dataset = load_table_dataset(make_tickets(title=make_tickets(seed=1)["body"]), backbones=[LetterCounts()])
    expected = ("body_letters", "body_ngrams", "tabular", "title_letters", "title_ngrams")
    assert dataset.pool.names == expected and all(dataset.costs[name] > 0 for name in expected)


def test_text_embeddings_equal_the_encoder_output_in_row_order():
    bodies = [*make_tickets(57)["body"], "", None, "NA card"]
    dataset = load_table_dataset(make_tickets(body=bodies), backbones=[LetterCounts()])
    np.testing.assert_array_equal(get_values(dataset, "body_letters"), count_letters([body or "" for body in bodies]))


def test_text_embeddings_are_cached_by_content():
    load_table_dataset(make_tickets(), backbones=[LetterCounts()])
    load_table_dataset(make_tickets().reverse().rename({"body": "message"}), backbones=[LetterCounts()])
    assert len(LetterCounts.load_counts) == 1
    load_table_dataset(make_tickets(seed=1), backbones=[LetterCounts()])
    assert len(LetterCounts.load_counts) == 2


def test_text_embedding_resumes_after_cancellation():
    def cancel_embedding(progress):
        if progress.stage == "embedding":
            raise Cancelled("cancelled")

    tickets = make_tickets(300)
    with pytest.raises(Cancelled), track_progress(cancel_embedding):
        load_table_dataset(tickets, backbones=[LetterCounts()])
    LetterCounts.batches.clear()
    dataset = load_table_dataset(tickets, backbones=[LetterCounts()])
    assert max(map(len, LetterCounts.batches)) == tickets["body"].n_unique() - 256
    np.testing.assert_array_equal(get_values(dataset, "body_letters"), count_letters(tickets["body"]))


def test_text_encoder_with_non_finite_output_is_rejected():
    with pytest.raises(PluginError, match="NaN or infinity for the text"):
        load_table_dataset(make_tickets(), backbones=[NonFiniteEncoder()])


def test_table_embeddings_do_not_depend_on_the_labels():
    tickets = make_tickets()
    first, second = (load_table_dataset(table) for table in (tickets, tickets.with_columns(pl.col("queue").reverse())))
    assert all(map(np.array_equal, first.pool.values, second.pool.values))


def test_table_dataset_drops_rows_without_a_label():
    tickets = make_tickets(queue=pl.when(pl.col("plan") != "plus").then("queue"))
    dataset = load_table_dataset(tickets, backbones=[LetterCounts()])
    assert dataset.ids.equals(tickets.drop_nulls()["ticket_id"])
    np.testing.assert_array_equal(get_values(dataset, "body_letters"), count_letters(tickets.drop_nulls()["body"]))


def test_duplicate_texts_share_a_group_and_empty_texts_do_not():
    bodies = make_tickets()["body"].to_list()
    bodies[1:4] = [bodies[0].upper(), "", ""]
    groups = resolve_relations(load_table_dataset(make_tickets(body=bodies)), True).labels.groups
    assert groups[0] == groups[1] and len(set(groups)) == 59


def test_repeated_tabular_values_are_not_duplicates():
    generator = np.random.default_rng(0)
    tickets = make_tickets(2000, age=generator.integers(200, size=2000)).select("age", "plan", "queue")
    assert resolve_relations(load_table_dataset(tickets), True).labels.groups is None


def test_fold_column_that_splits_a_group_is_rejected():
    tickets = make_tickets(part=np.arange(60) % 2, user=np.arange(60) // 4)
    with pytest.raises(InputError, match="fold column splits"):
        resolve_relations(load_table_dataset(tickets, {"target": "queue", "fold": "part", "group": "user"}), True)


def test_test_rows_and_labels_follow_the_sample_submission():
    test = make_tickets(10, seed=1)
    test.select("ticket_id", queue=pl.lit("cards")).reverse().write_csv("sample.csv")
    dataset = load_table_dataset(make_tickets(), sample="sample.csv", test=test, backbones=[LetterCounts()])
    np.testing.assert_array_equal(dataset.test(["body_letters"]).values[0], count_letters(test["body"].reverse()))
    assert np.array(dataset.labels.classes)[dataset.test_labels.y].tolist() == test["queue"].reverse().to_list()


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"text": (), "tabular": ()}, InputError, "no column of features"),
        ({"text": (), "backbones": [LetterCounts()]}, InputError, "modality 'text'"),
        ({"backbones": [LetterCounts(), LetterCounts()]}, RecipeError, "named 'body_letters'"),
        ({"image": "ticket_id"}, InputError, "no image backbone"),
        ({"test": make_tickets(amount=pl.lit("a lot"))}, InputError, "expected a plain number"),
    ],
)
def test_table_dataset_rejects_invalid_options(options, error_type, message):
    with pytest.raises(error_type, match=message):
        load_table_dataset(make_tickets(), **options)


@pytest.mark.parametrize(("signal_column", "expected"), [("body", ()), ("price", ("tabular",))])
def test_table_lead_is_suspect_only_for_tabular_columns(signal_column, expected):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    signals = {name: y if name == signal_column else rng.permutation(y) for name in ("body", "price")}
    bodies = [f"ticket {row} on my {('card', 'loan')[label]}" for row, label in enumerate(signals["body"])]
    table = pl.DataFrame({"body": bodies, "price": rng.normal(3.0 * signals["price"]), "label": y})
    assert ensembler.fit(table, target="label", backbones=[], holdout=0).record.suspects == expected


@pytest.mark.parametrize("copy_count", [0, 3])
def test_table_notes_count_test_rows_that_repeat_training_rows(copy_count):
    tickets = make_tickets()
    test = pl.concat([tickets[:copy_count], make_tickets(10, seed=1)])
    notes = [note for note in load_table_dataset(tickets, test=test).notes if "optimistic" in note]
    assert notes == ["The test score is optimistic: 3 test rows also in the training table."][:copy_count]
