"""Attention over whole padded rows, in standard operators and with no cache."""

import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Attention, BlockSparsity
from onnxmill.graph.decoder import soft_cap
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.rotary import COS, SIN, is_long, table_rows
from onnxmill.graph.sparsity import bias_from, sparse_bias
from onnxmill.graph.tape import Tape


class PlainAttention:
    def __init__(
        self, tape: Tape, architecture: Architecture, weights: WeightIndex, mask: ir.Value
    ) -> None:
        """`mask` is int64 [batch, length], with 1 at real tokens."""
        self._tape, self._mixers, layout = tape, architecture.mixers, architecture.head_layout
        self._batch_and_length = tape.op("Shape", mask)

        # Positions count real tokens only, so padding may lie on either side.
        self._positions = tape.op("Max", tape.op("Sub", tape.op("CumSum", mask, 1), 1), 0)
        self._real_keys = tape.op("Unsqueeze", tape.cast(mask, ir.DataType.BOOL), [1, 2])
        patterns = dict.fromkeys((mixer.window, mixer.sparsity) for mixer in self._mixers)
        self._biases = {pattern: self._bias(layout.heads, *pattern) for pattern in patterns}

        long_rows = is_long(tape, layout, tape.op("ReduceSum", mask, [1], keepdims=0))
        rows = table_rows(tape, layout, self._positions, long_rows)
        rows = tape.op("Unsqueeze", rows, [1])
        self._cos, self._sin = (  # [batch, 1, length, rotated dimensions / 2]
            tape.cast(tape.op("Gather", weights.tensors[table], rows), tape.float_type)
            for table in (COS, SIN)
        )

    def __call__(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, mixer = self._tape, self._mixers[number]
        heads, kv_heads = mixer.heads, mixer.kv_heads
        shape = tape.op(
            "Concat", self._batch_and_length, [heads + 2 * kv_heads, mixer.head_size], axis=0
        )
        by_head = tape.op("Transpose", tape.op("Reshape", qkv, shape), perm=[0, 2, 1, 3])
        query, key, value = tape.ops(3, "Split", by_head, [heads, kv_heads, kv_heads], axis=1)
        query, key = self._rotate(mixer, query), self._rotate(mixer, key)
        if heads != kv_heads:
            shared = [head * kv_heads // heads for head in range(heads)]
            key, value = (tape.op("Gather", x, shared, axis=1) for x in (key, value))

        # [batch, heads, length, length]
        scores = tape.op("MatMul", query, tape.op("Transpose", key, perm=[0, 1, 3, 2]))
        scores = tape.op("Mul", scores, mixer.scale)
        if mixer.softcap:
            scores = soft_cap(tape, scores, mixer.softcap)
        scores = tape.op("Add", scores, self._biases[mixer.window, mixer.sparsity])
        attended = tape.op("MatMul", tape.op("Softmax", scores), value)
        by_token = tape.op("Transpose", attended, perm=[0, 2, 1, 3])
        return tape.op("Reshape", by_token, [-1, mixer.qkv_sizes[0]])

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

    def _rotate(self, mixer: Attention, x: ir.Value) -> ir.Value:
        tape, cos, sin = self._tape, self._cos, self._sin
        pairs = len(mixer.rope.frequencies)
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
