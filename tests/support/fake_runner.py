"""A runner with no model. Its "logits" name all that real ones would depend on."""

import itertools


class FakeRunner:
    """A cache entry is (token, kind of call, RoPE regime); a position's logits are the entries
    up to it. So a stale, misplaced or differently computed entry changes what comes back."""

    def __init__(self):
        self.pools = {}
        self.capacities = {}
        self.opened = []
        self.peak_tokens = 0
        self.prefilled = 0
        self.packs = []
        self.decode_widths = []
        self._numbers = itertools.count()

    def open_pool(self, slots, capacity):
        number = next(self._numbers)
        self.pools[number] = [[] for _ in range(slots)]
        self.capacities[number] = capacity
        self.opened.append((slots, capacity))
        held = sum(len(pool) * self.capacities[n] for n, pool in self.pools.items())
        self.peak_tokens = max(self.peak_tokens, held)
        return number

    def release_pool(self, pool):
        del self.pools[pool]

    def prefill(self, chunks):
        assert len({chunk.slot.pool for chunk in chunks}) == 1
        self.packs.append([len(chunk.tokens) for chunk in chunks])
        return [logits for chunk in chunks for logits in self._prefill(*chunk)]

    def _prefill(self, slot, tokens, past, scored, long_rope):
        self.prefilled += len(tokens)
        cache = self._write(*slot, tokens, past, long_rope)
        return [tuple(cache[: end + 1]) for end in range(len(cache) - scored, len(cache))]

    def decode(self, pool, tokens, past, long_rope):
        self.decode_widths.append(len(tokens))
        rows = enumerate(zip(tokens, past, long_rope, strict=True))
        return [tuple(self._write(pool, row, [token], *rest)) for row, (token, *rest) in rows]

    def copy_prefix(self, source, target, length):
        entries = self.pools[source.pool][source.row]
        assert source != target
        assert length <= min(len(entries), self.capacities[target.pool])
        self.pools[target.pool][target.row] = entries[:length]

    def _write(self, pool, row, tokens, past, long_rope):
        cache = self.pools[pool][row]
        assert past <= len(cache)
        assert past + len(tokens) <= self.capacities[pool]
        kind = "one" if len(tokens) == 1 else "many"
        cache[past:] = [(token, kind, long_rope) for token in tokens]
        return cache
