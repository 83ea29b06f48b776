"""Runners with no model. Their "logits" name all that real ones would depend on.

A cache entry is (token, kind of call, RoPE regime); a position's logits are the entries up to it.
So a stale, misplaced or differently computed entry changes what comes back.
"""

from weakref import WeakSet

import numpy as np

from onnxmill.engine.row import shared_length
from onnxmill.engine.runners.interface import Scores
from onnxmill.kernels.pages import PAGE_TOKENS


def compute(entries, chunk, least_chunk):
    assert chunk.past <= len(entries)
    kind = "many" if chunk.is_prompt and len(chunk.tokens) >= least_chunk else "one"
    entries[chunk.past :] = [(token, kind, chunk.row.long_rope) for token in chunk.tokens]
    return [tuple(entries[: end + 1]) for end in range(len(entries) - chunk.scored, len(entries))]


class FakeRunner:
    """It never mixes, has no pools, and refuses whatever its capabilities do not promise."""

    def __init__(self, capabilities, limits):
        self.capabilities = capabilities
        self.rows = {}
        self.prefilled = 0
        self._limits = limits

    def forward(self, chunks):
        can, prompts = self.capabilities, [chunk for chunk in chunks if chunk.is_prompt]
        answers = len(chunks) - len(prompts)
        assert len({chunk.row for chunk in chunks}) == len(chunks)
        assert can.packs_prompts or len(prompts) <= 1
        assert answers == (0 if prompts else len(self.rows))
        prefilled = sum(len(chunk.tokens) for chunk in prompts)
        assert prefilled < max(self._limits.chunk_size, can.least_chunk) + can.least_chunk
        self.prefilled += prefilled
        return [Scores.of([c], compute(self.rows[c.row], c, can.least_chunk)) for c in chunks]

    def group(self, row):
        return 0

    def admit(self, row, waiting, urgent):
        if fits := sum(one.size for one in (row, *self.rows)) <= self._limits.cache_tokens:
            self.rows[row] = []
        return fits

    def can_pack(self, row, other):
        return True

    def share_prefix(self, row, most):
        assert self.capabilities.shares_prefixes
        wanted = [(token, "many", row.long_rope) for token in row.tokens[: max(most, 0)]]
        length = max(shared_length(entries, wanted) for entries in self.rows.values())
        if length > row.cached:
            self.rows[row] = wanted[:length]
        return max(length, row.cached)

    def chunk_length(self, row, most):
        return most

    def release(self, row):
        del self.rows[row]

    def close(self):
        self.rows.clear()


class FakePool:
    def __init__(self, slots, capacity):
        self.slots = [[] for _ in range(slots)]
        self.capacity = capacity


class FakeGraph:
    """For the real `PooledRunner`. A pool counts for as long as anything refers to it."""

    seams = ()

    def __init__(self, packs_prompts=False, shares_prefixes=True):
        self.packs_prompts = packs_prompts
        self.shares_prefixes = shares_prefixes
        self.pools = WeakSet()
        self.opened = []
        self.peak_tokens = 0
        self.prefilled = 0
        self.packs = []
        self.decode_widths = []

    def allocate(self, slots, capacity):
        self.pools.add(pool := FakePool(slots, capacity))
        self.opened.append((slots, capacity))
        held = sum(len(one.slots) * one.capacity for one in self.pools)
        self.peak_tokens = max(self.peak_tokens, held)
        return pool

    def prefill(self, pool, chunks, slots):
        self.packs.append([len(chunk.tokens) for chunk in chunks])
        self.prefilled += sum(self.packs[-1])
        return self._run(pool, chunks, slots)

    def decode(self, pool, chunks, first):
        assert all(len(chunk.tokens) == 1 for chunk in chunks)
        self.decode_widths.append(len(chunks))
        return self._run(pool, chunks, range(first, first + len(chunks)))

    def copy(self, source, target, length):
        (old, old_slot), (new, new_slot) = source, target
        assert source != target
        assert length <= min(len(old.slots[old_slot]), new.capacity)
        new.slots[new_slot] = old.slots[old_slot][:length]

    def state(self, pool, slot):
        return []

    def _run(self, pool, chunks, slots):
        assert all(chunk.past + len(chunk.tokens) <= pool.capacity for chunk in chunks)
        seated = zip(slots, chunks, strict=True)
        return [row for slot, chunk in seated for row in compute(pool.slots[slot], chunk, 2)]


def paged_entries(tokens, long_rope):
    """Like a real key, an entry depends on the RoPE regime and on all the tokens up to its own."""
    entries, digest = [], int(long_rope)
    for token in tokens:
        entries.append(digest := hash((digest, token)))
    return entries


class FakePagedGraph:
    """For the real `PagedRunner`. A position's "logits" are the entries that its table leads to."""

    page_bytes = 8 * PAGE_TOKENS

    def __init__(self):
        self.calls = []
        self.touched = 0  # pages

    @property
    def prefilled(self):
        return sum(len(c.tokens) for call in self.calls for c in call if c.is_prompt)

    def run(self, cache, chunks, tables):
        self.calls.append(chunks)
        self.touched = max(self.touched, *(max(table) + 1 for table in tables))
        cells, written, places = cache.view(np.int64).ravel(), [], []
        for (row, tokens, past, _, _), table in zip(chunks, tables, strict=True):
            own = np.add.outer(np.multiply(table, PAGE_TOKENS), range(PAGE_TOKENS)).ravel()
            digest = int(cells[own[past - 1]] if past else row.long_rope)
            for position, token in enumerate(tokens, past):
                cells[own[position]] = digest = hash((digest, token))
            written += set((own[past : past + len(tokens)] // PAGE_TOKENS).tolist())
            places.append(own[: past + len(tokens)])
        assert len(set(written)) == len(written), "two rows write one page"
        return [
            cells[own[: end + 1]].tolist()
            for chunk, own in zip(chunks, places, strict=True)
            for end in range(len(own) - chunk.scored, len(own))
        ]
