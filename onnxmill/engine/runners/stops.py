"""Where a prompt's chunks end, so that a snapshot of the state can be taken there.

A row stops where another prompt in progress parts from its own, and where an earlier or the next
one does. Of the rows that are bound for one stop, the foremost goes there and the others wait.
A long prompt also leaves snapshots along its way, for prompts that have not come yet.

All of this only saves time: a snapshot is checked against a row's tokens before it is used.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from onnxmill.engine.row import Row
from onnxmill.kernels.pages import PAGE_TOKENS

_WORTH_A_STOP = 32  # tokens since the row's last snapshot
_WORTH_A_GUESS = 256  # the same, where no other prompt is known to part


@dataclass
class _Route:
    marks: dict[int, int]  # By page boundary that lies ahead: a hash of the tokens before it.
    saved: int = 0  # the length at the row's last snapshot
    earlier: int = 0  # where the prompt parts from those in the cache
    later: int = 0  # and from the next that waits


class Stops:
    def __init__(self, least_chunk: int) -> None:
        self._least_chunk = least_chunk
        self._routes: dict[Row, _Route] = {}
        # By mark: the rows that have it ahead, the oldest first.
        self._bound: defaultdict[int, dict[Row, None]] = defaultdict(dict)

    def __contains__(self, row: Row) -> bool:
        return row in self._routes

    def add(self, row: Row, most: int, next_shares: int) -> None:
        """Of the row's tokens, others may share the first `most`."""
        ends = range(PAGE_TOKENS, most + 1, PAGE_TOKENS)
        hashes = accumulate(
            (row.tokens[end - PAGE_TOKENS : end] for end in ends),
            lambda before, page: hash((before, *page)),
            initial=int(row.long_rope),
        )
        marks = dict(zip(ends, list(hashes)[1:], strict=True))
        self._routes[row] = _Route(marks, later=_boundary(next_shares))
        for mark in marks.values():
            self._bound[mark][row] = None

    def remove(self, row: Row) -> None:
        if row in self._routes:
            self._pass(row, len(row.tokens))
            del self._routes[row]

    def note_cached(self, row: Row, length: int) -> None:
        """Keys and values are there for the row's first `length` tokens."""
        route = self._routes[row]
        route.earlier = max(route.earlier, _boundary(length))

    def waits(self, row: Row) -> bool:
        marks = self._routes[row].marks
        return any(self._foremost(marks[stop]) is not row for stop in self._stops(row))

    def chunk_length(self, row: Row, most: int) -> int:
        if self.waits(row):
            return 0
        route, end, least = self._routes[row], row.cached + most, self._least_chunk
        if (stop := next(self._stops(row), None)) and stop - end < least:
            return stop - row.cached
        guess = _boundary(end)
        if end < len(row.tokens) and guess >= max(route.saved + _WORTH_A_GUESS, row.cached + least):
            return guess - row.cached
        return most

    def wants_snapshot(self, row: Row, length: int) -> bool:
        """Of the state that a chunk has just brought to `length`."""
        route = self._routes[row]
        is_guess = length in route.marks and length >= route.saved + _WORTH_A_GUESS
        return is_guess or length in self._stops(row)

    def advance(self, row: Row, length: int, saved: bool) -> None:
        """The row has come to `length`, where there may be a snapshot."""
        if saved:
            self._routes[row].saved = length
        self._pass(row, length)

    def _stops(self, row: Row) -> Iterator[int]:
        route = self._routes[row]
        first = max(route.saved + _WORTH_A_STOP, row.cached + self._least_chunk)
        for place, mark in route.marks.items():
            company = len(self._bound[mark])
            if company == 1 and place > max(route.earlier, route.later):
                return
            onward = route.marks.get(place + PAGE_TOKENS)
            parts = company > (1 if onward is None else len(self._bound[onward]))
            if place >= first and (parts or place in (route.earlier, route.later)):
                yield place

    def _foremost(self, mark: int) -> Row:
        return max(self._bound[mark], key=lambda row: row.cached)

    def _pass(self, row: Row, length: int) -> None:
        marks = self._routes[row].marks
        for place in [place for place in marks if place <= length]:
            mark = marks.pop(place)
            del self._bound[mark][row]
            if not self._bound[mark]:
                del self._bound[mark]


def _boundary(length: int) -> int:
    return length - length % PAGE_TOKENS
