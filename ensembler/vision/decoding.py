"""Decodes image files to 8-bit RGB with their EXIF orientation applied."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.utils import hashing
from ensembler.vision.pixel_format import DEFAULT_PIXEL_FORMAT, MAX_8_BIT, MAX_16_BIT, Extrema, PixelFormat

LoadedImage: TypeAlias = tuple[Image.Image, Array | None]
"""The oriented image and, if it has more than 8 bits per channel, its gray or RGB values at full depth."""

IMAGE_SUFFIXES = frozenset([".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"])
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
"""Pillow detects formats by content, and would pass a PostScript file named `a.jpg` to an interpreter."""
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{bands};16{byte_order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX")
    for byte_order, opposite in _OPPOSITE_BYTE_ORDER.items()
} | {"LA;16B": "RGBA"}
"""Pillow keeps only the high byte of 16-bit color samples. For each such raw mode, one that unpacks the low byte."""
_SEPARATE_PLANES = 2
"""The value of the TIFF tag PlanarConfiguration for one plane per channel."""
_PPM_16_BIT_CODEC = ("ppm", ("RGB", MAX_16_BIT))
"""This codec rounds samples to 8 bits, so the raw codec replaces it."""


@contextmanager
def translate_decoding_errors(origin: object) -> Iterator[None]:
    """Convert any error into an `InputError` that names `origin`."""
    try:
        yield
        return
    except UnidentifiedImageError:
        cause = f"it is not in one of the formats {', '.join(_IMAGE_FORMATS)}"
    except Exception as error:  # Pillow's decoders fail in many ways.
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    raise InputError(f"{origin} cannot be read as an image: {cause}.")


def _read_verified_bytes(path: Path, digest: str) -> bytes:
    if hashing.hash_bytes(data := path.read_bytes()) != digest:
        raise ValueError("it changed during the run")
    return data


def load_with_orientation(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # Malformed EXIF raises many error types, and does not affect the pixels.
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _get_raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _replace_raw_mode(tile: Any, raw_mode: str) -> Any:
    return tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)


def _open_image(data: bytes, pixel_format: PixelFormat) -> ImageFile.ImageFile:
    if not data:
        raise ValueError("it is empty")
    image = Image.open(BytesIO(data), formats=_IMAGE_FORMATS)
    if pixel_format.version == 1:
        return image
    if isinstance(image, TiffImagePlugin.TiffImageFile) and len(image.getbands()) > 1:
        tags = image.tag_v2
        is_planar = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == _SEPARATE_PLANES
        if is_planar and 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ()):
            raise ValueError("Pillow misreads 16-bit color in separate planes. Save it with interleaved channels")
    if [(tile.codec_name, tile.args) for tile in image.tile] == [_PPM_16_BIT_CODEC]:
        image.tile = [image.tile[0]._replace(codec_name="raw", args="RGB;16B")]
    return image


def _has_16_bit_color(image: ImageFile.ImageFile, pixel_format: PixelFormat) -> bool:
    return pixel_format.version > 1 and bool(image.tile) and _get_raw_mode(image.tile[0]) in _LOW_BYTE_RAW_MODES


def has_wide_mode(image: Image.Image) -> bool:
    """Whether Pillow holds the image at more than 8 bits, which it does only for gray images."""
    return image.mode.startswith(("I", "F"))


def has_high_bit_depth(data: bytes, pixel_format: PixelFormat) -> bool:
    """Whether the file has more than 8 bits per channel, by its header."""
    image = _open_image(data, pixel_format)
    return has_wide_mode(image) or _has_16_bit_color(image, pixel_format)


def load_encoded_image(data: bytes, pixel_format: PixelFormat, draft: bool) -> LoadedImage:
    """With `draft`, a JPEG is decoded at a lower resolution, which is enough to validate it."""
    image = _open_image(data, pixel_format)
    raw_mode = _get_raw_mode(image.tile[0]) if _has_16_bit_color(image, pixel_format) else None
    if draft:
        image.draft(None, (1, 1))
    load_with_orientation(image)
    if has_wide_mode(image):
        return image, np.asarray(image)
    if raw_mode is None:
        return image, None
    low_image = _open_image(data, pixel_format)
    low_image.tile = [_replace_raw_mode(tile, _LOW_BYTE_RAW_MODES[raw_mode]) for tile in low_image.tile]
    low_bytes = np.asarray(load_with_orientation(low_image))[..., slice(1, 2) if raw_mode == "LA;16B" else slice(3)]
    return image, np.asarray(image)[..., :3].astype(np.uint16) << 8 | low_bytes


def _rescale_values(image: Image.Image, values: Array, pixel_format: PixelFormat) -> Image.Image:
    """Map `pixel_range` to 0-255, keeping any transparency of `image`."""
    black, white = pixel_format.pixel_range or (0, MAX_16_BIT)
    scaled = (values.astype(np.float64) - black) * (MAX_8_BIT / (white - black))
    result = Image.fromarray(np.rint(scaled).clip(0, MAX_8_BIT).astype(np.uint8))
    if "A" in image.getbands():
        result.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        result.putalpha(Image.fromarray((np.atleast_3d(values) != image.info["transparency"]).any(axis=2)))
    return result


def _flatten_alpha(image: Image.Image, background: int | None) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    colors, alpha = image.convert("RGB"), image.getchannel("A")
    # Some encoders leave an unused alpha channel at zero. A blank drawing differs from that by having one color.
    if background is None or (alpha.getbbox() is None and colors.getcolors(1) is None):
        return colors
    return Image.composite(colors, Image.new("RGB", image.size, (background,) * 3), alpha)


def validate_pixels(image: Image.Image, values: Array | None, pixel_format: PixelFormat) -> Extrema | None:
    """Verify that a `LoadedImage` can be converted. Return its extrema if it has more than 8 bits per channel."""
    if values is None:
        _flatten_alpha(image, None)
        return None
    if not np.isfinite(values).all():
        raise ValueError("it has NaN or infinite pixels")
    low, high = float(values.min()), float(values.max())
    if not pixel_format.clip and (values.dtype.kind == "f" or low < 0 or high > MAX_16_BIT):
        raise ValueError(
            f"its pixels ({values.dtype}, {low:g} to {high:g}) are not 8-bit or 16-bit integers. Set the "
            "values of black and white with candidates.pixel_range"
        )
    return low, high


def convert_to_rgb(image: Image.Image, values: Array | None, pixel_format: PixelFormat) -> Image.Image:
    """Return a `LoadedImage` as 8-bit RGB."""
    if values is not None:
        image = _rescale_values(image, values, pixel_format)
    return _flatten_alpha(image, pixel_format.background)


def measure_extrema(path: Path, digest: str, pixel_format: PixelFormat) -> Extrema | None:
    """Verify that the file can be decoded. Return its extrema if it has more than 8 bits per channel."""
    with translate_decoding_errors(path):
        data = _read_verified_bytes(path, digest)
        return validate_pixels(*load_encoded_image(data, pixel_format, draft=True), pixel_format)


def decode_image(path: Path, digest: str, pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT) -> Image.Image:
    """Return the file as 8-bit RGB, after verifying that its content still matches `digest`."""
    with translate_decoding_errors(path):
        data = _read_verified_bytes(path, digest)
        return convert_to_rgb(*load_encoded_image(data, pixel_format, draft=False), pixel_format)
