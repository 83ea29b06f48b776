"""The rows of a CSV, TSV or Markdown table. Python's `csv` splits them into cells."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import TypeAlias

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.columns import Wanted
from onnxmill.prompts.readers.header import NO_DELIMITER, Header, find_header
from onnxmill.prompts.readers.raw_row import MAX_RECORD_CHARACTERS, Note, RawRow
from onnxmill.prompts.readers.table_rows import Columns, bad_row, hides_rows

_HEADER_SEARCH_LINES = 50
# Nothing, DOS's end-of-file mark, and the fence around a table that was copied from a chat.
_FILLER = ("", "\x1a", "```")
_MARKDOWN_RULE = re.compile(r"[ |:+]*+-[-|:+ ]*\n?")

# A row's first line number, its lines, and its cells unless its quotes are wrong.
_SplitRow: TypeAlias = tuple[int, list[str], list[str] | None]


def read_table(pieces: Iterator[str], wanted: Wanted, note: Note) -> Iterator[RawRow]:
    csv.field_size_limit(2**31 - 1)  # it is rows that we limit
    head, size = [], 0
    for line in islice(pieces, _HEADER_SEARCH_LINES):
        head.append(line)
        if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
            break
    header = find_header(head, wanted, note)
    below = head[header.line :]
    is_markdown = header.delimiter == "|" and any(map(_MARKDOWN_RULE.fullmatch, below[:1]))
    split = _split_markdown if is_markdown else _split
    widths = (len(row) for row in csv.reader(below, delimiter=header.delimiter) if len(row) > 1)
    columns = Columns(header, wanted, shortest_row=min(widths, default=0))
    for number, lines, cells in split(chain(below, pieces), header):
        if cells is None:
            yield bad_row(number, 'A quote is out of place. In a quoted cell, write each " twice.')
        elif cells == columns.header.cells or all(cell.strip() in _FILLER for cell in cells):
            continue
        elif columns.is_repeated_by(cells):  # as where files were joined
            columns = columns.under(replace(header, line=number, cells=cells), note)
        else:
            yield hides_rows(number, lines, header) or columns.record(number, cells)


def _split_markdown(pieces: Iterator[str], header: Header) -> Iterator[_SplitRow]:
    """Quotes mean nothing here, and a backslash escapes only a bar."""
    for number, line in enumerate(pieces, start=header.line + 1):
        if len(line) > MAX_RECORD_CHARACTERS:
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
            if (size := len(line) + (size if lines else 0)) > MAX_RECORD_CHARACTERS:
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
    limit = f"{MAX_RECORD_CHARACTERS:,} characters"
    return BadInputError(f"The row on line {line} has over {limit}. Shorten it.")
