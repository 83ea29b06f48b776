"""The runner for graphs whose cache is pages: rows of any lengths share one call and one budget.

Rows that start alike hold the same pages. A row is admitted only if all that it may come to need
fits beside what the others may, but it takes memory only as it grows.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.row import Row
from onnxmill.engine.runners.interface import Capabilities, Chunk, Logits, Scores
from onnxmill.engine.runners.pages import Page, Pages
from onnxmill.kernels.memory import GrowingCache
from onnxmill.kernels.pages import PAGE_TOKENS


class PagedGraph(Protocol):
    """A loaded model that gives a token the same bits in any call."""

    @property
    def page_bytes(self) -> int:
        """A page holds `PAGE_TOKENS` tokens of every layer."""

    def run(
        self, cache: NDArray[np.uint8], chunks: Sequence[Chunk], tables: Sequence[Sequence[int]]
    ) -> Logits:
        """The cache is [pages, page_bytes], and a table lists the pages of its chunk's row.
        Returns [all scored positions, vocab]."""


@dataclass(eq=False, slots=True)
class _Seat:
    long_rope: bool
    # The row's part of the budget: prompt pages, which count once however many rows hold them,
    # and a number of others.
    common: list[Page]
    reserved: int
    pages: list[Page]  # Those of the prompt are here before they are written.
    table: list[int] = field(default_factory=list)  # the numbers of those that it has reached
    filling: Page | None = None  # the page that its next prompt chunk starts in, if others may too


class PagedRunner:
    capabilities = Capabilities(
        packs_prompts=True,
        mixes_prompts_and_answers=True,
        shares_prefixes=True,
        cache_block=PAGE_TOKENS,
        same_bits=True,
    )

    def __init__(self, graph: PagedGraph, limits: BatchLimits) -> None:
        self._graph = graph
        self._limits = limits
        self._total = _pages_for(limits.cache_tokens)
        self._start_empty()

    @property
    def rows(self) -> Collection[Row]:
        return self._seats.keys()

    def forward(self, chunks: Sequence[Chunk]) -> list[Scores]:
        tables = []
        for row, tokens, past, _, _ in chunks:
            seat = self._seats[row]
            if len(seat.table) * PAGE_TOKENS < past + len(tokens):
                self._reach(seat, past + len(tokens))
            tables.append(seat.table)
        logits = self._run(chunks, tables)
        for row, tokens, past, _, is_prompt in chunks:
            if is_prompt:
                self._mark_filled(self._seats[row], past, past + len(tokens))
        return [Scores.of(chunks, logits)]

    def group(self, row: Row) -> int:
        return 0

    def admit(self, row: Row, waiting: Sequence[Row], urgent: bool) -> bool:
        long_rope = self._limits.needs_long_rope(len(row.tokens))
        pages = self._pages.find(row.tokens[: row.first_scored], long_rope)
        # At LongRoPE's switch a row leaves its prompt's pages to the others, and needs new ones.
        common = pages.copy() if long_rope == self._limits.needs_long_rope(row.size) else []
        reserved = _pages_for(row.size) - len(common)
        needed = reserved + sum(page not in self._common for page in common)
        if len(self._common) + self._reserved + needed > self._total:
            return False
        self._common.update(common)
        self._reserved += reserved
        self._pages.hold(pages)
        self._seats[row] = _Seat(long_rope, common, reserved, pages)
        return True

    def can_pack(self, row: Row, other: Row) -> bool:
        """Of two rows that need the same page next, one fills it for both."""
        page = self._seats[row].filling
        return page is None or page is not self._seats[other].filling

    def share_prefix(self, row: Row, most: int) -> int:
        seat = self._seats[row]
        if seat.table and not row.cached:  # It starts again, past LongRoPE's switch.
            seat.long_rope = row.long_rope
            self._replace(seat, self._pages.find(row.tokens[:most], row.long_rope), 0)
        index, pages = row.cached // PAGE_TOKENS, seat.pages
        while index < len(pages) and pages[index].filled == PAGE_TOKENS:
            index += 1
        seat.filling = pages[index] if index < len(pages) and pages[index].key else None
        start = index * PAGE_TOKENS
        cached = max(row.cached, start + (seat.filling.filled if seat.filling else 0))

        # The shared start may end within a page. Copying that costs less than one token does.
        rest = row.tokens[start : min(start + PAGE_TOKENS, most)]
        before = pages[index - 1] if index else None
        alike, source = self._pages.most_alike(before, rest, seat.long_rope)
        self._reach(seat, max(cached, start + alike))
        if start + alike > cached:
            self._copy(source, seat.table[index])
            self._pages.mark_filled(pages[index], alike)
        return max(cached, start + alike)

    def chunk_length(self, row: Row, most: int) -> int:
        return most

    def fork(self, source: Row, target: Row, length: int) -> None:
        """Whole pages are shared. The last one is about to be written, so it must be its own."""
        old, new = self._seats[source], self._seats[target]
        whole, rest = divmod(length, PAGE_TOKENS)
        last = old.pages[whole] if rest else None
        if last and new is old and last.holders == 1 and not last.key:
            self._replace(new, old.pages[: whole + 1], length)
            return
        new.long_rope = old.long_rope
        self._replace(new, old.pages[:whole], length)
        if last:
            self._copy(self._pages.place(last), new.table[whole])

    def release(self, row: Row) -> None:
        seat = self._seats.pop(row)
        self._pages.retire(seat.pages, row.tokens[: row.cached], seat.long_rope)
        self._reserved -= seat.reserved
        for page in seat.common:
            self._common[page] -= 1
            if not self._common[page]:
                del self._common[page]

    def close(self) -> None:
        self._start_empty()

    def _run(self, chunks: Sequence[Chunk], tables: Sequence[Sequence[int]]) -> Logits:
        return self._graph.run(self._cache.pages, chunks, tables)

    def _start_empty(self) -> None:
        self._cache = GrowingCache(self._graph.page_bytes)
        self._pages = Pages(self._total, kept=self._limits.kept_tokens // PAGE_TOKENS)
        self._seats: dict[Row, _Seat] = {}
        self._common: Counter[Page] = Counter()
        self._reserved = 0

    def _reach(self, seat: _Seat, length: int) -> None:
        """Give the row's first `length` positions a place in the cache."""
        for index in range(len(seat.table), _pages_for(length)):
            if index == len(seat.pages):
                seat.pages.append(Page(holders=1))
            seat.table.append(number := self._pages.place(seat.pages[index]))
            if number >= len(self._cache.pages):  # With room to spare, so that it seldom moves.
                needed = max(number, len(self._common) + self._reserved)
                self._cache.grow(min(2 * needed, self._total))

    def _copy(self, source: int, target: int) -> None:
        self._cache.pages[target] = self._cache.pages[source]

    def _replace(self, seat: _Seat, pages: list[Page], length: int) -> None:
        """Hold these pages instead, and reach `length`."""
        # A page that two lists have in one place follows the same tokens in both.
        same = min(len(pages), len(seat.pages))
        while same and pages[same - 1] is not seat.pages[same - 1]:
            same -= 1
        self._pages.hold(pages[same:])
        self._pages.drop(seat.pages[same:])
        seat.pages[same:] = pages[same:]
        del seat.table[same:]
        self._reach(seat, length)

    def _mark_filled(self, seat: _Seat, start: int, end: int) -> None:
        for index in range(start // PAGE_TOKENS, _pages_for(end)):
            self._pages.mark_filled(seat.pages[index], min(end - index * PAGE_TOKENS, PAGE_TOKENS))


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
