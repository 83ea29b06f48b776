"""Attention over whole padded rows, in standard operators and with no cache."""

import onnx_ir as ir

from onnxmill.families.architecture import Architecture, BlockSparsity
from onnxmill.graph.decoder import soft_cap
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.rotary import (
    is_long,
    query_factors,
    table_names,
    table_rows,
    table_users,
    turning_pairs,
)
from onnxmill.graph.sparsity import bias_from, sparse_bias
from onnxmill.graph.tape import Tape


class PlainAttention:
    """Queries, keys and values are [batch, heads, length, head size] inside it."""

    def __init__(
        self, tape: Tape, architecture: Architecture, weights: WeightIndex, mask: ir.Value
    ) -> None:
        """`mask` is int64 [batch, length], with 1 at real tokens."""
        self._tape, self._architecture, self._tensors = tape, architecture, weights.tensors
        self._mixers = architecture.attentions
        self._kept: dict[int, tuple[ir.Value, ir.Value]] = {}
        self._batch_and_length = tape.op("Shape", mask)

        # Positions count real tokens only, so padding may lie on either side.
        self._positions = tape.op("Max", tape.op("Sub", tape.op("CumSum", mask, 1), 1), 0)
        self._real_keys = tape.op("Unsqueeze", tape.cast(mask, ir.DataType.BOOL), [1, 2])
        patterns = dict.fromkeys((m.heads, m.window, m.sparsity) for m in self._mixers.values())
        self._biases = {pattern: self._bias(*pattern) for pattern in patterns}

        long_rows = is_long(tape, architecture, tape.op("ReduceSum", mask, [1], keepdims=0))
        self._waves = {
            names: self._look_up(names, table_rows(tape, mixer, self._positions, long_rows))
            for names, mixer in table_users(architecture).items()
        }

    def __call__(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, mixer = self._tape, self._mixers[number]
        heads, kv_heads, owner = mixer.heads, mixer.kv_heads, mixer.reads_layer
        if owner is None:
            query = self.keep(number, qkv)
        else:
            query = self._rotate(number, self._by_head(number, qkv))
        key, value = self._kept[number if owner is None else owner]
        if heads != kv_heads:
            shared = [head * kv_heads // heads for head in range(heads)]
            key, value = (tape.op("Gather", x, shared, axis=1) for x in (key, value))
        if growth := mixer.query_growth:
            positions = tape.op("Unsqueeze", self._positions, [1, 3])
            factors = query_factors(tape, growth, self._architecture.context_length, positions)
            query = tape.op("Mul", query, factors)

        # [batch, heads, length, length]
        scores = tape.op("MatMul", query, tape.op("Transpose", key, perm=[0, 1, 3, 2]))
        scores = tape.op("Mul", scores, mixer.scale)
        if mixer.softcap:
            scores = soft_cap(tape, scores, mixer.softcap)
        scores = tape.op("Add", scores, self._biases[heads, mixer.window, mixer.sparsity])
        attended = tape.op("MatMul", self._softmax(number, scores), value)
        by_token = tape.op("Transpose", attended, perm=[0, 2, 1, 3])
        return tape.op("Reshape", by_token, [-1, mixer.qkv_sizes[0]])

    def keep(self, number: int, qkv: ir.Value) -> ir.Value:
        """Notes a layer's keys and values, for it and for its readers. Gives its queries."""
        mixer = self._mixers[number]
        heads = [mixer.heads, mixer.kv_heads, mixer.kv_heads]
        query, key, value = self._tape.ops(3, "Split", self._by_head(number, qkv), heads, axis=1)
        query = self._rotate(number, query)
        self._kept[number] = self._rotate(number, key), value
        return query

    def _by_head(self, number: int, x: ir.Value) -> ir.Value:
        tape, mixer = self._tape, self._mixers[number]
        heads = sum(mixer.qkv_sizes) // mixer.head_size
        shape = tape.op("Concat", self._batch_and_length, [heads, mixer.head_size], axis=0)
        return tape.op("Transpose", tape.op("Reshape", x, shape), perm=[0, 2, 1, 3])

    def _softmax(self, number: int, scores: ir.Value) -> ir.Value:
        tape = self._tape
        if not self._mixers[number].sinks:
            return tape.op("Softmax", scores)
        sinks = tape.floats(self._tensors[f"layers.{number}.sinks"])
        shape = tape.op("Concat", tape.op("Shape", scores, end=3), [1], axis=0)
        column = tape.op("Expand", tape.op("Unsqueeze", sinks, [1, 2]), shape)
        shares = tape.op("Softmax", tape.op("Concat", scores, column, axis=3))
        return tape.op("Slice", shares, [0], [-1], [3])

    def _bias(self, heads: int, window: int | None, sparsity: BlockSparsity | None) -> ir.Value:
        tape, positions = self._tape, self._positions
        distance = tape.op(
            "Sub", tape.op("Unsqueeze", positions, [1, 3]), tape.op("Unsqueeze", positions, [1, 2])
        )
        visible = tape.op("And", tape.op("GreaterOrEqual", distance, 0), self._real_keys)
        if window:
            visible = tape.op("And", visible, tape.op("Less", distance, window))
        bias = bias_from(tape, visible)
        if sparsity:
            return tape.op("Add", bias, sparse_bias(tape, sparsity, heads, positions, positions))
        return bias

    def _look_up(self, tables: tuple[str, str], rows: ir.Value) -> list[ir.Value]:
        """Cos and sin, as [batch, 1, length, rotated dimensions / 2]."""
        tape, rows = self._tape, self._tape.op("Unsqueeze", rows, [1])
        found = (tape.op("Gather", self._tensors[table], rows) for table in tables)
        return [tape.cast(waves, tape.float_type) for waves in found]

    def _rotate(self, number: int, x: ir.Value) -> ir.Value:
        if (tables := table_names(self._architecture, number)) is None:
            return x
        tape, mixer, (cos, sin) = self._tape, self._mixers[number], self._waves[tables]
        pairs = turning_pairs(mixer)
        unrotated = mixer.head_size - 2 * pairs
        sizes = [pairs, pairs, unrotated] if unrotated else [pairs, pairs]
        first, second, *rest = tape.ops(len(sizes), "Split", x, sizes, axis=3)
        return tape.op(
            "Concat",
            tape.op("Sub", tape.op("Mul", first, cos), tape.op("Mul", second, sin)),
            tape.op("Add", tape.op("Mul", second, cos), tape.op("Mul", first, sin)),
            *rest,
            axis=3,
        )
