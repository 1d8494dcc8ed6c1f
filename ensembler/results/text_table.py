"""A table of formatted cells, which renders as plain text or through the report's templates."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len


@dataclass(frozen=True)
class TextTable:
    """`alignments` has one character per column: `<` or `>`."""

    header: tuple[str, ...]
    alignments: str
    rows: list[tuple[str, ...]]

    def append_columns(self, columns: dict[str, list[str]]) -> "TextTable":
        """Return a copy with the right-aligned `columns`, which are keyed by header."""
        rows = [(*row, *cells) for row, *cells in zip(self.rows, *columns.values(), strict=True)]
        return TextTable((*self.header, *columns), self.alignments + ">" * len(columns), rows)

    def format_lines(self) -> list[str]:
        return align_columns([self.header, *self.rows], self.alignments)


def align_columns(rows: Iterable[Sequence[str]], alignments: str) -> list[str]:
    """Return one indented line per row. No cell is truncated or wrapped."""
    rows, lines = list(rows), []
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = (
            cell + pad if align == "<" else pad + cell for cell, pad, align in zip(row, pads, alignments, strict=True)
        )
        lines.append("  " + "  ".join(cells).rstrip())
    return lines
