"""One sequence of tokens on its way through the scheduler."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq


class Row:
    """The scheduler asks for the logits of positions from `first_scored` on. Whoever samples
    from the last of them appends to `tokens`, or removes the row, before the next step."""

    def __init__(self, prompt: list[int], max_tokens: int, first_scored: int | None = None) -> None:
        self.tokens = list(prompt)
        self.max_tokens = max_tokens
        self.first_scored = len(prompt) - 1 if first_scored is None else first_scored
        # The cache positions that it may come to need. An answer's last token is never fed back.
        self.size = len(prompt) + max(max_tokens - 1, 0)
        self.cached = 0
        self.long_rope = False


def shared_length(first: Iterable[int], second: Iterable[int]) -> int:
    """How many tokens both start with."""
    return sum(takewhile(bool, map(eq, first, second)))
