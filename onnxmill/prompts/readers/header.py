"""Which line of a table is its header, and what separates its cells."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.chats import as_chat
from onnxmill.prompts.readers.columns import PROMPT_COLUMNS, WantedColumns, column_key
from onnxmill.prompts.readers.raw_row import Note

MAX_TABLE_WIDTH = 250_000
DELIMITERS = ",;\t|"
# With one column, a comma in a prompt is a comma: the delimiter is a character that no text has.
NO_DELIMITER = "\udfff"


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip().strip('"') for cell in self.cells]

    @property
    def padded(self) -> bool:
        """Whether a space follows each delimiter, as in `id, prompt`."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def find_header(head: list[str], wanted: WantedColumns, note: Note) -> Header:
    """The first of these lines that names the wanted columns. Lines above it are a title."""
    named = (reading for reading in _readings(head) if wanted.is_among(reading.names))
    header = next(named, None)
    if header and len(header.cells) == 1:
        # A title may be the very word "Prompt"; the real header then follows, and is wider.
        below = next(named, header)
        if len(below.cells) > 1 and not "".join(head[header.line : below.line - 1]).strip():
            header = below
    if header is None and wanted == PROMPT_COLUMNS:
        header = next((each for each in _readings(head[:5]) if _is_over_chat(each, head)), None)
    if header is None:
        first_lines = _readings([line for line in head if line.strip()][:5] or [""])
        raise wanted.refusal(max(first_lines, key=lambda each: len(each.cells)).names)
    if (real := _header_above(header, head)) and not wanted.is_among(real.names):
        raise BadInputError(
            f"{wanted.refusal(real.names)} If line {header.line} is the header and not a row, "
            "delete the lines above it."
        )
    titles = [line for line in head[: header.line - 1] if line.strip(f" \n`{DELIMITERS}")]
    if sum(line.count(header.delimiter) + 1 >= len(header.cells) for line in titles) > 1:
        note(f"Line {header.line} is taken as the header, so the lines above it are skipped.")
    return header


def is_header(line: str) -> bool:
    """Whether a line is surely a header with a `prompt` column, and not itself a prompt."""
    return any(
        len(each.cells) > 1
        and PROMPT_COLUMNS.is_among(each.names)
        and (each.delimiter in "\t|" or not _is_prose(each.cells))
        for each in _readings([line] if len(line) < MAX_TABLE_WIDTH else [])
    )


def _readings(head: list[str]) -> Iterator[Header]:
    """Each line as a header, split by each delimiter that it holds."""
    for number, line in enumerate(head, start=1):
        for delimiter in [each for each in DELIMITERS if each in line] or [NO_DELIMITER]:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            if len(cells) <= MAX_TABLE_WIDTH:
                yield Header(number, delimiter, cells)
            elif number == 1:
                raise BadInputError(f"It has over {MAX_TABLE_WIDTH:,} columns. Remove some.")


def _is_over_chat(header: Header, head: list[str]) -> bool:
    rows = filter(None, csv.reader(head[header.line :], delimiter=header.delimiter))
    return (
        any(header.names)
        and not (_is_prose(header.cells) or any(map(as_chat, header.cells)))
        and any(len(row) == len(header.cells) and any(map(as_chat, row)) for row in islice(rows, 1))
    )


def _header_above(found: Header, head: list[str]) -> Header | None:
    """The header of a table in which `found` is only a row that holds a column's name."""
    keys = set(map(column_key, found.names))
    if found.line == 1 or (len(keys) > 1 and not keys.isdisjoint({"id", "custom_id"})):
        return None
    # A blank line above, in a file that is not double-spaced, ends whatever came before.
    above, below = head[found.line - 2], head[found.line : found.line + 1]
    set_apart = not above.strip(f" \n{DELIMITERS}") and "".join(below).strip()
    for delimiter in DELIMITERS:
        *rows, own = csv.reader(head[: found.line], delimiter=delimiter)
        within_cell = any("\n" in cell for cell in own)
        for row in rows:
            is_full = len(row) > 1 and all(cell.strip() for cell in row[1:])
            is_alike = len(row) == len(own) and (_is_prose(own) or not _is_prose(row))
            if is_full and (within_cell or (is_alike and not set_apart)):
                return Header(0, delimiter, row)
    return None


def _is_prose(cells: list[str]) -> bool:
    return any(cell.startswith(" ") for cell in cells[1:])
