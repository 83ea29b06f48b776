"""A random attention layer, and a cache of shuffled pages to run rows through it."""

from dataclasses import dataclass
from itertools import pairwise, zip_longest

import numpy as np

from onnxmill.kernels.pages import PAGE_TOKENS, PageLayout
from tests.kernels import reference
from tests.kernels.matrices import near_one, normal

_LAYERS, _OURS = 3, 1
_LARGEST_OFFSET = 50


@dataclass(eq=False)
class Row:
    qkv: np.ndarray
    rope_offset: int = 0


def random_layer(random, int8, size, longest, heads=4, kv_heads=2, pairs=0, norms=False, **more):
    """The inputs and attributes of PagedAttention that stay the same from call to call."""
    angles = random.uniform(0, 2 * np.pi, (longest + _LARGEST_OFFSET, pairs or size // 2))
    layer = {"heads": heads, "kv_heads": kv_heads, "scale": 1.5 / size**0.5}
    layer |= {wave.__name__: (1.1 * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin)}
    if norms:
        layer |= {f"{part}_norm": near_one(random, size) for part in ("query", "key", "value")}
        layer["epsilon"] = 0.1
    if int8:
        keys, values = 40 * near_one(random, 2, kv_heads, size)  # A few pass 127.
        queries, steps = near_one(random, 2, heads, size) / 45
        layer |= {"gains": np.concatenate([queries, keys, values]).ravel(), "steps": steps.ravel()}
    if period := more.get("period"):
        layer["growth"] = near_one(random, -(-longest // period))
    return {key: value for key, value in (layer | more).items() if value is not None}


def random_row(random, layer, size, length, rope_offset=0):
    qkv = normal(random, length, (layer["heads"] + 2 * layer["kv_heads"]) * size)
    return off_ties(random, layer, Row(qkv, rope_offset))


def off_ties(random, layer, row):
    """Moves each token with a key or value that float32 might round to the other code."""
    while "gains" in layer:
        cached = np.concatenate(reference.split_heads(row.qkv, row.rope_offset, **layer)[1:])
        tied = (abs(cached / reference.cache_steps(cached) % 1 - 0.5) < 1e-4).any(axis=(0, 2))
        if not tied.any():
            break
        row.qkv[tied] += normal(random, *row.qkv[tied].shape) / 100
    return row


class Cache:
    """It starts out full of NaN, as a page that another row has left may be."""

    def __init__(self, machine, layer, rows):
        self._machine, self._layer = machine, layer
        size = rows[0].qkv.shape[1] // (layer["heads"] + 2 * layer["kv_heads"])
        shapes = dict.fromkeys(range(_LAYERS), (layer["kv_heads"], size))
        self._layout = PageLayout(shapes, "gains" in layer)
        counts = [-(-len(row.qkv) // PAGE_TOKENS) for row in rows]
        shuffled = np.random.default_rng(0).permutation(sum(counts))
        self.tables = dict(zip(rows, np.split(shuffled, np.cumsum(counts)[:-1]), strict=True))
        self.pages = np.full((sum(counts), self._layout.page_bytes), 0xFF, np.uint8)

    def call(self, *chunks):
        """Each chunk is a row, its first position and the one past its last."""
        described, pages = [], []
        for row, start, end in chunks:
            described.append((end - start, start, len(pages), row.rope_offset))
            pages += list(self.tables[row][: -(-end // PAGE_TOKENS)])
        return self._layer | {
            "qkv": np.concatenate([row.qkv[start:end] for row, start, end in chunks]),
            "cache": self.pages,
            "chunks": np.array(described, np.int32),
            "pages": np.array(pages, np.int32),
            "offset": self._layout.offset(_OURS),
        }

    def attend(self, *chunks):
        """The result of each chunk."""
        y = self._machine.run("PagedAttention", self.call(*chunks))
        others = np.s_[self._layout.offset(_OURS) : self._layout.offset(_OURS + 1)]
        assert (np.delete(self.pages, others, axis=1) == 0xFF).all(), "another layer was written"
        return np.split(y, np.cumsum([end - start for _, start, end in chunks])[:-1])


def turns(lengths, cuts):
    """The chunks of each call, which takes each row of `lengths` on to the next of its cuts."""
    plans = (
        [(row, *ends) for ends in pairwise(sorted({0, *own, length}))]
        for (row, length), own in zip(lengths.items(), cuts, strict=True)
    )
    return [[chunk for chunk in turn if chunk] for turn in zip_longest(*plans)]


def attend_in_turns(machine, layer, rows, cuts):
    """All the rows' results, end to end."""
    cache, results = Cache(machine, layer, rows), {row: [] for row in rows}
    for chunks in turns({row: len(row.qkv) for row in rows}, cuts):
        for (row, _, _), y in zip(chunks, cache.attend(*chunks), strict=True):
            results[row].append(y)
    return np.concatenate([y for row in rows for y in results[row]])
