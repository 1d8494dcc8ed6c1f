"""The images that `predict` accepts: paths, bytes, PIL images and arrays. Each is decoded as its file would be."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.memory_loader import as_path_list
from ensembler.vision import decoding, image_discovery
from ensembler.vision.decoding import LoadedImage
from ensembler.vision.image_arrays import load_image_array
from ensembler.vision.image_discovery import ImageDirectory
from ensembler.vision.pixel_format import Extrema, PixelFormat

_BYTES_TYPES = (bytes, bytearray, memoryview)
_FORMATS_WITH_16_BIT_COLOR = ("PNG", "TIFF", "PPM")
_pillow_lock = threading.Lock()
"""A lazy PIL image reads from one file position, and the caller may pass the same image from several threads."""


@dataclass(frozen=True)
class ImageInput:
    origin: str
    """Its name in error messages."""
    content: Path | bytes | Image.Image | Array

    def _read_content(self, pixel_format: PixelFormat) -> bytes | Image.Image | Array:
        if isinstance(self.content, Path):
            return self.content.read_bytes()
        if isinstance(self.content, Image.Image):
            with _pillow_lock:
                if data := _read_16_bit_color_file(self.content, pixel_format):
                    return data
                self.content.load()
        return self.content

    def measure_extrema(self, pixel_format: PixelFormat, is_thorough: bool) -> Extrema | None:
        """Return the extrema if there are more than 8 bits per channel. `is_thorough` also validates other files."""
        with decoding.translate_decoding_errors(self.origin):
            content = self._read_content(pixel_format)
            if isinstance(content, Image.Image) and not decoding.has_wide_mode(content):
                return None
            if isinstance(content, bytes) and not (is_thorough or decoding.has_high_bit_depth(content, pixel_format)):
                return None
            return decoding.validate_pixels(*_load_content(content, pixel_format, draft=True), pixel_format)

    def decode_rgb(self, pixel_format: PixelFormat) -> Image.Image:
        with decoding.translate_decoding_errors(self.origin):
            loaded = _load_content(self._read_content(pixel_format), pixel_format, draft=False)
            return decoding.convert_to_rgb(*loaded, pixel_format)


def _read_16_bit_color_file(image: Any, pixel_format: PixelFormat) -> bytes | None:
    """Pillow keeps 8 of a color file's 16 bits. Return the bytes of such a file, if `image` is its unmodified view."""
    if image.format not in _FORMATS_WITH_16_BIT_COLOR or decoding.has_wide_mode(image) or image.tell():
        return None
    with suppress(OSError):  # A loaded image's file may be gone, or may never have had a name.
        if is_lazy := bool(image.tile and image.fp):
            image.fp.seek(0)
        data = image.fp.read() if is_lazy else Path(image.filename).read_bytes()
        if decoding.has_high_bit_depth(data, pixel_format) and (
            is_lazy or Image.open(BytesIO(data)).tobytes() == image.tobytes()
        ):
            return data
    return None


def _load_content(content: bytes | Image.Image | Array, pixel_format: PixelFormat, draft: bool) -> LoadedImage:
    if isinstance(content, bytes):
        return decoding.load_encoded_image(content, pixel_format, draft)
    if not isinstance(content, Image.Image):
        return load_image_array(content, pixel_format)
    if not all(content.size):
        raise ValueError("it has no pixels")
    image = decoding.load_with_orientation(content.copy())
    return image, np.asarray(image) if decoding.has_wide_mode(image) else None


def _is_object_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) == 1 and np.asarray(value).dtype.kind in "OU"


def _list_items(inputs: Any) -> list[Any]:
    return list(inputs) if isinstance(inputs, list | tuple) or _is_object_array(inputs) else [inputs]


def _is_image(item: Any) -> bool:
    if isinstance(item, str | PathLike):
        path = Path(item).expanduser()
        return path.suffix.lower() in decoding.IMAGE_SUFFIXES or bool(image_discovery.find_image_paths(str(path)))
    if isinstance(item, (*_BYTES_TYPES, Image.Image)):
        return True
    dimension_count = len(getattr(item, "shape", ()))
    return dimension_count > 2 or (dimension_count == 2 and _has_pixel_type(item))


def _has_pixel_type(array: Any) -> bool:
    return str(getattr(array, "dtype", "")).endswith(("uint8", "uint16"))


def contains_images(inputs: Any, candidate_counts: Collection[int] = ()) -> bool:
    """Whether the argument of `predict` holds images, as opposed to the members' embeddings or predictions.

    Those are matrices, or else one 3-D array of floats whose length is among `candidate_counts`.
    """
    if len(getattr(inputs, "shape", ())) == 3 and len(inputs) in candidate_counts and not _has_pixel_type(inputs):
        return False
    return any(map(_is_image, _list_items(inputs)))


def scan_locations(locations: Sequence[str]) -> list[ImageDirectory]:
    """List the images of each file, directory or glob."""
    paths = [
        path
        for location in locations
        for path in (not Path(location).exists() and image_discovery.find_image_paths(location)) or [Path(location)]
    ]
    if missing_path := next((path for path in paths if not path.exists()), None):
        raise InputError(f"{missing_path} cannot be read: there is no such image or directory.")
    return [image_discovery.scan_image_directory(path.absolute()) for path in paths]


def _expand_item(item: Any, origin: str) -> Iterator[ImageInput]:
    if locations := as_path_list([item]):
        for directory in scan_locations(locations):
            yield from (ImageInput(str(path), path) for path in directory.images)
    elif isinstance(item, _BYTES_TYPES):
        yield ImageInput(origin, bytes(item))
    elif isinstance(item, Image.Image):
        yield ImageInput(origin, item)
    elif not hasattr(item, "shape"):
        raise InputError(f"{origin} is a {type(item).__name__}, expected a path, a PIL image, an array or bytes.")
    elif (array := np.asarray(item)).ndim == 4:
        yield from (ImageInput(f"{origin}[{row}]", image) for row, image in enumerate(array))
    else:
        yield ImageInput(origin, array)


def list_image_inputs(inputs: Any) -> list[ImageInput]:
    """Return one input per row, with directories, globs and 4-D arrays expanded."""
    items = _list_items(inputs)
    images = [
        image
        for index, item in enumerate(items)
        for image in _expand_item(item, "input" if item is inputs else f"input[{index}]")
    ]
    if not images:
        raise InputError("Expected at least one image or directory of images; found none.")
    return images
