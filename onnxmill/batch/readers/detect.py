"""Chooses the reader for a file, from its first bytes and its name."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from onnxmill.batch.readers.delimited import Wanted, read_plain_text, read_table
from onnxmill.batch.readers.json_text import read_json_document, read_json_lines
from onnxmill.batch.readers.parquet import read_parquet
from onnxmill.batch.readers.record import Record, column_key
from onnxmill.batch.readers.text import TextFile
from onnxmill.errors import BadInputError

MAX_GZIP_RATIO = 500
_GZIP_ALLOWANCE = 32 * 2**20  # bytes that may expand at any ratio

_JSON = (".jsonl", ".ndjson", ".json")
_TABLE = (".csv", ".tsv", ".tab")
_TEXT = (".txt", ".text")
_KNOWN = (*_JSON, *_TABLE, *_TEXT, ".parquet", ".pq")
_FOREIGN = {
    b"PK\x03\x04": "an Excel workbook or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file",
    b"%PDF-": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}
_FENCE = re.compile(r"```\w*\s*")
_REMEDY = "Save it as .jsonl, .json, .csv, .tsv, .parquet or .txt, with or without gzip."

PROMPT_COLUMNS: Wanted = (frozenset({"prompt"}), frozenset({"messages"}))


def has_known_suffix(name: str) -> bool:
    return _suffix(name) in _KNOWN


def read_records(
    name: str,
    raw: io.RawIOBase,
    wanted: Wanted,
    encoding: str | None,
    note: Callable[[str], None],
) -> Iterator[Record]:
    stream: io.BufferedReader[Any] = io.BufferedReader(raw, 2**16)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = io.BufferedReader(_Gunzipped(stream), 2**16)
    head = stream.peek(8)
    if head.startswith(b"PAR1"):
        return read_parquet(stream, wanted)
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise BadInputError(f"It is {kind}. {_REMEDY}")
    return _read_text(_suffix(name), TextFile(stream, encoding, note).pieces(), wanted)


def _read_text(suffix: str, pieces: Iterator[str], wanted: Wanted) -> Iterator[Record]:
    if suffix in _JSON:  # JSON that was copied from a chat comes in a fence
        pieces = ("\n" if _FENCE.fullmatch(piece) else piece for piece in pieces)
    first, second, pieces = _first_two_lines(pieces)
    if not first:
        return iter(())
    if suffix in _TABLE:
        return read_table(pieces, wanted)
    opens_document = first in ("[", "{") or (
        first.startswith("[") and (not second or first.endswith((",", "{")))
    )
    if suffix in _JSON:
        is_document = opens_document or (suffix == ".json" and first.startswith("["))
        return read_json_document(pieces) if is_document else read_json_lines(pieces)
    if isinstance(_parsed(first), dict):
        return read_json_lines(pieces)
    if suffix not in (*_TEXT, ""):
        raise BadInputError(f"Its content and its name do not tell us how to read it. {_REMEDY}")
    # Excel's "Unicode Text" is a table with the suffix .txt.
    has_header = "\t" in first and "prompt" in map(column_key, first.split("\t"))
    if has_header or wanted not in (PROMPT_COLUMNS, PROMPT_COLUMNS[:1]):
        return read_table(pieces, wanted)
    return read_plain_text(pieces)


def _first_two_lines(pieces: Iterator[str]) -> tuple[str, str, Iterator[str]]:
    """The first two lines that are not blank, and the whole text again."""
    seen: list[Iterator[str]] = []
    found = []
    for _ in range(2):
        blank, line = 0, ""
        for piece in pieces:
            if piece.strip():
                line = piece
                break
            blank += 1
        seen += [("\n" for _ in range(blank)), iter([line] if line else [])]
        found.append(line.strip())
    return found[0], found[1], chain(*seen, pieces)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _suffix(name: str) -> str:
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
        if self._content.tell() > max(_GZIP_ALLOWANCE, MAX_GZIP_RATIO * self._packed.tell()):
            raise BadInputError(
                f"It expands to over {MAX_GZIP_RATIO} times its size. If that is meant, "
                "decompress it first."
            )
        return size
