"""Chooses the reader for a file, from its first bytes and its name."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import PurePosixPath
from typing import Any

from onnxmill.config.reading import ReadingSettings
from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.arrow import ARROW_FILE, ARROW_STREAM, read_arrow
from onnxmill.prompts.readers.columns import WantedColumns
from onnxmill.prompts.readers.delimited import read_table
from onnxmill.prompts.readers.header import is_header
from onnxmill.prompts.readers.json_text import is_json_object, read_json
from onnxmill.prompts.readers.parquet import read_parquet
from onnxmill.prompts.readers.raw_row import (
    BAD_BYTES,
    EXPANSION_ALLOWANCE,
    Note,
    RawRow,
    check_expansion,
    has_bad_bytes,
    too_long,
)
from onnxmill.prompts.readers.text import open_text, read_pieces, whole_lines

_JSON = (".jsonl", ".ndjson", ".json")
_TABLE = (".csv", ".tsv", ".tab")
_TEXT = (".txt", ".text")
_ARROW = (".arrow", ".feather")
_WORKBOOK = (".xlsx", ".xlsm")
# Those that jobs of formats 1 to 3 skipped in a folder.
LATER_SUFFIXES = (*_ARROW, *_WORKBOOK)
# The one that loses least comes first.
SUFFIXES = (".parquet", ".pq", *_ARROW, *_JSON, *_TABLE, *_WORKBOOK, *_TEXT)
_ZIP = b"PK\x03\x04"
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), one with a password, or a Word file",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}
# The encoding is told from this much. Being past the allowance, it refuses a gzip bomb at once.
_HEAD_BYTES = EXPANSION_ALLOWANCE + 1
_FENCE = re.compile(r"```\w*\s*")
_REMEDY = "Save it as .xlsx, .csv, .tsv, .jsonl, .json, .parquet, .arrow or .txt."


def has_known_suffix(name: str) -> bool:
    return suffix_of(name) in SUFFIXES


def read_raw_rows(
    name: str,
    raw: io.RawIOBase,
    wanted: WantedColumns,
    settings: ReadingSettings,
    note: Note,
    names_classes: bool = True,
) -> Iterator[RawRow]:
    stream: io.BufferedReader[Any] = io.BufferedReader(raw, _HEAD_BYTES)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = io.BufferedReader(_Gunzipped(stream), _HEAD_BYTES)
    head = stream.peek(8)[:8]
    if settings.sheet is not None and not head.startswith(_ZIP):
        note("It is no workbook, so it is read whatever --sheet says.")
    if head.startswith(b"PAR1"):
        return read_parquet(stream, wanted, names_classes)
    if head.startswith((ARROW_FILE, ARROW_STREAM)) or (head and suffix_of(name) in _ARROW):
        return read_arrow(stream, wanted)
    if head.startswith(_ZIP):
        from onnxmill.prompts.readers.workbook import read_workbook  # openpyxl is slow to import

        return read_workbook(stream, wanted, settings.sheet, note)
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise BadInputError(f"It is {kind}. {_REMEDY}")
    pieces = read_pieces(open_text(stream, settings.encoding, note))
    return _read_text(suffix_of(name), pieces, wanted, note)


def _read_text(
    suffix: str, pieces: Iterator[str], wanted: WantedColumns, note: Note
) -> Iterator[RawRow]:
    if suffix in _JSON:  # JSON that was copied from a chat comes in a fence
        pieces = ("\n" if _FENCE.fullmatch(piece) else piece for piece in pieces)
    first, second, pieces = _first_two_lines(pieces)
    if not first:
        return iter(())
    if suffix in _TABLE:
        return read_table(pieces, wanted, note)
    if suffix in _JSON or is_json_object(first):
        return read_json(pieces, (first, second), suffix == ".json", wanted, note)
    if suffix not in (*_TEXT, ""):
        raise BadInputError(f"Its content and its name do not tell us how to read it. {_REMEDY}")
    # Excel's "Unicode Text" is a table with the suffix .txt.
    if is_header(first) or not wanted.is_among(["prompt"]):
        return read_table(pieces, wanted, note)
    return _read_plain_text(pieces)


def _first_two_lines(pieces: Iterator[str]) -> tuple[str, str, Iterator[str]]:
    """The first two lines that are not blank, and the whole text again."""
    seen: list[Iterator[str]] = []
    found = []
    for _ in range(2):
        blank, line = next((each for each in enumerate(pieces) if each[1].strip()), (0, ""))
        seen += [repeat("\n", blank), iter([line] if line else [])]
        found.append(line.strip())
    return found[0], found[1], chain(*seen, pieces)


def _read_plain_text(pieces: Iterator[str]) -> Iterator[RawRow]:
    for number, line in whole_lines(pieces):
        place = f"line {number}"
        if line is None:
            yield too_long(place)
        elif prompt := line.strip().rstrip("\x1a"):
            yield RawRow(place, {"prompt": prompt}, BAD_BYTES if has_bad_bytes(prompt) else None)


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


class _Gunzipped(io.RawIOBase):
    """The content of a gzip stream, refused once it expands as no real prompt file does."""

    def __init__(self, packed: io.BufferedReader) -> None:
        self._packed = packed
        self._content = gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = self._content.readinto(buffer)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BadInputError(f"It is damaged gzip ({error}). Compress it again.") from None
        check_expansion(self._content.tell(), self._packed.tell(), "Decompress it first.")
        return size
