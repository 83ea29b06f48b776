"""Where the chunks of a packed prefill lie. One table serves the loops of all layers."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmill.graph.tape import Tape

# A lone query would go through another kernel, and give other bits.
_FEWEST_QUERIES = 2


class Packing(NamedTuple):
    """The graph's inputs that say how a prefill's tokens make up chunks. Both are int64."""

    slots: ir.Value  # [tokens]
    chunks: ir.Value  # [chunks, 2]: the first token, and the one past the last. None to decode.


class ChunkBounds(NamedTuple):
    """One chunk's operands, all int64 but the last two."""

    skipped: ir.Value  # [1]: how many tokens at its start need no attention
    first: ir.Value  # [1]: the first token that does
    end: ir.Value  # [1]
    cache_start: ir.Value  # [2]: slot and position
    cache_end: ir.Value  # [2]
    last_position: ir.Value  # int32 [1]
    length: ir.Value  # int32 scalar: cached tokens, its own included


class ChunkTable:
    def __init__(
        self, tape: Tape, packing: Packing, positions: ir.Value, wanted: ir.Value | None = None
    ) -> None:
        """`positions` is [tokens, 1]. With `wanted`, earlier tokens of a chunk are skipped."""
        self._tape, self.skips = tape, wanted is not None
        starts, ends = tape.ops(2, "Split", packing.chunks, [1, 1], axis=1)  # [chunks, 1]
        firsts = starts if wanted is None else _first_wanted(tape, starts, ends, wanted)
        slots = tape.op("Gather", packing.slots, starts)
        lasts = tape.op("Gather", tape.op("Squeeze", positions, [1]), tape.op("Sub", ends, 1))
        lengths = tape.op("Add", lasts, 1)
        self._bounds = tape.op(
            "Concat",
            *(tape.op("Sub", firsts, starts), firsts, ends),
            *(tape.op("Mul", slots, [1, 0]), tape.op("Add", slots, 1), lengths),
            axis=1,
        )
        self._lasts = tape.cast(lasts, ir.DataType.INT32)
        self._lengths = tape.cast(tape.op("Squeeze", lengths, [1]), ir.DataType.INT32)

    def __getitem__(self, index: ir.Value) -> ChunkBounds:
        bounds, last, length = (
            self._tape.op("Gather", column, index)
            for column in (self._bounds, self._lasts, self._lengths)
        )
        parts = self._tape.ops(5, "Split", bounds, [1, 1, 1, 2, 2])
        return ChunkBounds._make([*parts, last, length])


def token_places(tape: Tape, packing: Packing, positions: ir.Value, heads: int) -> ir.Value:
    """[tokens * heads, 3]: the slot, head and position of each new key or value."""
    by_slot, by_position = (
        tape.op("Mul", tape.op("Reshape", x, [-1, 1, 1]), column)
        for x, column in ((packing.slots, [1, 0, 0]), (positions, [0, 0, 1]))
    )
    by_head = np.array([[0, head, 0] for head in range(heads)], np.int64)
    places = tape.op("Add", tape.op("Add", by_slot, by_position), by_head)
    return tape.op("Reshape", places, [-1, 3])


def _first_wanted(tape: Tape, starts: ir.Value, ends: ir.Value, wanted: ir.Value) -> ir.Value:
    ahead = tape.op("Where", tape.op("Less", wanted, starts), ends, wanted)  # [chunks, wanted]
    candidates = tape.op("Concat", ahead, tape.op("Sub", ends, _FEWEST_QUERIES), axis=1)
    return tape.op("Max", tape.op("ReduceMin", candidates, [1]), starts)
