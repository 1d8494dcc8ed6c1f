import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from ensembler.errors import InputError
from ensembler.utils import hashing
from ensembler.vision.decoding import decode_image, measure_extrema
from ensembler.vision.pixel_format import PixelFormat
from zoo_samples import make_noise_image, save_image

RGB = make_noise_image(0, 6, 9)
GRAY = RGB[..., 0]
OPAQUE = np.full_like(GRAY, 255)
GRAY_AS_RGB = np.repeat(GRAY[..., None], 3, axis=2)


def decode_file(path):
    return np.asarray(decode_image(Path(path), hashing.hash_file(Path(path))))


def make_palette_image():
    image = Image.fromarray(np.arange(54, dtype=np.uint8).reshape(6, 9))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("grey.png", Image.fromarray(GRAY), {}, GRAY_AS_RGB),
        ("grey-alpha.png", Image.fromarray(np.dstack([GRAY, OPAQUE])), {}, GRAY_AS_RGB),
        ("16-bit.png", Image.fromarray(GRAY.astype(np.uint16) * 257), {}, GRAY_AS_RGB),
        ("16-bit.tif", Image.fromarray(GRAY.astype(np.uint16) * 257), {}, GRAY_AS_RGB),
        ("palette.png", make_palette_image(), {"transparency": b"\xff" * 54}, RGB),
        ("rgba.png", Image.fromarray(np.dstack([RGB, OPAQUE])), {}, RGB),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), {}, RGB),
        ("plain.webp", Image.fromarray(RGB), {"lossless": True}, RGB),
        ("misnamed.JPG", Image.fromarray(RGB), {"format": "PNG"}, RGB),
    ],
)
def test_decode_converts_mode_to_rgb(name, image, options, expected):
    image.save(name, **options)
    np.testing.assert_array_equal(decode_file(name), expected)


def test_decode_does_not_invert_cmyk_jpeg():
    Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK").save("a.jpg", quality=100)
    np.testing.assert_allclose(decode_file("a.jpg")[4, 4], (200, 30, 90), atol=2)


@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, 3)])
def test_decode_applies_exif_orientation(orientation, rotation_count):
    exif = Image.Exif()
    exif[0x0112] = orientation
    expected = np.kron(make_noise_image(0, 2, 3), np.ones((16, 16, 1), np.uint8))
    Image.fromarray(np.rot90(expected, rotation_count)).save("a.jpg", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(decode_file("a.jpg"), expected, atol=4)


@pytest.mark.parametrize("read_image", [decode_image, measure_extrema])
@pytest.mark.parametrize(
    ("corrupt_bytes", "cause"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "it is empty"),
        (lambda data: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not in one of the formats"),
    ],
)
def test_decode_rejects_corrupt_file(corrupt_bytes, cause, read_image):
    path = save_image("a.jpg", make_noise_image(0, 64, 64))
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(InputError, match=f"a.jpg.*{cause}"):
        read_image(path, hashing.hash_file(path), PixelFormat())


def test_measure_extrema_rejects_float_pixels_without_range():
    path = save_image("a.tif", GRAY / np.float32(255))
    with pytest.raises(InputError, match="not 8-bit or 16-bit.*candidates.pixel_range"):
        measure_extrema(path, hashing.hash_file(path), PixelFormat())


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0\x08"])
def test_decode_ignores_malformed_exif(name, exif):
    Image.fromarray(RGB).save(name, exif=exif, lossless=True)
    np.testing.assert_array_equal(decode_file(name), RGB)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("level", [0, 255])
def test_decode_composites_alpha_on_gray(level, mode):
    Image.fromarray(np.dstack([np.full_like(RGB, level), GRAY])).convert(mode).save("a.png")
    np.testing.assert_allclose(decode_file("a.png"), 128 + (level - 128) * (GRAY_AS_RGB / 255), atol=0.5)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", np.uint8), ("a.gif", np.uint8), ("a.png", np.uint16)])
def test_decode_composites_transparent_color_on_gray(name, dtype):
    white = int(np.iinfo(dtype).max)
    Image.fromarray(np.array([[0, white]], dtype)).save(name, transparency=white)
    assert decode_file(name)[0, :, 0].tolist() == [0, 128]


@pytest.mark.parametrize(("colors", "expected"), [(RGB, RGB), (0 * RGB, np.full_like(RGB, 128))])
def test_decode_distinguishes_unused_alpha_from_blank_image(colors, expected):
    np.testing.assert_array_equal(decode_file(save_image("a.png", np.dstack([colors, 0 * OPAQUE]))), expected)


def test_decode_rejects_file_modified_during_run():
    digest = hashing.hash_file(save_image("a.png", make_noise_image(0)))
    with pytest.raises(InputError, match="changed during the run"):
        decode_image(save_image("a.png", make_noise_image(1)), digest)


def test_decode_rejects_planar_16_bit_tiff():
    path = save_image("a.tif", RGB)
    planar_tag = struct.pack("<HHI", TiffImagePlugin.PLANAR_CONFIGURATION, 3, 1)
    data = path.read_bytes().replace(planar_tag + b"\x01", planar_tag + b"\x02")
    path.write_bytes(data.replace(b"\x08\0" * 3, b"\x10\0" * 3, 1))  # BitsPerSample
    with pytest.raises(InputError, match="a.tif.*separate planes"):
        decode_file(path)
