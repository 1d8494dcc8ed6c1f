"""The model that predicts new rows: the weights, and any heads and backbones."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
from pydantic import ValidationError

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io import inference_loader
from ensembler.io.dataset import FeatureExtractor, FileWriter, InferenceInputs
from ensembler.io.memory_loader import as_path_list
from ensembler.io.output_directory import HEADS_FILE
from ensembler.probing.probe import FittedHead, FittedHeadEnsemble, Head
from ensembler.registry import Registry
from ensembler.results.record import RunRecord
from ensembler.stacking.head_stacker import HeadStacker


@dataclass(frozen=True)
class InferenceModel:
    record: RunRecord
    heads: FittedHeadEnsemble | None = None
    extractor: FeatureExtractor | None = None

    def read_inputs(self, inputs: Any, sample_submission: str | None = None) -> InferenceInputs:
        """Load the members' predictions, embeddings or raw inputs, in the row order of any sample submission."""
        layout, embeddings = self.record.layout, self.record.embeddings
        if self.extractor and (extracted := self.extractor.read_inputs(inputs, layout, sample_submission)):
            return extracted
        if embeddings is None:
            return inference_loader.load_inference_predictions(
                inputs, layout, list(self.record.predictor.weights), sample_submission
            )
        if images := _find_input_images(inputs):
            raise InputError(f"{images[0]} holds images, expected embeddings: this run has no backbone.")
        from ensembler.io.embeddings import inference_loader as embedding_loader

        return embedding_loader.load_inference_embeddings(inputs, layout, embeddings.widths, sample_submission)

    def predict_inputs(self, inputs: InferenceInputs) -> Array:
        predictor = self.record.predictor
        if self.heads is None:
            return predictor.predict(inputs.values)
        embeddings = dict(zip(predictor.weights, inputs.values, strict=True))
        return predictor.apply_post_processor(
            self.heads.predict_rows(embeddings.__getitem__, np.arange(len(inputs.values[0])))
        )

    def get_file_writers(self) -> dict[str, FileWriter]:
        return {HEADS_FILE: partial(_write_heads, self.heads)} if self.heads else {}


def _find_input_images(inputs: Any) -> list[Path]:
    from ensembler.vision import image_discovery

    return image_discovery.expand_image_inputs(as_path_list(inputs) or ())


def _write_heads(heads: FittedHeadEnsemble, file: IO[bytes]) -> None:
    arrays: dict[str, Any] = {"limit": heads.limit}
    for index, term in enumerate(heads.terms):
        arrays |= {f"mean{index}": term.mean, f"scale{index}": term.scale}
        arrays |= {f"{index}/{name}": array for name, array in term.parameters.items()}
    np.savez(file, allow_pickle=False, **arrays)


def read_heads(record: RunRecord, head: Head, source: Path | IO[bytes]) -> FittedHeadEnsemble:
    assert record.embeddings
    try:
        with np.load(source, allow_pickle=False) as saved:
            limit = float(saved["limit"])
            terms = tuple(
                FittedHead(
                    concat.members,
                    concat.weight,
                    saved[f"mean{index}"],
                    saved[f"scale{index}"],
                    {key.partition("/")[2]: saved[key] for key in saved if key.startswith(f"{index}/")},
                )
                for index, concat in enumerate(record.embeddings.concats)
            )
            if f"mean{len(terms)}" in saved:
                raise ValueError(f"expected {len(terms)} heads, found more")
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"{source} is missing or damaged.") from error
    return FittedHeadEnsemble(head, record.layout.task, terms, limit)


def _restore_head(options: dict[str, Any], directory: Path, trust: bool, registry: Registry | None) -> Head:
    try:
        head = Head.model_validate(options, context={"registry": registry or Registry.installed()})
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(f"{directory}: {cause} If a file defines the head, pass it with --plugin.") from None
    if head.runs_code and not trust:
        raise InputError(
            f"{directory} holds a {head.name!r} head, which can execute arbitrary code. If you trust its source, "
            "pass --trust (trust=True in Python)."
        )
    return head


def load_inference_model(record: RunRecord, directory: Path, trust: bool, registry: Registry | None) -> InferenceModel:
    if isinstance(stacker := record.finish.stacker, HeadStacker):
        stacker.bind_head(_restore_head(stacker.head, directory, trust, registry))
    if not (record.embeddings or record.trained):
        return InferenceModel(record)
    registry, heads = registry or Registry.installed(), None
    if record.embeddings:
        heads = read_heads(
            record, _restore_head(record.embeddings.head, directory, trust, registry), directory / HEADS_FILE
        )
    extractor = load_extractor(record, directory, registry, trust) if record.has_extractor else None
    return InferenceModel(record, heads, extractor)


def load_extractor(record: RunRecord, directory: Path, registry: Registry, trust: bool) -> FeatureExtractor:
    """Load the extractor of a run that `has_extractor`."""
    if record.layout.input_columns:
        from ensembler.columns.extractor import load_table_extractor

        return load_table_extractor(directory, registry, trust)
    from ensembler.vision import extractor

    return extractor.load_extractor(directory, registry, trust)
