import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from PIL import Image

import ensembler
from ensembler.cache.directory import clear_all_caches
from ensembler.cli import main
from ensembler.errors import InputError
from table_samples import LetterCounts, load_table_dataset, make_tickets, run_on_table

NEW_TICKETS = make_tickets(4, seed=1)
TEXTS = NEW_TICKETS["body"].to_list()


class MeanColor(ensembler.Encoder):
    name = "mean_color"
    size = 4

    def load_image_function(self, height, width):
        return lambda images: images.mean(axis=(1, 2))


@pytest.fixture(scope="module")
def text_result():
    return run_on_table(make_tickets(), ["body_ngrams"])


@pytest.fixture(scope="module")
def mixed_result():
    return run_on_table(make_tickets(), ["body_ngrams", "tabular"])


def write_photo_table(directory, seed):
    """Write a table whose images are brighter in one class. The first row has no image."""
    tickets = make_tickets(24, seed, photo=[None, *(f"photos/{row}.png" for row in range(1, 24))])
    Path(directory, "photos").mkdir(parents=True)
    for row, queue in enumerate(tickets["queue"]):
        Image.new("RGB", (4, 4), (row, 200 * (queue == "cards"), seed)).save(f"{directory}/photos/{row}.png")
    tickets.write_csv(f"{directory}/table.csv")
    return tickets


@pytest.mark.parametrize("convert", [list, tuple, np.array, pl.Series, lambda texts: pl.Series(texts).to_pandas()])
def test_predict_labels_from_strings(text_result, convert):
    assert text_result.predict_labels(convert(TEXTS)).tolist() == NEW_TICKETS["queue"].to_list()


@pytest.mark.parametrize("text", ["my card", "", "see the attached report.csv", "x" * 5000, "\0\ud800", "*", "."])
def test_predict_from_one_string_equals_a_list(text_result, text):
    np.testing.assert_array_equal(text_result.predict(text), text_result.predict([text]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_pandas(),
        lambda frame: frame.to_dicts(),
        lambda frame: frame.to_dict(),
        lambda frame: frame.to_pandas().to_dict("series"),
        lambda frame: frame.select("plan", "amount", Body="body").to_dict(as_series=False),
        lambda frame: frame.write_csv("new.csv", separator=";") or "new.csv",
        lambda frame: frame.write_parquet("new.parquet") or Path("new.parquet"),
        lambda frame: frame.write_excel("new.xlsx") and ["new.xlsx"],
    ],
)
def test_predict_is_equal_for_each_form_of_a_table(mixed_result, convert):
    frame = NEW_TICKETS.with_columns(amount=pl.Series([None, 1.5, 2, 3]), body=pl.Series(["NA", None, "007", "=1+1"]))
    frame = frame.with_columns(pl.col("body").str.replace("=", "x="))  # XlsxWriter would write a formula.
    np.testing.assert_array_equal(mixed_result.predict(convert(frame)), mixed_result.predict(frame))


@pytest.mark.parametrize("record", [NEW_TICKETS.row(0, named=True), NEW_TICKETS.to_pandas().iloc[0]])
def test_predict_from_one_record(text_result, record):
    np.testing.assert_array_equal(text_result.predict(record), text_result.predict(TEXTS[:1]))


def test_predict_reads_a_file_named_by_a_string_but_not_in_a_list(text_result):
    NEW_TICKETS.write_csv("new.csv")
    assert [len(text_result.predict(inputs)) for inputs in ("new.csv", ["new.csv"], [Path("new.csv")])] == [4, 1, 4]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("absent.csv", "no file 'absent.csv'.*pass it in a list"),
        ([], "no rows"),
        ([1, 2], "Expected strings"),
        (np.zeros((2, 3)), "Expected strings"),
        ({"title": ["a"]}, "lacks 'body'"),
        ({"body": [["a"]]}, "one string or number in each row"),
        ([{"body": "a"}, {"bdy": "b"}], "index 1 lacks the key 'body'"),
    ],
)
def test_predict_rejects_invalid_inputs(text_result, inputs, message):
    with pytest.raises(InputError, match=message):
        text_result.predict(inputs)


def test_predict_rejects_strings_if_members_need_other_columns(mixed_result):
    with pytest.raises(InputError, match="columns .*'amount'"):
        mixed_result.predict(TEXTS)


def test_predict_rejects_strings_if_the_table_had_two_text_columns():
    result = run_on_table(make_tickets(title=make_tickets(seed=2)["body"]), ["title_ngrams"])
    with pytest.raises(InputError, match="columns 'title'"):
        result.predict(TEXTS)


def test_text_encoder_is_loaded_once_for_concurrent_predictions():
    pickled = pickle.dumps(run_on_table(make_tickets(), ["body_letters"], backbones=[LetterCounts()]))
    result = pickle.loads(pickled)
    LetterCounts.load_counts.clear()
    with ThreadPoolExecutor(4) as executor:
        y_pred = np.concatenate(list(executor.map(result.predict, TEXTS)))
    np.testing.assert_allclose(y_pred, result.predict(TEXTS), atol=1e-6)
    assert len(LetterCounts.load_counts) == 1


def test_saved_run_predicts_from_every_kind_of_column_without_its_inputs():
    write_photo_table("train", 0)
    write_photo_table("new", 1)
    members = ["body_letters", "body_ngrams", "photo_mean_color_4x4", "tabular"]
    result = run_on_table("train/table.csv", members, "run", backbones=[LetterCounts(), MeanColor()])
    assert sorted(result.weights) == members
    expected = result.predict("new/table.csv")
    shutil.rmtree("train")
    clear_all_caches()
    loaded = ensembler.load(shutil.move("run", "moved"), trust=True)
    saved_again = ensembler.load(loaded.save("again"), trust=True)
    for restored in (loaded, saved_again, pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_array_equal(restored.predict("new/table.csv"), expected)


def test_predict_from_bare_images_equals_their_table():
    tickets = write_photo_table(".", 0)
    result = run_on_table(tickets, ["photo_mean_color_4x4"], backbones=[MeanColor()], text=[])
    expected, image = result.predict(tickets[1:3]), np.asarray(Image.open("photos/2.png"))
    for inputs in (["photos/1.png", image], [{"photo": Path("photos/1.png").read_bytes()}, {"photo": image}]):
        np.testing.assert_allclose(result.predict(inputs), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["extractor.json", "columns/0/tabular.json", "columns/1/ngrams.safetensors"])
def test_load_rejects_an_edited_file(mixed_result, name):
    path = mixed_result.save("run") / name
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(InputError, match=f"{name} is damaged"):
        ensembler.load("run")


def test_predict_command_writes_ids_and_labels(text_result):
    text_result.save("run")
    NEW_TICKETS.drop("queue", "plan").write_csv("new.csv")
    assert not main(["predict", "run", "new.csv", "--out", "out.csv"])
    assert pl.read_csv("out.csv").select("ticket_id", "queue").equals(NEW_TICKETS.select("ticket_id", "queue"))


def test_table_dataset_renders_the_thumbnail_of_each_row():
    tickets = write_photo_table(".", 0)
    render_thumbnail = load_table_dataset(tickets, backbones=[MeanColor()]).render_thumbnail
    is_bright = [Image.open(BytesIO(render_thumbnail(row))).getpixel((0, 0))[1] > 100 for row in range(1, 24)]
    assert render_thumbnail(0) is None and is_bright == (tickets["queue"][1:] == "cards").to_list()
