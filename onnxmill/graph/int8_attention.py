"""The engine's attention over an int8 cache, with the scales of `quantize.cache`.

Every token comes as a row of its own. When decoding, row i belongs to slot i, and goes through ONNX
Runtime's int8 kernel. That is 3.5 times slower on a prompt, so a prefill writes the codes itself,
and then attends to them as floats, one prompt's chunk at a time.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Attention
from onnxmill.graph.cached_attention import CachedAttention, Step
from onnxmill.graph.index import WeightIndex, cache_scale_names
from onnxmill.graph.linear import Products, rotate
from onnxmill.graph.packing import ChunkTable, Packing, token_places
from onnxmill.graph.providers import KERNELS
from onnxmill.graph.tape import Operand, Tape

_WHOLE_NUMBERS = np.ones(1, np.float32)


class Int8Attention(CachedAttention):
    def __init__(
        self,
        tape: Tape,
        architecture: Architecture,
        weights: WeightIndex,
        step: Step,
        packing: Packing,
        wanted: ir.Value,
        products: Products,
    ) -> None:
        super().__init__(tape, architecture, weights, KERNELS["cpu"], step)
        self._tensors, self._products, layout = weights.tensors, products, self._layout
        self._cache_type, self._cache_rows = ir.DataType.INT8, "slots"
        self._kernel_rotates = False  # RoPE must come before the gains and the rotation.
        self._chunk_count = tape.op("Gather", tape.op("Shape", packing.chunks), 0)
        self._decoding = tape.op("Equal", self._chunk_count, 0)
        self._places = token_places(tape, packing, self._positions, layout.kv_heads)
        self._all_tokens = ChunkTable(tape, packing, self._positions)
        self._wanted_tokens = ChunkTable(tape, packing, self._positions, wanted)

        # Splitting the values off for RoPE would copy Q, K and V twice. They go through it at
        # position 0, which only multiplies them by its amplitude.
        turning = layout.heads + layout.kv_heads
        is_turned = [1] * turning + [0] * layout.kv_heads
        self._rows_by_head = tape.op("Mul", self._table_rows, is_turned)  # [tokens, all heads]
        self._amplified = np.ones((len(is_turned), layout.head_size), np.float32)
        rope = layout.rope
        self._amplified[turning:, : 2 * len(rope.frequencies)] = rope.amplitude

    def __call__(self, number: int, qkv: ir.Value) -> ir.Value:
        attended, layout = super().__call__(number, qkv), self._layout
        return self._products.turn_back(attended, layout.qkv_sizes[0], layout.head_size)

    def _through_cache(
        self, number: int, qkv: ir.Value, past: list[ir.Value]
    ) -> Sequence[ir.Value]:
        scaled = self._scaled(number, qkv)
        attended, *present = self._tape.choose(
            self._decoding,
            lambda: self._decode(self._architecture.layers[number].mixer, scaled, past),
            lambda: self._prefill(number, scaled, past),
            [self._tape.float_type, self._cache_type, self._cache_type],
        )
        _, steps = cache_scale_names(number)
        return [self._tape.op("Mul", attended, self._tensors[steps]), *present]

    def _scaled(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, size = self._tape, self._layout.head_size
        turned = self._rotate(tape.op("Reshape", qkv, [0, -1, size]), 1, self._rows_by_head)
        name, _ = cache_scale_names(number)
        gains = tape.op("Reshape", self._tensors[name], [-1, size])
        gained = tape.op("Mul", turned, tape.op("Div", gains, self._amplified))
        return tape.op("Reshape", rotate(tape, gained, size), self._by_row)

    def _decode(
        self, mixer: Attention, scaled: ir.Value, past: list[ir.Value]
    ) -> Sequence[ir.Value]:
        sparsity, longest = mixer.sparsity, self._step.longest
        bias = self._sparse_bias(sparsity, self._positions, longest) if sparsity else None
        return self._attend(
            mixer,
            [scaled, None, None, *past, self._last_positions, self._longest],
            [None, bias, None, _WHOLE_NUMBERS, _WHOLE_NUMBERS],
            kv_cache_bit_width=8,
            k_quant_type="PER_TENSOR",
            v_quant_type="PER_TENSOR",
        )

    def _prefill(self, number: int, scaled: ir.Value, past: list[ir.Value]) -> Sequence[ir.Value]:
        tape, layout = self._tape, self._layout
        query, *new = tape.ops(3, "Split", scaled, list(layout.qkv_sizes), axis=2)
        codes = (tape.op("QuantizeLinear", x, np.float32(1), np.int8(0)) for x in new)
        by_head = (tape.op("Reshape", x, [-1, layout.head_size]) for x in codes)
        # In place, since the runner binds the present cache to the past one's memory.
        present = [
            tape.op("ScatterND", cache, self._places, x)
            for cache, x in zip(past, by_head, strict=True)
        ]
        attended = tape.joined(
            self._chunk_count,
            lambda index: self._attend_chunk(number, index, query, present),
            empty=np.zeros((0, 1, layout.qkv_sizes[0]), np.float32),
        )
        return [attended, *present]

    def _attend_chunk(
        self, number: int, index: ir.Value, query: ir.Value, caches: list[ir.Value]
    ) -> ir.Value:
        """[the chunk's tokens, 1, heads * head size]. The caches already hold the chunk."""
        tape, layers = self._tape, self._architecture.layers
        mixer = layers[number].mixer
        query_size, key_size, _ = mixer.qkv_sizes
        # What the last layer attends to reaches nothing but the token's own logits.
        table = self._wanted_tokens if number == len(layers) - 1 else self._all_tokens
        chunk, bias = table[index], None
        floats = [
            tape.cast(
                tape.op("Slice", cache, chunk.cache_start, chunk.cache_end, [0, 2]), tape.float_type
            )
            for cache in caches
        ]
        if mixer.sparsity:
            positions = tape.op("Slice", self._positions, chunk.first, chunk.end)
            length = tape.cast(chunk.length, ir.DataType.INT64)
            bias = self._sparse_bias(mixer.sparsity, tape.op("Reshape", positions, [1, -1]), length)
        # With no new keys and no present outputs, the kernel reads the past ones without a copy.
        nothing = np.zeros((1, 0, key_size), np.float32)
        own = tape.op("Slice", query, chunk.first, chunk.end)
        query = tape.op("Reshape", own, [1, -1, query_size])
        inputs: list[Operand] = [query, nothing, nothing, *floats]
        inputs += [chunk.last_position, chunk.length]
        [attended] = self._attend(mixer, inputs, [None, bias], outputs=1)
        attended = tape.op("Reshape", attended, [-1, 1, query_size])
        if table.skips:
            return tape.op("Pad", attended, tape.op("Mul", chunk.skipped, [1, 0]), None, [0])
        return attended
