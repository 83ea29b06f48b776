"""Bytes to text. chardet names the encoding, and Python's codecs decode it."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

import chardet

from onnxmill.batch.readers.record import Note
from onnxmill.errors import BadInputError

# Given every encoding to choose from, chardet misreads a quarter of short Windows-1252 files.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK_BYTES = 2048
# The sample ends with the first line that is not ASCII, so later damage cannot sway the guess.
_THROUGH_FIRST_ACCENT = re.compile(rb"[\0-\x7f]*.*\n?\0*")


def decoded(stream: IO[bytes], encoding: str | None, note: Note) -> Iterator[str]:
    """Bytes that cannot be decoded stay as lone surrogates, so they cost only their own row."""
    blocks = iter(lambda: stream.read(_BLOCK_BYTES), b"")
    for block in blocks:
        # Plain ASCII tells nothing, and a file's first accent may come after gigabytes of it.
        if encoding is None and block.isascii() and b"\0" not in block:
            yield block.decode()
            continue
        block += next(blocks, b"")
        encoding = encoding or _detected(_THROUGH_FIRST_ACCENT.findall(block)[0], note)
        yield from codecs.iterdecode(chain([block], blocks), encoding, "surrogateescape")


def _detected(sample: bytes, note: Note) -> str:
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    if encoding is None:
        raise BadInputError("It seems to hold binary data. If it is text, pass its --encoding.")
    if encoding == "cp1252":
        example = re.findall(r".{,20}[^\0-\x7f].{,20}", sample.decode(encoding, "replace"))
        note(
            f"It was read as Windows-1252, which gives {''.join(example[:1]).strip()!r}. If that "
            "is wrong, save it as UTF-8 or name its encoding, as in --encoding cp1251."
        )
    return encoding
