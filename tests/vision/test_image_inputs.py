from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from ensembler.errors import InputError
from ensembler.utils.hashing import hash_file
from ensembler.vision.decoding import decode_image
from ensembler.vision.image_inputs import contains_images, list_image_inputs
from ensembler.vision.pixel_format import DEFAULT_PIXEL_FORMAT, PixelFormat
from zoo_samples import make_noise_image, save_image

RGB = make_noise_image(0, 6, 9)
RGBA = np.dstack([RGB, make_noise_image(1, 6, 9)[..., 0]])
RGB_12_BIT = RGB.astype(np.uint16) * 16 + 7
FORMAT_12_BIT = PixelFormat(pixel_range=(0, 4095))


def decode_input(content, pixel_format=DEFAULT_PIXEL_FORMAT):
    (image,) = list_image_inputs(content)
    image.measure_extrema(pixel_format, is_thorough=False)
    return np.asarray(image.decode_rgb(pixel_format))


def decode_file(path, pixel_format=DEFAULT_PIXEL_FORMAT):
    return np.asarray(decode_image(path, hash_file(path), pixel_format))


def open_and_load(path):
    with Image.open(path) as image:
        image.load()
    return image


def save_rotated_image(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(RGB).save(path, exif=exif)
    return Path(path)


def save_palette_image():
    Image.fromarray(RGB).quantize(4).save("a.png", transparency=1)
    return Path("a.png")


def save_12_bit_color_image():
    Path("a.ppm").write_bytes(b"P6 9 6 65535\n" + RGB_12_BIT.astype(">u2").tobytes())
    return Path("a.ppm")


@pytest.mark.parametrize(
    "read_file", [str, Path.read_bytes, open_and_load, lambda path: Image.open(BytesIO(path.read_bytes()))]
)
@pytest.mark.parametrize(
    "save_file",
    [
        lambda: save_rotated_image("a.jpg"),
        lambda: save_rotated_image("a.png"),
        lambda: save_rotated_image("a.tif"),
        lambda: save_image("a.png", RGBA),
        lambda: save_image("a.png", RGB[..., 0]),
        lambda: save_image("a.png", RGB_12_BIT[..., 0]),
        save_palette_image,
        save_12_bit_color_image,
    ],
)
def test_image_input_in_any_form_equals_training_file_on_every_call(save_file, read_file):
    content = read_file(path := save_file())
    for _ in range(2):
        np.testing.assert_array_equal(decode_input(content, FORMAT_12_BIT), decode_file(path, FORMAT_12_BIT))


def test_image_input_uses_edited_pixels_of_16_bit_color_image():
    image = open_and_load(save_12_bit_color_image())
    image.paste((1, 2, 3), (0, 0, 9, 6))
    assert (decode_input(image, FORMAT_12_BIT) == (1, 2, 3)).all()


@pytest.mark.parametrize("array", [RGB, RGBA, RGB[..., 0], RGB[..., 0] > 99, RGB_12_BIT[..., 0], RGB[::-1, :, ::-1]])
def test_array_equals_its_png_file(array):
    expected = decode_file(save_image("a.png", array), FORMAT_12_BIT)
    np.testing.assert_array_equal(decode_input(array, FORMAT_12_BIT), expected)


def test_array_with_16_bit_color_equals_its_file():
    expected = decode_file(save_12_bit_color_image(), FORMAT_12_BIT)
    np.testing.assert_array_equal(decode_input(RGB_12_BIT, FORMAT_12_BIT), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_array_in_0_to_255_equals_uint8(dtype):
    np.testing.assert_array_equal(decode_input(RGB.astype(dtype)), RGB)


def test_array_in_0_to_1_follows_pixel_range_of_user():
    np.testing.assert_array_equal(decode_input(RGB / 255, PixelFormat(pixel_range=(0, 1), clip=True)), RGB)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RGB / 255, r"input\[1\] .* look normalized, expected 0 to 255"),
        ((RGB - 120.0) / 60, "look normalized"),
        (RGB - 120.0, "outside 0 to 255"),
        (np.full((6, 9, 3), np.nan), "NaN"),
        (RGB.transpose(2, 0, 1), "channels first"),
        (RGB.transpose(2, 0, 1)[None], r"input\[1\]\[0\] .* channels first"),
        (RGB[:0], r"shape is \(0, 9, 3\)"),
        (b"text", "not in one of the formats"),
        (None, "is a NoneType"),
        ("missing.png", "no such image"),
    ],
)
def test_image_input_rejects_ambiguous_or_invalid_content(content, message):
    with pytest.raises(InputError, match=message):
        list_image_inputs([RGB, content])[1].decode_rgb(DEFAULT_PIXEL_FORMAT)


def test_array_of_unknown_depth_is_rejected_after_16_bit_training():
    with pytest.raises(InputError, match="may have 8 or 16 bits"):
        decode_input(RGB.astype(int), FORMAT_12_BIT)


@pytest.mark.parametrize(
    "inputs", [np.zeros((5, 3)), [np.zeros((5, 3))] * 2, np.zeros((2, 5, 3)), {"a": np.zeros((5, 3))}, "a.npy", []]
)
def test_contains_images_is_false_for_embeddings(inputs):
    assert not contains_images(inputs, candidate_counts={2})
