"""The engine's attention over an int8 cache, with the scales of `quantize.cache`.

ONNX Runtime's int8 kernel is the faster one for one token a row, and 3.5 times slower on a chunk.
So a chunk, which is always one row's, writes its own codes and attends to them as floats.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture
from onnxmill.graph.cached_attention import CachedAttention, Step
from onnxmill.graph.index import WeightIndex, cache_scale_names
from onnxmill.graph.linear import Products, rotate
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
        products: Products,
    ) -> None:
        super().__init__(tape, architecture, weights, KERNELS["cpu"], step)
        self._tensors, self._products = weights.tensors, products
        self._cache_type = ir.DataType.INT8
        self._kernel_rotates = False  # RoPE must come before the gains and the rotation.
        self._decoding = tape.op("Equal", step.new_tokens, 1)
        self._cached = tape.op("Sub", step.lengths, step.new_tokens)
        self._places = self._chunk_places()

    def __call__(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, architecture = self._tape, self._architecture
        _, steps = cache_scale_names(number)
        attended = tape.op("Mul", super().__call__(number, qkv), self._tensors[steps])
        return self._products.turn_back(attended, architecture.qkv_sizes[0], architecture.head_size)

    def _through_cache(
        self, number: int, qkv: ir.Value, past: list[ir.Value]
    ) -> Sequence[ir.Value]:
        tape, layer = self._tape, self._architecture.layers[number]
        scaled = self._scaled(number, qkv)
        bias = self._bias if layer.sparse else None

        def decode() -> Sequence[ir.Value]:
            return self._grouped_attention(
                layer,
                [scaled, None, None, *past],
                [None, bias, None, _WHOLE_NUMBERS, _WHOLE_NUMBERS],
                kv_cache_bit_width=8,
                k_quant_type="PER_TENSOR",
                v_quant_type="PER_TENSOR",
            )

        def chunk() -> Sequence[ir.Value]:
            query, *new = tape.ops(3, "Split", scaled, list(self._architecture.qkv_sizes), axis=2)
            codes = [tape.op("QuantizeLinear", x, np.float32(1), np.int8(0)) for x in new]
            earlier = [tape.op("Slice", cache, [0], self._cached, [2]) for cache in past]
            floats: list[Operand] = [tape.cast(x, tape.float_type) for x in (*codes, *earlier)]
            attended, _, _ = self._grouped_attention(layer, [query, *floats], [None, bias])
            return [attended, *map(self._written, past, codes)]

        types = [tape.float_type, self._cache_type, self._cache_type]
        return tape.choose(self._decoding, decode, chunk, types)

    def _scaled(self, number: int, qkv: ir.Value) -> ir.Value:
        tape, architecture = self._tape, self._architecture
        query_size, key_size, value_size = architecture.qkv_sizes
        turning, value = tape.ops(2, "Split", qkv, [query_size + key_size, value_size], axis=2)
        turned = self._rotate(turning, architecture.heads + architecture.kv_heads)
        gains, _ = cache_scale_names(number)
        gained = tape.op("Mul", tape.op("Concat", turned, value, axis=2), self._tensors[gains])
        return tape.op("Reshape", rotate(tape, gained, architecture.head_size), self._by_row)

    def _written(self, cache: ir.Value, codes: ir.Value) -> ir.Value:
        """In place, since the runner binds the present cache to the past one's memory."""
        by_head = self._tape.op("Reshape", codes, [-1, self._architecture.head_size])
        return self._tape.op("ScatterND", cache, self._places, by_head)

    def _chunk_places(self) -> ir.Value:
        """[new tokens * KV heads, 3]: the row, head and position of each new key or value."""
        tape, heads = self._tape, self._architecture.kv_heads
        starts = np.array([[0, head, 0] for head in range(heads)], np.int64)
        positions = tape.op("Mul", tape.op("Reshape", self._positions, [-1, 1, 1]), [0, 0, 1])
        return tape.op("Reshape", tape.op("Add", positions, starts), [-1, 3])
