"""What an exported model takes and returns."""

from ensembler.columns.extractor import TableExtractor
from ensembler.columns.images import ImageBlock
from ensembler.data.layout import Layout
from ensembler.results.inference_model import InferenceModel
from ensembler.results.record import RunRecord
from ensembler.vision.candidates import select_candidates
from ensembler.vision.extractor import ImageExtractor

IMAGE_INPUT_NAME = "images"


def get_image_extractor(model: InferenceModel) -> ImageExtractor | None:
    """Return the extractor if the exported model takes images: all members must read the same ones."""
    extractor = model.extractor
    if isinstance(extractor, TableExtractor):
        block, *other_blocks = extractor.blocks
        if other_blocks or not isinstance(block, ImageBlock):
            return None
        members = select_candidates(block.extractor.members, extractor.names)
        return ImageExtractor(members, pixel_format=block.extractor.pixel_format)
    return extractor if isinstance(extractor, ImageExtractor) else None


def get_prediction_shape(layout: Layout) -> tuple[int, ...]:
    """Return the shape of one row of `Result.predict`."""
    is_scalar = layout.task == "regression" or (layout.task == "binary" and not layout.two_columns)
    return () if is_scalar else (len(layout.classes),)


def get_member_shapes(record: RunRecord) -> dict[str, tuple[int, ...]]:
    """Return the shape of one row of each member's embeddings or predictions, in the order of `weights`."""
    if record.embeddings:
        return {name: (record.embeddings.widths[name],) for name in record.weights}
    return dict.fromkeys(record.weights, get_prediction_shape(record.layout))
