"""The engine's attention over an int8 cache, with the scales of `quantize.cache`.

Every token comes as a row of its own. When decoding, row i belongs to slot i, and goes through ONNX
Runtime's int8 kernel. That is 3.5 times slower on a prompt, so a prefill writes the codes itself,
and then attends to them as floats, one prompt's chunk at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Layer
from onnxmill.graph.cached_attention import CachedAttention, Step
from onnxmill.graph.index import WeightIndex, cache_scale_names
from onnxmill.graph.linear import Products, rotate
from onnxmill.graph.providers import KERNELS
from onnxmill.graph.tape import Operand, Tape

_WHOLE_NUMBERS = np.ones(1, np.float32)


class Packing(NamedTuple):
    """How a prefill's tokens make up chunks. Both are int64."""

    slots: ir.Value  # [tokens]
    chunks: ir.Value  # [chunks, 2]: the first token, and the one past the last. None to decode.


class Int8Attention(CachedAttention):
    def __init__(
        self,
        tape: Tape,
        architecture: Architecture,
        weights: WeightIndex,
        step: Step,
        packing: Packing,
        products: Products,
    ) -> None:
        super().__init__(tape, architecture, weights, KERNELS["cpu"], step)
        self._tensors, self._packing, self._products = weights.tensors, packing, products
        self._cache_type, self._cache_rows = ir.DataType.INT8, "slots"
        self._kernel_rotates = False  # RoPE must come before the gains and the rotation.
        self._chunk_count = tape.op("Gather", tape.op("Shape", packing.chunks), 0)
        self._decoding = tape.op("Equal", self._chunk_count, 0)
        self._places = self._token_places()

        # Splitting the values off for RoPE would copy Q, K and V twice. They go through it at
        # position 0, which only multiplies them by its amplitude.
        turning = architecture.heads + architecture.kv_heads
        is_turned = [1] * turning + [0] * architecture.kv_heads
        self._rows_by_head = tape.op("Mul", self._table_rows, is_turned)  # [tokens, all heads]
        self._amplified = np.ones((len(is_turned), architecture.head_size), np.float32)
        rope = architecture.rope
        self._amplified[turning:, : 2 * len(rope.frequencies)] = rope.amplitude

    def __call__(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, architecture = self._tape, self._architecture
        _, steps = cache_scale_names(number)
        attended = tape.op("Mul", super().__call__(number, qkv), self._tensors[steps])
        return self._products.turn_back(attended, architecture.qkv_sizes[0], architecture.head_size)

    def _through_cache(
        self, number: int, qkv: ir.Value, past: list[ir.Value]
    ) -> Sequence[ir.Value]:
        layer, scaled = self._architecture.layers[number], self._scaled(number, qkv)
        return self._tape.choose(
            self._decoding,
            lambda: self._decode(layer, scaled, past),
            lambda: self._prefill(layer, scaled, past),
            [self._tape.float_type, self._cache_type, self._cache_type],
        )

    def _scaled(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, size = self._tape, self._architecture.head_size
        turned = self._rotate(tape.op("Reshape", qkv, [0, -1, size]), 1, self._rows_by_head)
        name, _ = cache_scale_names(number)
        gains = tape.op("Reshape", self._tensors[name], [-1, size])
        gained = tape.op("Mul", turned, tape.op("Div", gains, self._amplified))
        return tape.op("Reshape", rotate(tape, gained, size), self._by_row)

    def _decode(self, layer: Layer, scaled: ir.Value, past: list[ir.Value]) -> Sequence[ir.Value]:
        bias = self._sparse_bias(self._positions, self._step.longest) if layer.sparse else None
        return self._grouped_attention(
            layer,
            [scaled, None, None, *past, self._last_positions, self._longest],
            [None, bias, None, _WHOLE_NUMBERS, _WHOLE_NUMBERS],
            kv_cache_bit_width=8,
            k_quant_type="PER_TENSOR",
            v_quant_type="PER_TENSOR",
        )

    def _prefill(self, layer: Layer, scaled: ir.Value, past: list[ir.Value]) -> Sequence[ir.Value]:
        tape, architecture = self._tape, self._architecture
        query, *new = tape.ops(3, "Split", scaled, list(architecture.qkv_sizes), axis=2)
        codes = (tape.op("QuantizeLinear", x, np.float32(1), np.int8(0)) for x in new)
        by_head = (tape.op("Reshape", x, [-1, architecture.head_size]) for x in codes)
        # In place, since the runner binds the present cache to the past one's memory.
        present = [
            tape.op("ScatterND", cache, self._places, x)
            for cache, x in zip(past, by_head, strict=True)
        ]
        attended = tape.joined(
            self._chunk_count,
            lambda index: self._attend_chunk(layer, index, query, present),
            empty=np.zeros((0, 1, architecture.qkv_sizes[0]), np.float32),
        )
        return [attended, *present]

    def _attend_chunk(
        self, layer: Layer, index: ir.Value, query: ir.Value, caches: list[ir.Value]
    ) -> ir.Value:
        """[the chunk's tokens, 1, heads * head size]. The caches already hold the chunk."""
        tape, (query_size, key_size, _) = self._tape, self._architecture.qkv_sizes
        first, end = tape.ops(2, "Split", tape.op("Gather", self._packing.chunks, index), [1, 1])
        query = tape.op("Reshape", tape.op("Slice", query, first, end), [1, -1, query_size])
        positions = tape.op("Reshape", tape.op("Slice", self._positions, first, end), [1, -1])
        last = tape.op("ReduceMax", positions, [1], keepdims=0)  # [1]
        length = tape.op("Add", last, 1)
        slot = tape.op("Gather", self._packing.slots, first)
        starts = tape.op("Concat", slot, [0], axis=0)
        ends = tape.op("Concat", tape.op("Add", slot, 1), length, axis=0)
        floats = [
            tape.cast(tape.op("Slice", cache, starts, ends, [0, 2]), tape.float_type)
            for cache in caches
        ]

        total = tape.op("Squeeze", length)
        lengths = [tape.cast(x, ir.DataType.INT32) for x in (last, total)]
        bias = self._sparse_bias(positions, total) if layer.sparse else None
        # With no new keys and no present outputs, the kernel reads the past ones without a copy.
        nothing = np.zeros((1, 0, key_size), np.float32)
        inputs: list[Operand] = [query, nothing, nothing, *floats, *lengths]
        [attended] = self._grouped_attention(layer, inputs, [None, bias], outputs=1)
        return tape.op("Reshape", attended, [-1, 1, query_size])

    def _token_places(self) -> ir.Value:
        """[tokens * KV heads, 3]: the slot, head and position of each new key or value."""
        tape, heads = self._tape, self._architecture.kv_heads
        slots, positions = (
            tape.op("Mul", tape.op("Reshape", x, [-1, 1, 1]), column)
            for x, column in ((self._packing.slots, [1, 0, 0]), (self._positions, [0, 0, 1]))
        )
        by_head = np.array([[0, head, 0] for head in range(heads)], np.int64)
        return tape.op(
            "Reshape", tape.op("Add", tape.op("Add", slots, positions), by_head), [-1, 3]
        )
