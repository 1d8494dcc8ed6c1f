"""Builds the pool of embeddings of a training table."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ensembler.cache.lazy_arrays import ArrayLoader, LazyArrays
from ensembler.cache.scratch_arrays import ScratchArrayStore
from ensembler.columns import leaks
from ensembler.columns.block import FittedBlock, embed_training_rows
from ensembler.columns.extractor import TableExtractor
from ensembler.columns.images import embed_image_column, read_existing_images
from ensembler.columns.inference_rows import InferenceRows, order_rows
from ensembler.columns.loader import TrainingTable, inspect_table
from ensembler.columns.ngrams import NgramBlock
from ensembler.columns.options import TableOptions
from ensembler.columns.roles import ColumnProfile
from ensembler.columns.rows import InputRows
from ensembler.columns.tabular import TabularBlock
from ensembler.columns.text_encoders import embed_text_columns
from ensembler.data.options import LabelOptions, SubmissionOptions, format_option
from ensembler.data.pool import Array, MetricRequirements, Pool
from ensembler.errors import InputError, RecipeError
from ensembler.io.alignment.label_alignment import attach_ids
from ensembler.io.dataset import Dataset
from ensembler.io.pool_loader import describe_labels
from ensembler.io.row_selection import select_dataset_rows, select_scored_rows
from ensembler.io.tabular.evaluation_labels import read_test_labels
from ensembler.utils.messages import pluralize
from ensembler.vision.base import Backbone
from ensembler.vision.candidates import expand_candidates
from ensembler.vision.encoder import Encoder

TABULAR_CANDIDATE = "tabular"
NGRAM_SUFFIX = "ngrams"


def _format_candidate_name(column: str, suffix: str) -> str:
    return re.sub(r"[^\w.+-]", "-", f"{column}_{suffix}")


def _split_backbones(options: TableOptions, table: TrainingTable) -> tuple[list[Encoder], list[Backbone]]:
    """Return the text backbones and the image backbones. A plain function embeds text unless there are images."""
    roles, origin = table.roles, table.rows.table.origin
    backbones = [backbone.with_default_modality("image" if roles.image else "text") for backbone in options.backbones]
    for backbone in backbones:
        if not roles.get_columns(modality := backbone.get_modality()):
            raise InputError(
                f"The backbone {backbone.get_name_prefix()} embeds the modality {modality!r}, but {origin} has no such "
                f"column. Name one with {format_option(modality)}. {roles.describe()}"
            )
    image_backbones = [backbone for backbone in backbones if backbone.get_modality() == "image"]
    if roles.image and not image_backbones:
        raise InputError(
            f"{origin} has images in column {roles.image[0]!r}, but `backbones` has no image backbone. Add one, or "
            f"leave the column out with {format_option('exclude')}."
        )
    encoders = [backbone for backbone in backbones if isinstance(backbone, Encoder)]
    return [encoder for encoder in encoders if encoder.get_modality() == "text"], image_backbones


def _plan_blocks(options: TableOptions, table: TrainingTable, rows: InputRows) -> list[Callable[[], FittedBlock]]:
    """Return a function that fits each block, after checking that the candidates' names are distinct."""
    roles, (encoders, image_backbones) = table.roles, _split_backbones(options, table)
    tasks: list[Callable[[], FittedBlock]] = []
    names = []
    if roles.tabular:
        names.append(TABULAR_CANDIDATE)
        tasks.append(partial(_fit_tabular_block, rows, roles.tabular))
    for column in roles.text:
        if not any(map(str.strip, rows.read_texts(column))):
            raise InputError(f"{rows.table.origin}: column {column!r} has no text in any row that has a label.")
        names.append(_format_candidate_name(column, NGRAM_SUFFIX))
        tasks.append(partial(_fit_ngram_block, names[-1], rows, column, options.seed))
    for encoder in encoders:
        suffix = encoder.label or encoder.get_name_prefix()
        names += (encoder_names := [_format_candidate_name(column, suffix) for column in roles.text])
        tasks.append(partial(embed_text_columns, encoder, dict(zip(encoder_names, roles.text, strict=True)), rows))
    for column in roles.image:
        if not any(read_existing_images(rows, column)):
            raise InputError(f"{rows.table.origin}: column {column!r} has no image in any row that has a label.")
        members = [
            replace(candidate, name=_format_candidate_name(column, candidate.name))
            for candidate in expand_candidates(image_backbones, options.views)
        ]
        names += [member.name for member in members]
        tasks.append(partial(embed_image_column, members, column, rows))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise RecipeError(
            f"Two candidates would be named {repeated[0]!r}. Set a distinct `label` on each backbone, or rename a "
            "column."
        )
    return tasks


def _fit_tabular_block(rows: InputRows, columns: Sequence[str]) -> FittedBlock:
    block = TabularBlock.fit_columns(
        TABULAR_CANDIDATE, rows, {name: ColumnProfile(rows, name).kind for name in columns}
    )
    if not block.candidates[0].width:
        raise InputError(
            f"{rows.table.origin}: no category of {columns[0]!r} occurs in enough rows to be a feature. Name it with "
            f"{format_option('text')}, or leave it out with {format_option('exclude')}."
        )
    return embed_training_rows(block, rows)


def _fit_ngram_block(name: str, rows: InputRows, column: str, seed: int) -> FittedBlock:
    return embed_training_rows(NgramBlock.fit_column(name, rows, column, seed), rows)


def _get_raw_features(rows: InputRows, columns: Sequence[str]) -> Array:
    """Each cell as a positive code, since a row of zeros stands for a missing input and NaN equals nothing."""
    values = leaks.encode_columns(rows, columns)[0]
    return np.stack([1.0 + np.unique(column, return_inverse=True)[1] for column in values.T], axis=1)


def _build_label_dataset(table: TrainingTable, submission: SubmissionOptions) -> tuple[Dataset, InputRows]:
    """Return a dataset with an empty pool, and the rows that it keeps: those with a label."""
    label_table, roles = table.label_table, table.roles
    fields = {"input_columns": roles.features, "submission_scale": submission.scale}
    layout = label_table.layout.model_copy(update={**fields, "two_columns": label_table.labels.task == "binary"})
    kept_rows, row_notes = select_scored_rows(label_table, None)
    notes = (*describe_labels(label_table), *row_notes, roles.describe(), *table.notes)
    dataset = attach_ids(
        Dataset(Pool((), ()), label_table.labels, layout, notes=notes), label_table, (), lambda _: None
    )
    if kept_rows is None:
        return dataset, table.rows
    return select_dataset_rows(dataset, kept_rows), table.rows.take_rows(kept_rows)


def _order_test_rows(table: TrainingTable, dataset: Dataset, sample_submission: str | None) -> InferenceRows | None:
    """Check the test table before any work starts."""
    if table.test_rows is None:
        if sample_submission:
            raise InputError(f"{sample_submission} is a sample submission, but {format_option('test')} names no table.")
        return None
    for column in table.roles.features:
        table.test_rows.get_column_index(column)
    for column in table.roles.image:
        read_existing_images(table.test_rows, column)
    return order_rows(table.test_rows, dataset.layout, sample_submission)


def _describe_test_copies(rows: InputRows, test_rows: InputRows, columns: Sequence[str]) -> list[str]:
    """Return a note on the test rows whose cells in `columns` all equal those of a training row."""
    training_cells, test_cells = (zip(*map(part.read_texts, columns), strict=True) for part in (rows, test_rows))
    if not (copy_count := sum(map(set(training_cells).__contains__, test_cells))):
        return []
    return [f"The test score is optimistic: {pluralize(copy_count, 'test row')} also in the training table."]


def build_table_dataset(
    options: TableOptions, labels: LabelOptions, submission: SubmissionOptions, requirements: MetricRequirements
) -> Dataset:
    """Read the table of `options`, and embed its columns."""
    table = inspect_table(options, labels, requirements)
    if not (roles := table.roles).features:
        raise InputError(
            f"{table.rows.table.origin} has no column of features. Name one with {format_option('text')}, `image` or "
            f"`tabular`. {roles.describe()}"
        )
    dataset, rows = _build_label_dataset(table, submission)
    test = _order_test_rows(table, dataset, submission.sample)

    blocks, store = [], ScratchArrayStore()
    loaders: dict[str, ArrayLoader] = {}
    costs: dict[str, float] = {}
    for fit_block in _plan_blocks(options, table, rows):
        blocks.append((fitted := fit_block()).block)
        dataset = replace(dataset, render_thumbnail=dataset.render_thumbnail or fitted.render_thumbnail)
        if test and isinstance(fitted.block, TabularBlock):
            fitted.block.embed_rows(test.rows)  # Rejects an invalid cell before the search.
        for candidate, values, cost in zip(fitted.block.candidates, fitted.values, fitted.costs, strict=True):
            loaders[candidate.name], costs[candidate.name] = store.store_array(values, rows.file), cost
    names = tuple(sorted(loaders))
    raw_columns = roles.get_columns("text", "image")
    extractor = TableExtractor(names, tuple(blocks), raw_columns[0] if len(raw_columns) == 1 else None)
    input_paths = [rows.file, Path(labels.path) if labels.path else None, *(test.input_paths if test else ())]
    test_labels, test_notes = (
        read_test_labels(test.rows.table, dataset.layout, labels, requirements) if test else (None, [])
    )
    if test and test_labels and roles.text:  # Independent rows can share all their numbers and categories.
        test_notes += _describe_test_copies(rows, test.rows, roles.features)
    return replace(
        dataset,
        notes=(*dataset.notes, *test_notes),
        test_labels=test_labels,
        pool=Pool(names, LazyArrays([loaders[name] for name in names])),
        inputs=tuple(filter(None, input_paths)),
        test=(lambda members: extractor.select_members(members).embed_rows(test)) if test else None,
        extractor=extractor.select_members,
        costs=costs,
        raw_features={TABULAR_CANDIDATE: _get_raw_features(rows, roles.tabular)} if roles.tabular else {},
        # One text or image block often beats the others by far. A lead of `tabular` suggests a leaking column.
        unsuspected=frozenset(names) - {TABULAR_CANDIDATE},
    )
