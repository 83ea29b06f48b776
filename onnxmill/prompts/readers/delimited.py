"""The rows of a CSV, TSV or Markdown table. Python's `csv` splits them into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import TypeAlias

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.columns import WantedColumns, column_key, distinct
from onnxmill.prompts.readers.header import NO_DELIMITER, Header, find_header
from onnxmill.prompts.readers.raw_row import (
    BAD_BYTES,
    MAX_ROW_CHARACTERS,
    Note,
    RawRow,
    has_bad_bytes,
)

_HEADER_SEARCH_LINES = 50
# A short row gets empty cells only this far, so that its cost is not the header's width.
_PADDED_COLUMNS = 256
_LONGEST_NAME = 500
# Nothing, DOS's end-of-file mark, and the fence around a table that was copied from a chat.
_FILLER = ("", "\x1a", "```")
_MARKDOWN_RULE = re.compile(r"[ |:+]*+-[-|:+ ]*\n?")

# A row's first line number, its lines, and its cells unless its quotes are wrong.
_SplitRow: TypeAlias = tuple[int, list[str], list[str] | None]


def read_table(pieces: Iterator[str], wanted: WantedColumns, note: Note) -> Iterator[RawRow]:
    csv.field_size_limit(2**31 - 1)  # it is rows that we limit
    head, size = [], 0
    for line in islice(pieces, _HEADER_SEARCH_LINES):
        head.append(line)
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            break
    header = find_header(head, wanted, note)
    below = head[header.line :]
    is_markdown = header.delimiter == "|" and any(map(_MARKDOWN_RULE.fullmatch, below[:1]))
    split = _split_markdown if is_markdown else _split
    widths = (len(row) for row in csv.reader(below, delimiter=header.delimiter) if len(row) > 1)
    separator = None if is_markdown or header.delimiter == NO_DELIMITER else header.delimiter
    columns = _Columns(header, wanted, shortest_row=min(widths, default=0))
    for number, lines, cells in split(chain(below, pieces), header):
        if cells is None:
            yield _bad_row(number, 'A quote is out of place. In a quoted cell, write each " twice.')
        elif cells == columns.header.cells or all(cell.strip() in _FILLER for cell in cells):
            continue
        elif columns.is_repeated_by(cells):  # as where files were joined
            columns = columns.after_repeat(replace(header, line=number, cells=cells), note)
        else:
            yield _swallowed_rows(number, lines, header) or columns.row(number, cells, separator)


def _split_markdown(pieces: Iterator[str], header: Header) -> Iterator[_SplitRow]:
    """Quotes mean nothing here, and a backslash escapes only a bar."""
    for number, line in enumerate(pieces, start=header.line + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise _too_long(number)
        if not _MARKDOWN_RULE.fullmatch(line):
            escaped = re.sub(r"\\(?!\|)", r"\\\\", line)
            (cells,) = csv.reader([escaped], delimiter="|", quoting=csv.QUOTE_NONE, escapechar="\\")
            yield number, [line], [cell.strip() for cell in cells]


def _split(pieces: Iterator[str], header: Header) -> Iterator[_SplitRow]:
    number, lines = header.line + 1, list[str]()

    def remembered() -> Iterator[str]:
        size = 0
        for line in pieces:
            if (size := len(line) + (size if lines else 0)) > MAX_ROW_CHARACTERS:
                raise _too_long(number)
            lines.append(line)
            yield line

    delimiter = header.delimiter
    reader = csv.reader(
        remembered(), delimiter=delimiter, skipinitialspace=header.padded, strict=True
    )
    while True:
        try:
            yield number, lines, next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(lines) > 1:
                raise BadInputError(
                    f"A quote that opens on line {number} is not closed properly, so the rows "
                    'after it cannot be told apart. Close it, and write each " inside a quoted '
                    "cell twice."
                ) from None
            # Tab-separated and one-column files are often written with no quoting at all.
            unquoted = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
            yield number, lines, next(unquoted) if delimiter in ("\t", NO_DELIMITER) else None
        number, lines = number + len(lines), []


def _too_long(line: int) -> BadInputError:
    limit = f"{MAX_ROW_CHARACTERS:,} characters"
    return BadInputError(f"The row on line {line} has over {limit}. Shorten it.")


class _Columns:
    """Puts cells under their header's names, and watches for signs that they have slipped."""

    def __init__(self, header: Header, wanted: WantedColumns, shortest_row: int) -> None:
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

    def after_repeat(self, header: Header, note: Note) -> "_Columns":
        if list(map(column_key, header.names)) == list(map(column_key, self._titles)):
            return self
        note(f"Line {header.line} is a header with other columns or another order, and is obeyed.")
        return _Columns(header, self._wanted, shortest_row=0)

    def row(self, line: int, cells: list[str], separator: str | None) -> RawRow:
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
        return RawRow(f"line {line}", fields, fault, tabular=True, separator=separator)

    def _may_have_slipped(self, cells: list[str]) -> bool:
        """Empty cells at the end are harmless only if no prompt's tail can have pushed them out."""
        if "".join(cells[len(self._names) :]).strip():
            return True
        tail = [cell for cell in cells[self._first_needed + 1 :] if cell.strip()]
        return bool(tail) and (len(cells) != self._shortest_row or tail[0].startswith(" "))


def _bad_row(line: int, message: str) -> RawRow:
    return RawRow(f"line {line}", fault=("invalid_csv_row", message))


def _swallowed_rows(line: int, lines: list[str], header: Header) -> RawRow | None:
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
    return _bad_row(
        line,
        f"Lines {line} to {line + len(lines) - 1} look like {len(firsts)} rows, but quotes make "
        'them one. If they are rows, quote each cell that has a " and write that " twice. '
        "If they are one, save the file as JSONL.",
    )


def _keys(names: Iterable[str]) -> set[str]:
    return {column_key(name) for name in names if name}
