"""The pages of one cache: who holds each, and which can be found again by their tokens.

A page that nobody holds is kept for as long as that costs little memory.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from onnxmill.engine.row import shared_length
from onnxmill.kernels.pages import PAGE_TOKENS

# The serial of the page before, and then the page's own tokens.
_Key: TypeAlias = tuple[int, ...]

_SERIALS = count(2)  # 0 and 1 stand before a first page: one for each of LongRoPE's regimes.


@dataclass(eq=False, slots=True)
class Page:
    """A page with a key may be held before it is filled, and any of its holders may fill it."""

    key: _Key | None = None
    number: int | None = None  # its place in the cache, from when it is first written
    filled: int = 0  # tokens, counted only if it has a key
    holders: int = 0
    serial: int = field(default_factory=_SERIALS.__next__)


class Pages:
    """The caller sees to it that no more than `total` pages are held and placed at once.

    Memory that was never written is taken only while fewer than `kept` pages lie unheld, so the
    cache's peak is at most that much above what its rows needed.
    """

    def __init__(self, total: int, kept: int) -> None:
        self._total, self._kept = total, kept
        self._touched = 0
        self._free: list[int] = []
        self._by_key: dict[_Key, Page] = {}
        self._full_keys: list[_Key] = []  # sorted, so that pages which start alike are neighbours
        self._unheld: OrderedDict[Page, None] = OrderedDict()  # the least recently used first

    def find(self, tokens: Sequence[int], long_rope: bool) -> list[Page]:
        """A page for each whole `PAGE_TOKENS` tokens. Those that nobody has yet are new."""
        pages, before = [], int(long_rope)
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            key = (before, *tokens[end - PAGE_TOKENS : end])
            pages.append(self._by_key.get(key) or Page(key))
            before = pages[-1].serial
        return pages

    def most_alike(
        self, before: Page | None, tokens: Sequence[int], long_rope: bool
    ) -> tuple[int, int]:
        """Of the full pages that follow `before`: how many of `tokens` the best starts with, and
        its number."""
        key = (before.serial if before else int(long_rope), *tokens)
        place = bisect_left(self._full_keys, key)
        best = (0, 0)
        for other in self._full_keys[max(place - 1, 0) : place + 1]:
            best = max(best, (shared_length(key, other) - 1, self.place(self._by_key[other])))
        return best

    def hold(self, pages: Iterable[Page]) -> None:
        for page in pages:
            if page.key and not page.holders:
                self._by_key[page.key] = page
                self._unheld.pop(page, None)
            page.holders += 1

    def drop(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):  # A page is of no use without those before it.
            page.holders -= 1
            if page.holders:
                continue
            if page.filled == PAGE_TOKENS:
                self._unheld[page] = None
            else:
                self._discard(page)

    def place(self, page: Page) -> int:
        """The page's number. It gets one now, if it has none."""
        if page.number is None:
            may_grow = self._touched < self._total and len(self._unheld) <= self._kept
            if not self._free and not may_grow:
                self._discard(self._unheld.popitem(last=False)[0])
            if not self._free:
                self._free.append(self._touched)
                self._touched += 1
            page.number = self._free.pop()
        return page.number

    def mark_filled(self, page: Page, tokens: int) -> None:
        if page.key and page.filled < tokens:
            page.filled = tokens
            if tokens == PAGE_TOKENS:
                insort(self._full_keys, page.key)

    def retire(self, pages: Sequence[Page], tokens: Sequence[int], long_rope: bool) -> None:
        """Drop a row's pages, which hold `tokens`, and let later rows find the full ones."""
        chain, before = [], int(long_rope)
        for page, end in zip(pages, range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS), strict=False):
            key = (before, *tokens[end - PAGE_TOKENS : end])
            if page.key is None and key not in self._by_key:
                page.key, self._by_key[key] = key, page
                self.mark_filled(page, PAGE_TOKENS)
            found = self._by_key.get(key)
            if found is None or found.filled < PAGE_TOKENS:
                break
            chain.append(found)
            before = found.serial
        self.hold(chain)  # Where another's page has the same tokens, it counts as just used.
        self.drop(pages)
        self.drop(chain)

    def _discard(self, page: Page) -> None:
        if page.key:
            del self._by_key[page.key]
            if page.filled == PAGE_TOKENS:
                del self._full_keys[bisect_left(self._full_keys, page.key)]
        if page.number is not None:
            self._free.append(page.number)
