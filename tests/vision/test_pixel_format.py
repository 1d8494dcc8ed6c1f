import json
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from ensembler.errors import InputError, RecipeError
from ensembler.vision.extractor import load_extractor
from zoo_samples import (
    get_sample_registry,
    get_single_embedding,
    load_image_dataset,
    make_noise_image,
    run_embed,
    save_image,
)

RAMP = np.linspace(0, 1, 64).reshape(8, 8)


def save_ramp(path, maximum, minimum=0, dtype=np.uint16):
    return save_image(path, np.rint(minimum + RAMP * (maximum - minimum)).astype(dtype))


def save_16_bit_png(path, values):
    """Pillow cannot write 16-bit color."""
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channel_count], 0, 0, 0)
    scanlines = b"".join(b"\0" + spec.astype(">u2").tobytes() for spec in values)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def save_extractor(maximum):
    """Save the extractor of a training set whose largest value is `maximum` into the directory `run`."""
    for index, name in enumerate(["cat/a.png", "cat/b.png", "dog/c.png", "dog/d.png"]):
        save_ramp(f"train/{name}", maximum - index, dtype=np.uint8 if maximum == 255 else np.uint16)
    extractor = load_image_dataset("train").extractor(["pixels_8x8"])
    Path("run").mkdir()
    for name, write_file in extractor.get_file_writers().items():
        with Path("run", name).open("wb") as file:
            write_file(file)
    return extractor


def compute_maxima(features):
    return np.max(features, axis=1).tolist()


@pytest.mark.parametrize(
    ("name", "dtype", "maximum"),
    [("a.png", np.uint16, 4095), ("a.tif", np.int32, 255), ("a.pgm", np.uint16, 1023), ("a.tif", np.uint16, 65535)],
)
def test_embed_maps_inferred_range_to_8_bits(name, dtype, maximum):
    save_ramp(f"images/{name}", maximum, dtype=dtype)
    np.testing.assert_allclose(get_single_embedding(run_embed("images"))[0, ::3], RAMP.ravel() * 255, atol=0.65)


@pytest.mark.parametrize("channels", [[0, 1, 2], [0, 1, 2, 3], [0, 3]])
def test_embed_reads_12_bit_color_png(channels):
    values = np.dstack([np.rint(make_noise_image(0) / 255 * 4095), np.full((8, 8), 65535)])
    save_16_bit_png("images/a.png", values[..., channels])
    expected = make_noise_image(0)[..., [0, 0, 0] if len(channels) == 2 else [0, 1, 2]]
    np.testing.assert_array_equal(get_single_embedding(run_embed("images"))[0], expected.ravel())


def test_embed_reads_12_bit_color_ppm():
    Path("images").mkdir()
    Path("images/a.ppm").write_bytes(
        b"P6 8 8 65535\n" + np.rint(make_noise_image(0) / 255 * 4095).astype(">u2").tobytes()
    )
    np.testing.assert_array_equal(get_single_embedding(run_embed("images"))[0], make_noise_image(0).ravel())


def test_embed_applies_one_range_to_training_and_test_images():
    for path, maximum in {"train/a.png": 4000, "train/b.png": 803, "test/c.png": 241}.items():
        save_ramp(path, maximum)
    embeddings = run_embed("train", test="test")
    assert (
        compute_maxima(get_single_embedding(embeddings)),
        compute_maxima(get_single_embedding(embeddings.test)),
    ) == ([249, 50], [15])


def test_cache_key_includes_inferred_range():
    for path, maximum in {"12-bit/a.png": 4095, "10-bit/a.png": 1023, "test/c.png": 803}.items():
        save_ramp(path, maximum)
    assert [
        compute_maxima(get_single_embedding(run_embed(path, test="test").test)) for path in ("12-bit", "10-bit")
    ] == [[50], [200]]


def test_restored_extractor_applies_training_range():
    save_extractor(4095)
    assert compute_maxima(
        load_extractor("run", get_sample_registry()).embed_images(save_ramp("a.png", 803)).values[0]
    ) == [50]


@pytest.mark.parametrize(("maximum", "message"), [(1023, "set the range 0 to 1023"), (255, "white is unknown")])
def test_extractor_rejects_image_outside_training_range(maximum, message):
    with pytest.raises(InputError, match=f"a.png has values up to 3000.*{message}.*pixel_range=.0,4095"):
        save_extractor(maximum).embed_images(save_ramp("a.png", 3000))


def test_extractor_of_8_bit_run_accepts_full_16_bit_range():
    assert compute_maxima(save_extractor(255).embed_images(save_ramp("a.png", 200 * 257)).values[0]) == [200]


@pytest.mark.parametrize("is_pickled", [False, True])
def test_format_1_extractor_keeps_its_decoding(is_pickled):
    extractor = save_extractor(4095)
    if is_pickled:
        del extractor.pixel_format
        extractor = pickle.loads(pickle.dumps(extractor))
    else:
        record = json.loads(Path("run/extractor.json").read_text())
        del record["pixel_format"]
        Path("run/extractor.json").write_text(json.dumps(record | {"format": 1}))
        extractor = load_extractor("run", get_sample_registry())
    save_ramp("new/gray.png", 4095)
    save_16_bit_png("new/rgb.png", np.full((8, 8, 3), 4095))
    save_image("new/transparent.png", np.dstack([0 * make_noise_image(0), make_noise_image(0)[..., 0]]))
    assert compute_maxima(extractor.embed_images("new").values[0]) == [16, 15, 0]


@pytest.mark.parametrize("extrema", [[(29000, 31000)], [(0, 4095 - index) for index in range(11)] + [(0, 65535)]])
def test_embed_rejects_range_that_loses_most_levels(extrema):
    for index, (minimum, maximum) in enumerate(extrema):
        save_ramp(f"images/{index}.png", maximum, minimum)
    with pytest.raises(InputError, match=r"at most 16 of 256 levels.*pixel_range=\[{},{}\]".format(*extrema[0])):
        run_embed("images")


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixel_range_option_scales_and_clips(dtype):
    path = save_ramp("images/a.tif", 600, -400, dtype)
    expected = np.clip(np.rint(-400 + RAMP * 1000) + 100, 0, 255)
    np.testing.assert_array_equal(
        get_single_embedding(run_embed(path.parent, pixel_range=[-100, 155]))[0, ::3], expected.ravel()
    )


def test_pixel_range_option_rejects_reversed_bounds():
    with pytest.raises(RecipeError, match="black < white"):
        run_embed(".", pixel_range=[5, 5])


@pytest.mark.parametrize(("background", "expected"), [(255, [7, 255]), (None, [7, 7])])
def test_background_option_sets_transparent_pixels(background, expected):
    save_image("images/a.png", np.dstack([np.full((8, 8, 3), 7), 255 * np.eye(8)]).astype(np.uint8))
    assert get_single_embedding(run_embed("images", background=background))[0, :6:3].tolist() == expected


def test_training_on_12_bit_images_equals_training_on_8_bit_images():
    names = [f"{index:02}.png" for index in range(12)]
    Path("leaves.csv").write_text("id,label,fold\n" + "".join(f"{n},{i % 2},{i // 6}\n" for i, n in enumerate(names)))
    predictions = []
    for dtype, maximum in ((np.uint8, 255), (np.uint16, 4095)):
        for index, name in enumerate(names):
            save_image(f"leaves/{name}", np.rint(make_noise_image(index)[..., 0] / 255 * maximum).astype(dtype))
        train = {"epochs": 1, "augment": False}  # Augmentation is seeded by each file's digest.
        dataset = load_image_dataset("leaves", {"path": "leaves.csv", "fold": "fold", "target": "label"}, train=train)
        predictions.append(dataset.extractor(["pixels_8x8"]).embed_images("leaves", dataset.layout).values[0])
    np.testing.assert_allclose(*predictions, atol=1e-6)
