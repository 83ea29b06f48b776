"""Bytes to lines, within the limits on their length and on blank ones."""

import io
import re
from collections.abc import Iterator

import chardet

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.raw_row import MAX_ROW_CHARACTERS, Note, check_blank_rows

# Given every encoding to choose from, chardet misreads a quarter of short Windows-1252 files.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# The sample is that line alone. Plain lines tell nothing, and chardet takes a log's colour codes
# in them for binary data. A damaged row further on costs only itself.
_FIRST_ACCENTED_LINE = re.compile(
    rb"(?:[\x01-\x7f]*(?:\n(?!\0)|\Z))?([\0-\x7f]*+([^\n]{,4096})\n?\0*)"
)
_BLANK = re.compile(r"""[\s,;|"`]*+""")


def open_text(stream: io.BufferedReader, encoding: str | None, note: Note) -> io.TextIOWrapper:
    """Bytes that cannot be decoded stay as lone surrogates, for their row to report."""
    if encoding is None:
        sample, accented = next(_FIRST_ACCENTED_LINE.finditer(stream.peek())).groups()
        encoding = chardet.detect(
            sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
        )["encoding"]
        if encoding is None:
            raise BadInputError("It seems to hold binary data. If it is text, pass its --encoding.")
        if encoding == "cp1252":
            example = accented[:40].decode(encoding, "replace").strip()
            note(
                f"It was read as Windows-1252, which gives {example!r}. If that "
                "is wrong, save it as UTF-8 or name its encoding, as in --encoding cp1251."
            )
    # A file that begins in ASCII may go on in UTF-8.
    return io.TextIOWrapper(stream, "utf-8" if encoding == "ascii" else encoding, "surrogateescape")


def read_pieces(text: io.TextIOWrapper) -> Iterator[str]:
    """Lines, of which one past the limit comes in several pieces. CRLF and CR become LF."""
    blank = total = 0
    try:
        while piece := text.readline(MAX_ROW_CHARACTERS + 1):
            total += 1
            piece = piece.lstrip("\ufeff")  # joined files have a mark in the middle
            if _BLANK.fullmatch(piece):
                check_blank_rows(blank := blank + 1, total)
            yield piece
    except UnicodeError:
        raise BadInputError("Its text is damaged or cut short. Save it again as UTF-8.") from None


def whole_lines(pieces: Iterator[str]) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, with None for each that is past the limit."""
    for number, piece in enumerate(pieces, start=1):
        if len(piece) <= MAX_ROW_CHARACTERS or piece.endswith("\n"):
            yield number, piece
            continue
        yield number, None
        while piece and not piece.endswith("\n"):
            piece = next(pieces, "")
