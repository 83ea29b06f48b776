"""The engine's attention over an int8 cache, with the scales of `quantize.cache`.

Every token comes as a row of its own. When decoding, row i belongs to slot i, and goes through ONNX
Runtime's int8 kernel. That is 3.5 times slower on a prompt, so a prefill writes the codes itself,
and then attends to them as floats, one prompt's chunk at a time.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Attention
from onnxmill.graph.cached_attention import CachedAttention, Step
from onnxmill.graph.index import WeightIndex, cache_scale_names
from onnxmill.graph.linear import Products, rotate
from onnxmill.graph.packing import ChunkTable, Packing, token_places
from onnxmill.graph.providers import KERNELS
from onnxmill.graph.rotary import turning_pairs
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
        self._products, mixers = products, dict.fromkeys(self._mixers.values())
        self._cache_type, self._cache_rows = ir.DataType.INT8, "slots"
        self._chunk_count = tape.op("Gather", tape.op("Shape", packing.chunks), 0)
        self._decoding = tape.op("Equal", self._chunk_count, 0)
        self._places = {
            heads: token_places(tape, packing, self._positions, heads)
            for heads in dict.fromkeys(mixer.kv_heads for mixer in mixers)
        }
        self._all_tokens = ChunkTable(tape, packing, self._positions)
        self._wanted_tokens = ChunkTable(tape, packing, self._positions, wanted)

        by_head = cache(self._rows_by_head)
        self._head_rows = {
            mixer: by_head(self._table_rows(mixer), mixer.heads, mixer.kv_heads)
            for mixer in mixers
            if mixer.rope
        }

    def __call__(self, number: int, qkv: ir.Value) -> ir.Value:
        attended, mixer = super().__call__(number, qkv), self._mixers[number]
        return self._products.turn_back(attended, mixer.qkv_sizes[0], mixer.head_size)

    def _kernel_rotates(self, mixer: Attention) -> bool:
        return False  # RoPE must come before the gains and the rotation.

    def _rows_by_head(self, rows: ir.Value, heads: int, kv_heads: int) -> ir.Value:
        """[tokens, all heads]. Splitting the values off for RoPE would copy Q, K and V twice.
        They go through it at position 0, which only multiplies them by its amplitude."""
        return self._tape.op("Mul", rows, [1] * (heads + kv_heads) + [0] * kv_heads)

    def _through_cache(
        self, number: int, qkv: ir.Value, past: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        scaled = self._scaled(number, qkv)
        attended, *present = self._tape.choose(
            self._decoding,
            lambda: self._decode(number, scaled, past),
            lambda: self._prefill(number, scaled, past),
            [self._tape.float_type, self._cache_type, self._cache_type],
        )
        _, steps = cache_scale_names(number)
        return [self._tape.op("Mul", attended, self._tensors[steps]), *present]

    def _scaled(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, mixer = self._tape, self._mixers[number]
        size, (name, _) = mixer.head_size, cache_scale_names(number)
        heads = tape.op("Reshape", qkv, [0, -1, size])
        turned = self._rotate(number, heads, 1, self._head_rows.get(mixer))
        gains = tape.op("Reshape", self._tensors[name], [-1, size])
        if mixer.rope:
            amplified = np.ones((mixer.heads + 2 * mixer.kv_heads, size), np.float32)
            amplified[-mixer.kv_heads :, : 2 * turning_pairs(mixer)] = mixer.rope.amplitude
            gains = tape.op("Div", gains, amplified)
        return self._by_row(mixer, rotate(tape, tape.op("Mul", turned, gains), size))

    def _decode(
        self, number: int, scaled: ir.Value, past: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        mixer = self._mixers[number]
        return self._attend(
            number,
            [scaled, None, None, *past, self._last_positions, self._longest],
            # Not the shared bias: a value that is made in this branch cannot leave it.
            self._new_bias(mixer.sparsity, mixer.heads) if mixer.sparsity else None,
            [_WHOLE_NUMBERS, _WHOLE_NUMBERS],
            kv_cache_bit_width=8,
            k_quant_type="PER_TENSOR",
            v_quant_type="PER_TENSOR",
        )

    def _prefill(
        self, number: int, scaled: ir.Value, past: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        tape, mixer = self._tape, self._mixers[number]
        query, *new = tape.ops(3, "Split", scaled, list(mixer.qkv_sizes), axis=2)
        codes = (tape.op("QuantizeLinear", x, np.float32(1), np.int8(0)) for x in new)
        by_head = (tape.op("Reshape", x, [-1, mixer.head_size]) for x in codes)
        # In place, since the runner binds the present cache to the past one's memory.
        present = [
            tape.op("ScatterND", cached, self._places[mixer.kv_heads], x)
            for cached, x in zip(past, by_head, strict=True)
        ]
        attended = tape.joined(
            self._chunk_count,
            lambda index: self._attend_chunk(number, index, query, present),
            empty=np.zeros((0, 1, mixer.qkv_sizes[0]), np.float32),
        )
        return [attended, *present]

    def _attend_chunk(
        self, number: int, index: ir.Value, query: ir.Value, caches: list[ir.Value]
    ) -> ir.Value:
        """[the chunk's tokens, 1, heads * head size]. The caches already hold the chunk."""
        tape, mixer = self._tape, self._mixers[number]
        query_size, key_size, _ = mixer.qkv_sizes
        # What the last layer attends to reaches nothing but the token's own logits.
        is_last = number == len(self._architecture.layers) - 1
        table = self._wanted_tokens if is_last else self._all_tokens
        chunk, bias = table[index], None
        floats = [
            tape.cast(
                tape.op("Slice", codes, chunk.cache_start, chunk.cache_end, [0, 2]), tape.float_type
            )
            for codes in caches
        ]
        if mixer.sparsity:
            positions = tape.op("Slice", self._positions, chunk.first, chunk.end)
            length = tape.cast(chunk.length, ir.DataType.INT64)
            positions = tape.op("Reshape", positions, [1, -1])
            bias = self._sparse_bias(mixer.sparsity, mixer.heads, positions, length)
        # With no new keys and no present outputs, the kernel reads the past ones without a copy.
        nothing = np.zeros((1, 0, key_size), np.float32)
        own = tape.op("Slice", query, chunk.first, chunk.end)
        query = tape.op("Reshape", own, [1, -1, query_size])
        inputs: list[Operand] = [query, nothing, nothing, *floats]
        inputs += [chunk.last_position, chunk.length]
        [attended] = self._attend(number, inputs, bias, outputs=1)
        attended = tape.op("Reshape", attended, [-1, 1, query_size])
        if table.skips:
            return tape.op("Pad", attended, tape.op("Mul", chunk.skipped, [1, 0]), None, [0])
        return attended
