"""CSV and TSV, and plain text with a prompt on each line."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from onnxmill.batch.readers.record import (
    MAX_RECORD_CHARACTERS,
    Record,
    column_key,
    quoted,
    too_long,
)
from onnxmill.batch.readers.text import BAD_BYTES, has_bad_bytes, whole_lines
from onnxmill.errors import BadInputError

_DELIMITERS = ",;\t|"
# With one column, a comma in a prompt is a comma: the delimiter is a character that no text has.
_NO_DELIMITER = "\udfff"
_HEADER_SEARCH_LINES = 50
# Nothing, DOS's end-of-file mark, and the fence around a table that was copied from a chat.
_FILLER = ("", "\x1a", "```")

# Any one of these sets of column keys makes a line the header.
Wanted = Sequence[frozenset[str]]


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]

    @property
    def padded(self) -> bool:
        """Whether a space follows each delimiter, as in `id, prompt`."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def read_plain_text(pieces: Iterator[str]) -> Iterator[Record]:
    for number, line in whole_lines(pieces):
        place = f"line {number}"
        if line is None:
            yield too_long(place)
        elif prompt := line.strip().rstrip("\x1a"):
            yield Record(place, {"prompt": prompt}, BAD_BYTES if has_bad_bytes(prompt) else None)


def read_table(pieces: Iterator[str], wanted: Wanted) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = _bounded_lines(pieces)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    header = _find_header(head, wanted)
    names = _column_names(header)
    titles = [name.strip() for name in header.names]
    for number, cells in _split(chain(head[header.line :], lines), header):
        place = f"line {number}"
        if cells is None:
            message = 'A quote is out of place. Inside a quoted cell, write each " twice.'
            yield Record(place, fault=("invalid_csv_row", message))
        elif any(cell.strip() not in _FILLER for cell in cells) and (
            [cell.strip() for cell in cells] != titles  # joined files repeat their header
        ):
            yield _record(place, names, cells, header.delimiter)


def _record(place: str, names: list[str], cells: list[str], delimiter: str) -> Record:
    fields = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
    # A column without a name counts only where it holds something.
    fields = {name: cell for name, cell in fields.items() if cell or not name.startswith("column ")}
    fault = None
    if any(cell.strip() for cell in cells[len(names) :]):
        fault = (
            "invalid_csv_row",
            f"The row has {len(cells)} cells and the header has {len(names)}. "
            f"Put quotes around each cell that holds {delimiter!r}.",
        )
    elif any(map(has_bad_bytes, cells)):
        fault = BAD_BYTES
    return Record(place, fields, fault, tabular=True)


def _bounded_lines(pieces: Iterator[str]) -> Iterator[str]:
    for number, line in whole_lines(pieces):
        if line is None:
            raise BadInputError(
                f"Line {number} has over {MAX_RECORD_CHARACTERS:,} characters. Shorten it."
            )
        yield line


def _readings(head: list[str]) -> Iterator[_Header]:
    """Each line as a header, split by each delimiter that it holds."""
    for number, line in enumerate(head, start=1):
        for delimiter in [each for each in _DELIMITERS if each in line] or [_NO_DELIMITER]:
            yield _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter), []))


def _find_header(head: list[str], wanted: Wanted) -> _Header:
    """The first line that names the wanted columns. Lines above it are a title."""
    found = [
        reading
        for reading in _readings(head)
        if any(keys <= {_key(name) for name in reading.names} for keys in wanted)
    ]
    if not found:
        widest = max(_readings(head[:5]), key=lambda reading: len(reading.names))
        raise missing_columns(wanted, [name.strip() for name in widest.names])
    # A title may be the very word "Prompt"; the real header then follows, and is wider.
    if len(found[0].names) == 1 and len(found) > 1 and len(found[1].names) > 1:
        between = head[found[0].line : found[1].line - 1]
        if not any(line.strip() for line in between):
            return found[1]
    return found[0]


def missing_columns(wanted: Wanted, names: Sequence[str]) -> BadInputError:
    absent = sorted(wanted[0] - {column_key(name) for name in names})
    return BadInputError(
        f"It has no column named {quoted(absent)}; its columns seem to be {quoted(names)}. "
        "Add a header row if there is none, or choose with --prompt-column or --template."
    )


def _key(name: str) -> str:
    return column_key(name.strip().strip('"'))


def _column_names(header: _Header) -> list[str]:
    names = [
        name.strip().strip('"') or f"column {number}"
        for number, name in enumerate(header.names, start=1)
    ]
    if has_bad_bytes("".join(names)):
        raise BadInputError(f"Line {header.line}: {BAD_BYTES[1]}")
    for number, name in enumerate(names):
        if name in names[:number]:
            # Renamed so that no cell is lost. A row that needs this column is refused later.
            names[number] = name + " " * number
    return names


def _split(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line number and its cells, or None where its quotes are wrong."""
    last = ""

    def remembered() -> Iterator[str]:
        nonlocal last
        for last in lines:  # noqa: UP028
            yield last

    reader = csv.reader(
        remembered(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
    )
    while True:
        first = reader.line_num + 1
        try:
            yield header.line + first, next(reader)
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > first:
                raise BadInputError(
                    f"A quote that opens on line {header.line + first} is not closed properly, "
                    'so the rows after it cannot be told apart. Close it, and write each " inside '
                    "a quoted cell twice."
                ) from None
            # Tab-separated and one-column files are often written with no quoting at all.
            literal = header.delimiter in ("\t", _NO_DELIMITER)
            yield (
                header.line + first,
                last.rstrip("\n").split(header.delimiter) if literal else None,
            )
