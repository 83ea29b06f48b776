"""Graphs with no model, whose rows also have a state: a digest of every token that it has met.

A position's "logits" are the cache's entries up to it, and the digest there.
"""

import numpy as np

from onnxmill.kernels.pages import PAGE_TOKENS
from tests.support.fake_runner import FakeGraph

_MODULUS = 16_777_213  # a prime that float32 holds exactly


def digests(tokens, regime, start=0):
    found = [start]
    for token in tokens:
        found.append((found[-1] * 31_337 + 8 * token + regime + 1) % _MODULUS)
    return found[1:]


def carry_on(state, chunk, seams=()):
    """Returns the digest at each of the chunk's tokens."""
    passed = chunk.is_prompt * sum(chunk.past + len(chunk.tokens) > seam for seam in seams)
    regime = chunk.row.long_rope + 2 * passed
    found = digests(chunk.tokens, regime, int(state[0]) if chunk.past else 0)
    state[0] = found[-1]
    return found


class FakeDenseStateGraph(FakeGraph):
    """A prompt chunk's digests also depend on how many of the seams it ends beyond."""

    def __init__(self, state_tokens, seams=()):
        super().__init__()
        self._state_tokens, self.seams = state_tokens, seams
        self.decoded = 0

    def allocate(self, slots, capacity):
        pool = super().allocate(slots, capacity)
        pool.states = np.full((slots, 1), -1, np.float32)
        held = sum(len(one.slots) * (one.capacity + self._state_tokens) for one in self.pools)
        self.peak_tokens = max(self.peak_tokens, held - self._state_tokens)
        return pool

    def decode(self, pool, chunks, first):
        self.decoded += len(chunks)
        return super().decode(pool, chunks, first)

    def state(self, pool, slot):
        return [pool.states[slot]]

    def _run(self, pool, chunks, slots):
        found = []
        for chunk, slot in zip(chunks, slots, strict=True):
            own = carry_on(pool.states[slot], chunk, self.seams)
            found += own[len(own) - chunk.scored :]
        return list(zip(super()._run(pool, chunks, slots), found, strict=True))


class FakePagedStateGraph:
    """An entry is the digest at its token. As the kernels do, a chunk clears the rest of a page."""

    page_bytes, state_floats = 8 * PAGE_TOKENS, 1

    def __init__(self):
        self.prefilled = self.decoded = 0

    def run(self, cache, chunks, tables, states, slots):
        assert len(set(slots)) == len(chunks)
        cells, scored = cache.view(np.int64).ravel(), []
        for chunk, table, slot in zip(chunks, tables, slots, strict=True):
            own = np.add.outer(np.multiply(table, PAGE_TOKENS), range(PAGE_TOKENS)).ravel()
            end, found = chunk.past + len(chunk.tokens), carry_on(states[slot], chunk)
            cells[own[end : end + -end % PAGE_TOKENS]] = 0
            cells[own[chunk.past : end]] = found
            scored += [(own[: end - i], found[-1 - i]) for i in reversed(range(chunk.scored))]
            self.prefilled += len(found) * chunk.is_prompt
            self.decoded += len(found) * (not chunk.is_prompt)
        return [(cells[places].tolist(), digest) for places, digest in scored]
