"""Terminal output. Names are printed literally, never interpreted as markup."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TextIO

from ensembler.results.text_table import align_columns
from ensembler.utils.messages import escape_unprintable, pluralize

if TYPE_CHECKING:
    from ensembler.data.component import Component
    from ensembler.embedding import ImageEmbeddings
    from ensembler.io.dataset import Inspection
    from ensembler.results.candidate_table import CandidateSummary
    from ensembler.results.record import RunRecord

MAX_PRINTED_MEMBERS = 15
MAX_PRINTED_CANDIDATES = 20


def print_text(text: str, file: TextIO | None = None) -> None:
    print(escape_unprintable(text), file=file)


def print_table(rows: Iterable[Sequence[str]], alignments: str) -> None:
    for line in align_columns(rows, alignments):
        print_text(line)


def print_result(record: RunRecord, candidates: Sequence[CandidateSummary]) -> None:
    from ensembler.results import candidate_table, summary_tables, text_summary

    paragraphs = [
        record.notes,
        [f"{text_summary.format_heading(record)}.", *text_summary.describe_plan(record)],
        [
            *summary_tables.build_selection_table(record, MAX_PRINTED_MEMBERS).format_lines(),
            *text_summary.describe_steps(record, record.steps, record.tree.joined),
            *text_summary.describe_ties(record.steps),
            f"Stop reason: {record.stop_reason}.",
            *text_summary.describe_post_processing(record),
        ],
        [
            *candidate_table.build_candidates_table(record, candidates, MAX_PRINTED_CANDIDATES).format_lines(),
            *candidate_table.describe_candidates(record, candidates, MAX_PRINTED_CANDIDATES),
        ],
        [*summary_tables.build_scores_table(record).format_lines(), *text_summary.describe_scores(record)],
        summary_tables.build_latency_table(record).format_lines() if record.latencies and record.curve[1:] else [],
        text_summary.format_verdict(record),
        [text_summary.describe_runtime(record)],
    ]
    print_text("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def print_embeddings(embeddings: ImageEmbeddings, widths: Mapping[str, int], out: str) -> None:
    print_text("\n".join(embeddings.notes) + "\n")
    rows = [(name, f"{width:,}") for name, width in list(widths.items())[:MAX_PRINTED_MEMBERS]]
    omitted = [(f"{len(widths) - len(rows):,} more", "")] if len(widths) > len(rows) else []
    print_table([("candidate", "features"), *rows, *omitted], "<>")
    metadata = "ids and labels" if embeddings.rows.labels else "ids"
    test_note = ", and those of the test images to its subdirectory test" if embeddings.test else ""
    print_text(f"\nWrote {pluralize(len(widths), 'embedding')} with {metadata} to {out}{test_note}.")


def print_inspection(inspection: Inspection, metric: str, scores: Mapping[str, float]) -> None:
    from ensembler.results.number_format import choose_score_format

    def format_names(names: Sequence[object]) -> str:
        return ", ".join(map(str, names if len(names) < 4 else [names[0], "...", names[-1]])) or "-"

    score_format = choose_score_format(scores.values())
    if inspection.dataset:
        print_text("\n".join(inspection.dataset.notes) + "\n")
    rows = [
        (
            candidate.name,
            format(scores[candidate.name], score_format) if candidate.name in scores else "-",
            candidate.id_column or candidate.matched_by,
            format_names(candidate.label_columns),
            format_names(candidate.prediction_columns),
            candidate.column_rule or "-",
            format_names(["/".join(path.parts[-2:]) for path in candidate.test_files]),
        )
        for candidate in inspection.candidates
    ]
    if rows:
        header = ("candidate", metric, "matched by", "label columns", "prediction columns", "column rule", "test files")
        print_table([header, *rows], "<><<<<<")


def describe_component(component: type[Component]) -> str:
    options = ", ".join(component.model_fields)
    first_line = (inspect.getdoc(component) or "").partition("\n")[0]
    return first_line + (f" Options: {options}." if options else "")


def print_listing(kind: str, entries: Mapping[str, str]) -> None:
    print_text(f"{kind}:" if entries else f"{kind}: none installed")
    print_table(entries.items(), "<<")
