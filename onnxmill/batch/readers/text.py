"""Bytes to lines, whatever the encoding and the line ends."""

import codecs
import io
import re
from collections.abc import Callable, Iterator

from onnxmill.batch.readers.record import MAX_RECORD_CHARACTERS
from onnxmill.errors import BadInputError

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_VALID_NON_ASCII = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")
# Western text has an accent here and there. Whole words of high bytes are another alphabet.
_FOREIGN_WORD = re.compile("[\udcc0-\udcff][\udc80-\udcff]{4}|(?:[\udc81-\udc83].){3}")

BAD_BYTES = (
    "invalid_encoding",
    "The row is not valid Unicode. Save the file as UTF-8, or name its encoding with --encoding.",
)


def has_bad_bytes(text: str) -> bool:
    return not text.isascii() and _SURROGATE.search(text) is not None


class TextFile:
    """Decoded text, in which CRLF and CR have become LF. U+2028 and its kin end no line.

    Bytes that cannot be decoded stay as lone surrogates, so that they cost only their own row.
    """

    def __init__(
        self, stream: io.BufferedReader, encoding: str | None, note: Callable[[str], None]
    ) -> None:
        head = stream.peek(4096)[:4096]
        marked = next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), None)
        chosen = marked or encoding or _unmarked_utf16(head)
        self._may_be_western = chosen is None and not head.startswith(codecs.BOM_UTF8)
        self._note = note
        self._text = io.TextIOWrapper(stream, chosen or "utf-8", errors="surrogateescape")

    def pieces(self) -> Iterator[str]:
        """Whole lines, except that one past the limit comes in several pieces."""
        try:
            while piece := self._text.readline(MAX_RECORD_CHARACTERS + 1):
                # Files that were joined end to end have a mark in the middle.
                yield piece if piece.isascii() else self._repaired(piece.lstrip("\ufeff"))
        except UnicodeError:
            raise BadInputError(
                f"It is not valid {self._text.encoding}, or is cut short. Save it again as UTF-8."
            ) from None

    def _repaired(self, piece: str) -> str:
        if not self._may_be_western:
            return piece
        if not has_bad_bytes(piece):
            self._may_be_western = piece.isascii()
            return piece
        if _FOREIGN_WORD.search(piece):
            raise BadInputError(
                "It is neither UTF-8 nor Windows-1252. Save it as UTF-8, or name its encoding, "
                "as in --encoding cp1251."
            )
        if _VALID_NON_ASCII.search(piece):
            return piece
        try:
            western = piece.encode(errors="surrogateescape").decode("cp1252")
        except UnicodeDecodeError:
            return piece
        self._note("It is not UTF-8, so it was read as Windows-1252. --encoding names another.")
        return western


def whole_lines(pieces: Iterator[str]) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, with None for each that is past the limit."""
    for number, piece in enumerate(pieces, start=1):
        if len(piece) <= MAX_RECORD_CHARACTERS or piece.endswith("\n"):
            yield number, piece
            continue
        yield number, None
        while piece and not piece.endswith("\n"):
            piece = next(pieces, "")


def _unmarked_utf16(head: bytes) -> str | None:
    """UTF-16 without a mark shows in the zero halves of its spaces, commas and letters."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if (even + odd) * 16 <= len(head):
        return None
    if min(even, odd) * 4 > max(even, odd):
        raise BadInputError("It holds binary data, not text. Save it as JSONL, CSV or Parquet.")
    return "utf-16-le" if odd > even else "utf-16-be"
