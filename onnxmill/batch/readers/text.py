"""Text to lines, within the limits on their length and on blank ones."""

import io
import re
from collections.abc import Iterator

from onnxmill.batch.readers.record import MAX_RECORD_CHARACTERS, check_blank_rows
from onnxmill.errors import BadInputError

_BLANK = re.compile(r"""[\s,;|"`]*+""")


def read_pieces(texts: Iterator[str]) -> Iterator[str]:
    """Lines, of which one past the limit comes in several pieces. CRLF and CR become LF."""
    text = io.TextIOWrapper(_Utf8(texts), "utf-8", "surrogatepass")
    blank = total = 0
    try:
        while piece := text.readline(MAX_RECORD_CHARACTERS + 1):
            total += 1
            piece = piece.lstrip("\ufeff")  # joined files have a mark in the middle
            if _BLANK.fullmatch(piece):
                check_blank_rows(blank := blank + 1, total)
            yield piece
    except UnicodeError:
        raise BadInputError("Its text is damaged or cut short. Save it again as UTF-8.") from None


class _Utf8(io.BufferedIOBase):
    """Text as a stream, for `TextIOWrapper` to cut into lines of bounded length."""

    name = ""

    def __init__(self, texts: Iterator[str]) -> None:
        self._texts = filter(None, texts)

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        # `TextIOWrapper` takes whatever length it is given.
        return next(self._texts, "").encode(errors="surrogatepass")


def whole_lines(pieces: Iterator[str]) -> Iterator[tuple[int, str | None]]:
    """Numbered lines, with None for each that is past the limit."""
    for number, piece in enumerate(pieces, start=1):
        if len(piece) <= MAX_RECORD_CHARACTERS or piece.endswith("\n"):
            yield number, piece
            continue
        yield number, None
        while piece and not piece.endswith("\n"):
            piece = next(pieces, "")
