"""JSONL and JSON arrays."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.chats import as_chat
from onnxmill.prompts.readers.columns import WantedColumns
from onnxmill.prompts.readers.json_layouts import rows_within
from onnxmill.prompts.readers.raw_row import (
    BAD_BYTES,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    Note,
    RawRow,
    has_bad_bytes,
    too_long,
)
from onnxmill.prompts.readers.text import whole_lines

_AS_RECORDS = 'From pandas, save it with to_json(orient="records", lines=True).'
_TOO_DEEP = ("nested_too_deeply", f"The row nests over {MAX_NESTING} levels deep. Flatten it.")
_NOT_SPACE = re.compile(r"\S")


def is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def read_json(
    pieces: Iterator[str],
    opening: tuple[str, str],
    named_json: bool,
    wanted: WantedColumns,
    note: Note,
) -> Iterator[RawRow]:
    """`opening` is the first two lines that are not blank. Either suffix may hide either form."""
    first, second = opening
    is_document = (
        first in ("[", "{")
        or (first.startswith("[") and (named_json or not second or first.endswith((",", "{"))))
        or (first.startswith("{") and named_json and first.endswith((",", "{", "[")))
    )
    raw_rows = _read_document(pieces) if is_document else _read_lines(pieces)
    if first.startswith("{") and (is_document or not second):
        ahead = list(islice(raw_rows, 2))
        rows = rows_within(ahead[0].fields, wanted, named_json, note) if len(ahead) == 1 else None
        if rows is not None:
            line = ahead[0].place.partition(",")[0]
            return (
                _checked(f"{line}, item {item}", row, json.dumps(row, ensure_ascii=False))
                for item, row in enumerate(rows, start=1)
            )
        return chain(ahead, raw_rows)
    return raw_rows


def _read_lines(pieces: Iterator[str]) -> Iterator[RawRow]:
    for number, line in whole_lines(pieces):
        place = f"line {number}"
        if line is None:
            yield too_long(place, f"Shorten or split it. {_AS_RECORDS}")
        elif line.strip(" \t\n\x1a"):
            yield _parse_line(place, line)


def _read_document(pieces: Iterator[str]) -> Iterator[RawRow]:
    """The items of an array, or objects that follow each other over several lines each."""
    cursor = _Cursor(pieces)
    in_array = cursor.take("[")
    for item in count(1):
        if in_array and cursor.take("]"):
            break
        if not cursor.peek():
            if in_array:
                raise cursor.refusal("the array is never closed, so the file is cut short")
            break
        place = f"line {cursor.line}, item {item}"
        value, source = cursor.value()
        if len(source) > MAX_ROW_CHARACTERS:
            raise cursor.refusal(f"an item has over {MAX_ROW_CHARACTERS:,} characters")
        yield _checked(place, {"prompt": value} if isinstance(value, str) else value, source)
        if in_array and not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise cursor.refusal("a comma is missing")
    if cursor.peek():
        raise cursor.refusal("there is more text after the array")


def _parse_line(place: str, line: str) -> RawRow:
    try:
        return _checked(place, json.loads(line), line)
    except RecursionError:
        return RawRow(place, fault=_TOO_DEEP)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
    except ValueError:
        reason = "a number has too many digits"
    message = f"The line is not valid JSON: {reason}. Each line must hold one whole object."
    return RawRow(place, fault=("invalid_json_line", message))


def _checked(place: str, value: Any, source: str) -> RawRow:
    if isinstance(value, list) and as_chat(value):
        value = {"messages": value}
    elif isinstance(value, list) and not all(isinstance(item, dict) for item in value):
        message = 'The row is a list with no column names, as in pandas\' "values" layout.'
        return RawRow(place, fault=("invalid_json_line", f"{message} {_AS_RECORDS}"))
    elif not isinstance(value, dict):
        message = 'The row is not a JSON object. Write it as {"prompt": "…"}.'
        return RawRow(place, fault=("invalid_json_line", message))
    if source.count("{") + source.count("[") > MAX_NESTING and _nests_too_deeply(value):
        return RawRow(place, fault=_TOO_DEEP)
    # An escape such as \ud83d can also leave half a character.
    if has_bad_bytes(json.dumps(value, ensure_ascii=False) if "\\u" in source else source):
        return RawRow(place, value, BAD_BYTES)
    return RawRow(place, value)


def _nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


class _Cursor:
    """A position in a JSON text, of which only the current value and a margin are in memory."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found.group()

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.refusal(f"it nests over {MAX_NESTING} levels deep") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                fits = len(self._text) - self._at <= MAX_ROW_CHARACTERS
                if fits and self._read_more():
                    continue
                self.line = line
                limit = "" if fits else f", or an item has over {MAX_ROW_CHARACTERS:,} characters"
                raise self.refusal(error.msg.removesuffix(" at") + limit) from None
            except ValueError:
                raise self.refusal("a number has too many digits") from None
            source = self._text[self._at : end]
            self._advance(end)
            return value, source

    def refusal(self, reason: str) -> BadInputError:
        return BadInputError(
            f"It is not valid JSON at line {self.line}: {reason}. Correct it, or use JSONL, "
            "where each row has a line of its own and a bad line costs only itself."
        )

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """At least double what is unread, so that a long value is parsed only a few times."""
        unread, added = [self._text[self._at :]], 0
        for piece in self._pieces:
            unread.append(piece)
            added += len(piece)
            if added > max(len(unread[0]), 2**16):
                break
        self._text, self._at = "".join(unread), 0
        return added > 0
