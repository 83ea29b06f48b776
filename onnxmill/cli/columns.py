"""Rows of text, aligned for a terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Each row keeps to one line, whatever a file's or a person's name holds."""
    cells = [[_escaped(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _escaped(cell: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cell)
