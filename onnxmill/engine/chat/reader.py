"""Sorts a turn, as it is written, into reasoning, answer and tool calls.

It reads bytes, since a tag may be one token, several, or share a token with its neighbours.
"""

import codecs
import hashlib
from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import TypeAlias

from onnxmill.engine.chat.layout import Layout
from onnxmill.engine.completion import ToolCall
from onnxmill.engine.request import Request

# A token's position, and those of its bytes that belong to the answer.
Piece: TypeAlias = tuple[int, bytes]


class _Part(Enum):
    HEAD = auto()  # What comes next has yet to show.
    REASONING = auto()
    ANSWER = auto()
    CALLS = auto()


def _exits(layout: Layout, held: bool) -> dict[_Part, dict[bytes, _Part]]:
    """By part: the tags that end it, and the part that each begins."""
    tags: dict[_Part, dict[str, _Part]] = {part: {} for part in _Part}
    if form := layout.reasoning:
        tags[_Part.HEAD][form.opening] = _Part.REASONING
        tags[_Part.HEAD][form.header_end or form.answer_opening] = _Part.ANSWER
        tags[_Part.REASONING][form.closing] = _Part.HEAD
        tags[_Part.ANSWER][form.answer_closing] = _Part.HEAD
    if calls := layout.calls:
        tags[_Part.HEAD] |= dict.fromkeys((*calls.openings, *calls.first_openings), _Part.CALLS)
        tags[_Part.ANSWER] |= dict.fromkeys(calls.openings, _Part.CALLS)
    if held:  # A tag inside JSON or a label is text.
        tags[_Part.ANSWER] = {}
    return {part: {tag.encode(): to for tag, to in tags[part].items() if tag} for part in _Part}


class TurnReader:
    def __init__(self, layout: Layout, request: Request) -> None:
        self._layout = layout
        self._request = request
        self._exits = _exits(layout, request.holds_answer)
        self._has_headers = bool(layout.reasoning and layout.reasoning.header_end)
        self._part = _Part.REASONING if layout.opened else _Part.HEAD
        # Bytes that may yet turn out to be a tag, each with its token's position.
        self._pending, self._positions = bytearray(), list[int]()
        self._skipped: set[int] = set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._reasoning = ""
        self._tokens = 0
        self.reasoning_tokens = 0  # all up to the last that closes any reasoning
        if request.holds_answer and not layout.reasons:
            self.skip_to_answer()

    @property
    def reasoning(self) -> str:
        """It only ever grows at its end."""
        return self._reasoning.strip()

    @property
    def in_calls(self) -> bool:
        return self._part is _Part.CALLS

    @property
    def calls_begun(self) -> str:
        """As a grammar of calls would have them so far. A model may open them in another way."""
        assert self._layout.calls is not None
        return self._layout.calls.as_written(self._pending.decode(errors="replace"))

    def feed(self, position: int, spelled: bytes, skipped: bool) -> list[Piece]:
        """What the answer gains by this token. A `skipped` one may be a tag, but is not text."""
        self._pending += spelled
        self._positions += [position] * len(spelled)
        self._tokens += 1
        if skipped:
            self._skipped.add(position)
        gained: list[Piece] = []
        before = None
        while before is not self._part:
            before = self._part
            if before is _Part.REASONING:
                self.reasoning_tokens = self._tokens
            gained += self._advance()
        return gained

    def skip_to_answer(self) -> None:
        self._take(len(self._pending))
        self._part = _Part.HEAD if self._layout.calls else _Part.ANSWER

    def finish(self, tokens: Sequence[int], choice: int) -> tuple[list[Piece], list[ToolCall]]:
        """The rest of the answer, which has all that only looked like a call, and the calls.

        Their ids follow from the whole sequence of `tokens` and the number of the `choice`.
        """
        calls = self._read_calls(f"{choice}{tokens}") if self.in_calls else []
        if self._part is _Part.HEAD and not (self._has_headers or self.reasoning_tokens):
            self._part = _Part.ANSWER
        return self._release(len(self._pending)), calls

    def _advance(self) -> list[Piece]:
        """Sorts the pending bytes, up to the next change of part."""
        part, pending = self._part, self._pending
        exits = self._exits[part]
        if part is _Part.CALLS:
            return []
        starts = range(len(pending))
        if anchored := part is _Part.HEAD and not self._has_headers:
            blank = len(pending) - len(pending.lstrip())
            starts = range(blank, blank + 1)
        for start in starts:
            if tag := next((tag for tag in exits if pending.startswith(tag, start)), None):
                gained = self._release(start)
                self._part = exits[tag]
                self._take(0 if self.in_calls else len(tag))
                return gained
            if any(tag.startswith(pending[start:]) for tag in exits):
                return [] if anchored else self._release(start)
        if not anchored:
            return self._release(len(pending))
        self._take(starts[0] if self.reasoning_tokens else 0)
        self._part = _Part.ANSWER
        return []

    def _release(self, count: int) -> list[Piece]:
        pieces = self._take(count)
        if self._part is _Part.REASONING:
            shown = b"".join(piece for position, piece in pieces if position not in self._skipped)
            self._reasoning += self._utf8.decode(shown)
        return pieces if self._part in (_Part.ANSWER, _Part.CALLS) else []

    def _take(self, count: int) -> list[Piece]:
        placed = zip(self._positions[:count], self._pending, strict=False)
        pieces = [
            (position, bytes(byte for _, byte in run))
            for position, run in groupby(placed, key=lambda one: one[0])
        ]
        del self._pending[:count], self._positions[:count]
        return pieces

    def _read_calls(self, seed: str) -> list[ToolCall]:
        assert self._layout.calls is not None
        text = self._pending.decode(errors="surrogateescape")
        calls, end = self._layout.calls.read(text, self._request.functions)
        self._take(len(text[:end].encode(errors="surrogateescape")))
        return [
            ToolCall(f"call_{hashlib.sha256(f'{i} {seed}'.encode()).hexdigest()[:24]}", *call)
            for i, call in enumerate(calls if self._request.parallel_tool_calls else calls[:1])
        ]
