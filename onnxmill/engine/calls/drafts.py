"""Guesses at how answers go on, from what followed their last tokens earlier in the same row.

A guess is fed to the model beside the row's last token. If the row then picks that very token, its
next logits are there already. So a guess saves time or wastes it, and never changes an answer.
"""

from collections.abc import Iterator, Sequence

from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.row import Row

# How often a guess is right, by how many tokens before it match: 1, 2, and so on. They are rounded
# from SmolLM2-360M's answers to the calibration prompts. A row starts from these, and moves each by
# `_LEARNING_RATE` toward what it has just seen.
_USUAL_CHANCES = (0.2, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85, 0.9)
_LEARNING_RATE = 0.05
_LONGEST_DRAFT = 8
# Reading the weights takes as long as computing this many tokens. It is low, to suit slow CPUs too.
_WEIGHTS_AS_TOKENS = 6
_LARGEST_CALL = 4  # tokens, before any drafts. In larger calls, drafts lose more than they gain.


class Drafts:
    def __init__(self, limits: BatchLimits) -> None:
        self._limits = limits
        self._guessers: dict[Row, _Guesser] = {}

    def write(self, rows: Sequence[Row], call_tokens: int) -> None:
        """Give the rows the drafts that pay, in a call that has `call_tokens` without them."""
        if not rows or call_tokens > _LARGEST_CALL:
            return
        # A guess costs one token. If right, it saves that token, and its row's part in reading the
        # weights. But a batch lasts as long as its slowest row, and this may not be the one.
        least_chance = 1 / (1 + _WEIGHTS_AS_TOKENS / call_tokens**2)
        most = min(_LONGEST_DRAFT, self._limits.chunk_size // call_tokens - 1)
        for row in rows:
            if row.takes_drafts:
                if row not in self._guessers:
                    self._guessers[row] = _Guesser()
                guesses = self._guessers[row].guess(row.tokens, min(most, self._room(row)))
                row.draft = [token for token, chance in guesses if chance >= least_chance]

    def forget(self, row: Row) -> None:
        self._guessers.pop(row, None)

    def _room(self, row: Row) -> int:
        """A draft ends where the answer must, and before LongRoPE's switch."""
        switch = self._limits.rope_switch
        end = row.size if switch is None or row.long_rope else min(row.size, switch)
        return end - len(row.tokens)


class _Guesser:
    """It learns from all its guesses, also those that were too unlikely to be tried."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, because searching a string is fast
        self._chances = list(_USUAL_CHANCES)
        self._last: list[tuple[int, int]] = []  # each guess's token, and its place in `_chances`

    def guess(self, tokens: Sequence[int], most: int) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it are right."""
        written = tokens[len(self._text) :]
        self._learn(written)
        self._text += "".join(map(chr, written))
        matched, start = self._latest_match()
        self._last, chance = [], 1.0
        for ahead in range(most if matched else 0):
            token = tokens[start + ahead % (len(tokens) - start)]  # A loop goes round again.
            place = min(matched + ahead, len(self._chances)) - 1
            self._last.append((token, place))
            chance *= self._chances[place]
            yield token, chance

    def _learn(self, written: Sequence[int]) -> None:
        for (guessed, place), token in zip(self._last, written, strict=False):
            self._chances[place] += _LEARNING_RATE * ((guessed == token) - self._chances[place])
            if guessed != token:
                break

    def _latest_match(self) -> tuple[int, int]:
        """How many of the last tokens also came earlier, and where they last ended."""
        text, matched = self._text, 0
        end = len(text) - 1
        while matched < len(self._chances):
            if (start := text.rfind(text[-matched - 1 :], 0, end)) < 0:
                break
            matched += 1
            end = start + matched
        return matched, end
