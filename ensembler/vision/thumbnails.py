"""Small previews of images, for the report."""

from io import BytesIO

from ensembler.errors import InputError
from ensembler.vision.decoding import decode_image
from ensembler.vision.image_files import ImageFiles

_MAX_SIDE = 192
"""Twice the displayed size, for screens of high density."""
_JPEG_QUALITY = 80


def render_thumbnail(images: ImageFiles, row: int) -> bytes | None:
    """Return the image of `row` as a JPEG, decoded as for the networks, or None if its file has changed or is gone."""
    try:
        image = decode_image(images.paths[row], images.digests[row], images.pixel_format)
    except InputError:
        return None
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    image.info.clear()  # Pillow would copy the file's comment.
    image.save(buffer := BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return buffer.getvalue()
