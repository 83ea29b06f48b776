"""A table's cells under its header's names, and the signs that they have slipped."""

import csv
from collections.abc import Iterable
from itertools import pairwise

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.columns import Wanted, distinct
from onnxmill.prompts.readers.header import NO_DELIMITER, Header
from onnxmill.prompts.readers.raw_row import BAD_BYTES, Note, RawRow, column_key, has_bad_bytes

# A short row gets empty cells only this far, so that its cost is not the header's width.
_PADDED_COLUMNS = 256
_LONGEST_NAME = 500


class Columns:
    def __init__(self, header: Header, wanted: Wanted, shortest_row: int) -> None:
        self.header, self._wanted, self._shortest_row = header, wanted, shortest_row
        self._titles = header.names
        if has_bad_bytes("".join(self._titles)):
            raise BadInputError(f"Line {header.line}: {BAD_BYTES[1]}")
        self._names = distinct(name or f"column {at + 1}" for at, name in enumerate(self._titles))
        self._keys = _keys(self._titles)
        keys = wanted.keys
        needed = [at for at, name in enumerate(self._names) if column_key(name) in keys]
        self._first_needed = min(needed, default=0)
        self._padding = {
            self._names[at]: ""
            for at in [*range(min(len(self._names), _PADDED_COLUMNS)), *needed]
            if self._titles[at] or at in needed
        }

    def is_repeated_by(self, cells: list[str]) -> bool:
        """Whether a row is the header again, in any order, and with a few columns changed."""
        if len(self._keys) == 1:
            return [cell.strip() for cell in cells] == self._titles
        if max(map(len, cells)) > _LONGEST_NAME:
            return False
        keys = _keys(cell.strip().strip('"') for cell in cells)
        shared = len(keys & self._keys)
        return keys == self._keys or (
            shared > 1
            and (shared == len(keys) or 2 * shared > len(self._keys))
            and not self._wanted.absent_from(keys)
        )

    def under(self, header: Header, note: Note) -> "Columns":
        if list(map(column_key, header.names)) == list(map(column_key, self._titles)):
            return self
        note(f"Line {header.line} is a header with other columns or another order, and is obeyed.")
        return Columns(header, self._wanted, shortest_row=0)

    def record(self, line: int, cells: list[str]) -> RawRow:
        named = zip(self._names, self._titles, cells, strict=False)
        # A column without a name counts only where it holds something.
        fields = {name: cell for name, title, cell in named if title or cell}
        fields |= {name: "" for name in self._padding if name not in fields}
        fault = None
        if len(cells) > len(self._names) and self._may_have_slipped(cells):
            fault = (
                "invalid_csv_row",
                f"The row has {len(cells)} cells and the header has {len(self._names)}. "
                f"Put quotes around each cell that holds {self.header.delimiter!r}.",
            )
        elif any(map(has_bad_bytes, cells)):
            fault = BAD_BYTES
        return RawRow(f"line {line}", fields, fault, tabular=True)

    def _may_have_slipped(self, cells: list[str]) -> bool:
        """Empty cells at the end are harmless only if no prompt's tail can have pushed them out."""
        if "".join(cells[len(self._names) :]).strip():
            return True
        tail = [cell for cell in cells[self._first_needed + 1 :] if cell.strip()]
        return bool(tail) and (len(cells) != self._shortest_row or tail[0].startswith(" "))


def bad_row(line: int, message: str) -> RawRow:
    return RawRow(f"line {line}", fault=("invalid_csv_row", message))


def hides_rows(line: int, lines: list[str], header: Header) -> RawRow | None:
    """An error, if a cell of several lines is more likely whole rows between two stray quotes."""
    if len(lines) == 1 or header.delimiter == NO_DELIMITER:
        return None
    firsts = []
    for row in filter(None, csv.reader(lines, delimiter=header.delimiter, quoting=csv.QUOTE_NONE)):
        if len(row) != len(header.cells) or not row[0].strip():
            return None
        firsts.append(row[0].strip())
    # Text seldom has tabs, but it has commas, so those rows must also count up.
    counts_up = all(first.isdecimal() and len(first) < 20 for first in firsts) and all(
        int(one) + 1 == int(other) for one, other in pairwise(firsts)
    )
    if not (counts_up or header.delimiter == "\t"):
        return None
    return bad_row(
        line,
        f"Lines {line} to {line + len(lines) - 1} look like {len(firsts)} rows, but quotes make "
        'them one. If they are rows, quote each cell that has a " and write that " twice. '
        "If they are one, save the file as JSONL.",
    )


def _keys(names: Iterable[str]) -> set[str]:
    return {column_key(name) for name in names if name}
