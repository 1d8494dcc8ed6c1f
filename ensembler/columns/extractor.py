"""The blocks of an ensemble's members: inference on new rows of a table, saving and loading."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any, Literal

from pydantic import ValidationError

from ensembler.columns.block import Block, ColumnCandidate, SavedBlock
from ensembler.columns.images import ImageBlock
from ensembler.columns.inference_rows import InferenceRows, is_table_input, order_rows, to_input_rows
from ensembler.columns.ngrams import NgramBlock
from ensembler.columns.tabular import TabularBlock
from ensembler.columns.text_encoders import TextEncoderBlock
from ensembler.data.component import Component
from ensembler.data.layout import Layout
from ensembler.data.options import Options
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import FileWriter, InferenceInputs
from ensembler.utils import hashing
from ensembler.utils.messages import format_list, summarize_error
from ensembler.vision.extractor_files import EXTRACTOR_RECORD_FILE

_BLOCK_TYPES: dict[str, type[Block]] = {
    NgramBlock.kind: NgramBlock,
    TextEncoderBlock.kind: TextEncoderBlock,
    ImageBlock.kind: ImageBlock,
    TabularBlock.kind: TabularBlock,
}


class _BlockRecord(Options):
    kind: str
    candidates: tuple[ColumnCandidate, ...]
    digest: str
    """The digest of the block's main file."""


class _ExtractorRecord(Options):
    format: Literal[1] = 1
    names: tuple[str, ...]
    default_column: str | None
    blocks: tuple[_BlockRecord, ...]


def _format_block_path(index: int, name: str) -> str:
    return f"columns/{index}/{name}"


@dataclass(frozen=True, eq=False)
class TableExtractor:
    """The `FeatureExtractor` of the `table` source."""

    names: tuple[str, ...]
    blocks: tuple[Block, ...]
    default_column: str | None
    """The training table's only text or image column, which is the one that bare strings or images fill."""

    def select_members(self, names: Sequence[str]) -> TableExtractor:
        blocks = [block for block in self.blocks if any(candidate.name in names for candidate in block.candidates)]
        return TableExtractor(
            tuple(names), tuple(block.select_candidates(names) for block in blocks), self.default_column
        )

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the members are computed from."""
        candidates = [candidate for block in self.blocks for candidate in block.candidates]
        return tuple(dict.fromkeys(column for candidate in candidates for column in candidate.columns))

    def read_inputs(self, inputs: Any, layout: Layout, sample_submission: str | None) -> InferenceInputs | None:
        is_single_column = self.columns == (self.default_column,)
        if is_single_column and isinstance(block := self.blocks[0], ImageBlock):
            if not is_table_input(inputs):
                extracted = block.extractor.read_inputs(inputs, layout, sample_submission)
                return extracted and replace(extracted, values=self._order_values(extracted.values))
            is_single_column = False
        rows = to_input_rows(inputs, self.columns, accepts_texts=is_single_column)
        return self.embed_rows(order_rows(rows, layout, sample_submission))

    def embed_rows(self, inference_rows: InferenceRows) -> InferenceInputs:
        rows = inference_rows.rows
        if absent := [repr(column) for column in self.columns if rows.table.find_column(column) is None]:
            raise InputError(
                f"{rows.table.origin} lacks {format_list(absent, 8)}, which the model needs. Its columns are "
                f"{rows.table.format_columns()}."
            )
        values = [embeddings for block in self.blocks for embeddings in block.embed_rows(rows)]
        return inference_rows.with_values(self._order_values(values))

    def _order_values(self, values: Sequence[Array]) -> list[Array]:
        names = [candidate.name for block in self.blocks for candidate in block.candidates]
        return [values[names.index(name)] for name in self.names]

    def list_components(self) -> list[Component]:
        return [component for block in self.blocks for component in block.list_components()]

    def find_serialization_error(self) -> str | None:
        return next(filter(None, (block.find_serialization_error() for block in self.blocks)), None)

    def get_file_writers(self) -> dict[str, FileWriter]:
        """The record holds the digests of the blocks' main files, so the first of those writers generates them all."""
        writers = {
            _format_block_path(index, name): write
            for index, block in enumerate(self.blocks)
            for name, write in block.get_file_writers().items()
        }
        main_paths = [_format_block_path(index, block.main_file) for index, block in enumerate(self.blocks)]
        contents: dict[str, bytes] = {}

        def write_file(name: str, file: IO[bytes]) -> None:
            if name not in contents:
                for path in main_paths:
                    writers[path](buffer := BytesIO())
                    contents[path] = buffer.getvalue()
                contents[EXTRACTOR_RECORD_FILE] = self._serialize_record([contents[path] for path in main_paths])
            file.write(contents.pop(name))

        main_writers = {name: partial(write_file, name) for name in (EXTRACTOR_RECORD_FILE, *main_paths)}
        return {**main_writers, **{name: write for name, write in writers.items() if name not in main_writers}}

    def _serialize_record(self, main_files: Sequence[bytes]) -> bytes:
        blocks = tuple(
            _BlockRecord(kind=block.kind, candidates=block.candidates, digest=hashing.hash_bytes(content))
            for block, content in zip(self.blocks, main_files, strict=True)
        )
        record = _ExtractorRecord(names=self.names, default_column=self.default_column, blocks=blocks)
        return record.model_dump_json(indent=1).encode()


def load_table_extractor(directory: Path, registry: object, trust: bool) -> TableExtractor:
    """Load the extractor that is saved in `directory`. `registry` resolves its plugins, and `trust` allows pickles."""
    path = directory.absolute() / EXTRACTOR_RECORD_FILE
    try:
        record = _ExtractorRecord.model_validate_json(path.read_bytes())
        block_types = [_BLOCK_TYPES[block.kind] for block in record.blocks]
    except (OSError, ValidationError, KeyError) as error:
        raise InputError(f"{path} cannot be used: {summarize_error(error)}.") from None
    blocks = []
    for index, (block, block_type) in enumerate(zip(record.blocks, block_types, strict=True)):
        main_path = path.parent / _format_block_path(index, block_type.main_file)
        blocks.append(block_type.load_block(SavedBlock(block.candidates, main_path, block.digest, registry, trust)))
    return TableExtractor(record.names, tuple(blocks), record.default_column)
