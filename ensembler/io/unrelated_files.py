"""Leaves out the parsed files that hold something other than a model's predictions for the labeled rows."""

import re
from collections.abc import Sequence
from itertools import compress
from operator import not_

from ensembler.data.options import as_tuple
from ensembler.io.dataset import CandidateInfo
from ensembler.io.discovery.candidate_names import split_path
from ensembler.io.discovery.file_selection import FileSelection
from ensembler.io.formats import name_keywords
from ensembler.io.predictions import AlignedCandidate
from ensembler.io.tabular.class_votes import VOTE_RULE
from ensembler.io.tabular.label_table import LabelTable

_MAX_SUMMARY_ROW_FRACTION = 0.25
"""A discovered table without a prediction header is a log or a summary if it has fewer rows, relative to the labels."""
_MAX_OOF_SUMMARY_ROW_FRACTION = 0.02
"""The same for a table that is named `oof`, such as a confusion matrix."""
_SAME_ROW_COUNT_TOLERANCE = 0.05
_AUTOML_ENSEMBLE_PATTERN = re.compile(r"(?i)(oof[_-])?(weightedensemble_l\d|stackedensemble_|predictions_ensemble$)")
"""The names that AutoGluon, H2O and mljar-supervised give to their ensembles."""


def _is_unrelated_file(candidate: CandidateInfo, selection: FileSelection, label_table: LabelTable) -> bool:
    """Whether a file that was selected with the candidates holds something other than predictions."""
    path, columns = candidate.files[0], candidate.prediction_columns
    if str(path) == label_table.origin and path in selection.uncertain_files and not label_table.layout.own_labels:
        has_prediction_names = len(columns) > 1 or any(
            name_keywords.has_word(name, name_keywords.PREDICTION) for name in columns
        )
        return bool(candidate.issues) or not (has_prediction_names or label_table.layout.wide)
    if path in selection.uncertain_files and not candidate.has_prediction_header and candidate.column_rule == VOTE_RULE:
        return bool(candidate.issues)  # A copy of the labels, not predicted classes.
    if path in selection.auxiliary_files:
        file_name_words = frozenset(name_keywords.split_words(path.name))
        has_prediction_names = candidate.has_prediction_header or any(
            name in label_table.layout.target or name_keywords.has_word(name, file_name_words) for name in columns
        )
        return (
            not has_prediction_names or candidate.is_unrelated or (bool(candidate.issues) and not candidate.row_count)
        )
    is_summary = (
        path in selection.discovered_files
        and not candidate.has_prediction_header
        and candidate.row_count < _MAX_SUMMARY_ROW_FRACTION * len(label_table.labels)
    )
    return candidate.is_unrelated and (is_summary or path in selection.uncertain_files)


def _has_other_rows(aligned: AlignedCandidate, selection: FileSelection, label_table: LabelTable) -> bool:
    """Whether a discovered table is about other rows than the labels, judging by its length and its key."""
    candidate, fraction = aligned.candidate, aligned.candidate.row_count / len(label_table.labels)
    if candidate.files[0] not in selection.discovered_files or not candidate.header_hash:
        return False
    if aligned.values is not None:  # The numbers in a log may happen to be ids.
        has_label_key = candidate.id_columns == as_tuple(label_table.layout.id)
        return fraction < _MAX_SUMMARY_ROW_FRACTION and not (candidate.has_prediction_header or has_label_key)
    if name_keywords.has_word(candidate.files[0].name, name_keywords.OUT_OF_FOLD):
        return fraction < _MAX_OOF_SUMMARY_ROW_FRACTION
    has_no_match = candidate.is_unrelated or not candidate.prediction_columns
    return has_no_match and abs(fraction - 1) > _SAME_ROW_COUNT_TOLERANCE


def _is_automl_ensemble(candidate: CandidateInfo, selection: FileSelection) -> bool:
    names = split_path(candidate.files[0])[-2:] if candidate.files[0] in selection.discovered_files else ()
    return any(map(_AUTOML_ENSEMBLE_PATTERN.match, (*names, candidate.part)))


def select_related_candidates(
    parsed: Sequence[AlignedCandidate], selection: FileSelection, label_table: LabelTable
) -> tuple[list[AlignedCandidate], list[CandidateInfo]]:
    """Return the candidates to keep, and the AutoML ensembles among the others. If none would remain, keep all."""
    ensembles = [aligned.candidate for aligned in parsed if _is_automl_ensemble(aligned.candidate, selection)]
    related = [
        aligned
        for aligned in parsed
        if aligned.candidate not in ensembles and not _is_unrelated_file(aligned.candidate, selection, label_table)
    ]
    # A table with the header of a related one is a damaged candidate, and is reported.
    has_other_rows = [_has_other_rows(aligned, selection, label_table) for aligned in related]
    headers = {aligned.candidate.header_hash for aligned in compress(related, map(not_, has_other_rows))}
    related = [
        aligned
        for aligned, is_other in zip(related, has_other_rows, strict=True)
        if not (is_other and headers) or aligned.candidate.header_hash in headers
    ]
    return (related, ensembles) if related else (list(parsed), [])
