"""Attention over a KV cache, through ONNX Runtime's fused operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Attention, BlockSparsity
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.providers import AttentionKernel
from onnxmill.graph.rotary import COS, SIN, table_rows
from onnxmill.graph.sparsity import sparse_bias, sparse_layouts
from onnxmill.graph.tape import Operand, Tape

_INT32 = ir.DataType.INT32


@dataclass(frozen=True)
class Step:
    """Where the new tokens of one call stand. Lengths are int64."""

    new_tokens: ir.Value  # scalar: per row, right padding included
    lengths: ir.Value  # [batch]: cached and new tokens, padding excluded
    longest: ir.Value  # scalar: at least every length
    long_rows: ir.Value | None  # bool [batch], for LongRoPE


class CachedAttention:
    """Collects the cache's inputs and outputs in `past` and `present` as layers are added."""

    def __init__(
        self,
        tape: Tape,
        architecture: Architecture,
        weights: WeightIndex,
        kernel: AttentionKernel,
        step: Step,
    ) -> None:
        self._tape, self._architecture, self._kernel, self._step = tape, architecture, kernel, step
        layout = self._layout = architecture.head_layout
        self._biases: dict[BlockSparsity, ir.Value] = {}
        self._tables = (weights.tensors[COS], weights.tensors[SIN])
        self._cache_type, self._cache_rows = tape.float_type, "batch_size"
        self.past: list[ir.Value] = []
        self.present: list[ir.Value] = []

        self._last_positions = tape.cast(tape.op("Sub", step.lengths, 1), _INT32)
        self._longest = tape.cast(step.longest, _INT32)
        new_tokens = tape.op("Unsqueeze", step.new_tokens, [0])
        self._by_row = tape.op("Concat", [-1], new_tokens, [sum(layout.qkv_sizes)], axis=0)
        # The kernel's own RoPE reads one start position for a whole first call, so it cannot
        # give rows different regimes. It also wants widths that suit its vector code.
        self._kernel_rotates = (
            kernel.packed
            and layout.long_rope is None
            and layout.head_size % 16 == 0
            and len(layout.rope.frequencies) % 8 == 0
        )

    def __call__(self, number: int, qkv: ir.Value) -> ir.Value:
        tape = self._tape
        past = [self._cache(f"past_key_values.{number}.{part}") for part in ("key", "value")]
        attended, *present = self._through_cache(
            number, tape.op("Reshape", qkv, self._by_row), past
        )
        for part, value in zip(("key", "value"), present, strict=True):
            value.name, value.type = f"present.{number}.{part}", past[0].type
            value.shape = self._cache_shape("total_sequence_length")
        self.past += past
        self.present += present
        return tape.op("Reshape", attended, [-1, self._layout.qkv_sizes[0]])

    def _through_cache(
        self, number: int, qkv: ir.Value, past: list[ir.Value]
    ) -> Sequence[ir.Value]:
        """The attended values, then the present keys and values, from [batch, new tokens, QKV]."""
        mixer = self._architecture.layers[number].mixer
        inputs = [*self._query_key_value(mixer, qkv), *past]
        if mixer.sparsity and self._kernel.sparsity == "operator":
            layouts = sparse_layouts(mixer.sparsity, mixer.heads, self._architecture.context_length)
            inputs += [*layouts, self._longest, self._tape.cast(self._step.lengths, _INT32)]
            size = mixer.sparsity.block_size
            return self._attend(mixer, inputs, [], "SparseAttention", sparse_block_size=size)
        inputs += [self._last_positions, self._longest]
        if mixer.sparsity and mixer.sparsity not in self._biases:
            bias = self._sparse_bias(mixer.sparsity, self._positions, self._step.longest)
            self._biases[mixer.sparsity] = bias
        extra_inputs: list[Operand] = [None, self._biases[mixer.sparsity]] if mixer.sparsity else []
        return self._attend(mixer, inputs, extra_inputs)

    def _attend(
        self,
        mixer: Attention,
        inputs: list[Operand],
        extra_inputs: list[Operand],
        operator: str = "GroupQueryAttention",
        outputs: int = 3,
        **extra: object,
    ) -> Sequence[ir.Value]:
        inputs = [*inputs, *(self._tables if self._kernel_rotates else (None, None)), *extra_inputs]
        while inputs[-1] is None:
            inputs.pop()
        return self._tape.ops(
            outputs,
            f"com.microsoft.{operator}",
            *inputs,
            num_heads=mixer.heads,
            kv_num_heads=mixer.kv_heads,
            scale=mixer.scale,
            do_rotary=int(self._kernel_rotates),
            local_window_size=mixer.window,
            softcap=mixer.softcap,
            **extra,
        )

    def _query_key_value(self, mixer: Attention, qkv: ir.Value) -> list[Operand]:
        if self._kernel_rotates:
            return [qkv, None, None]
        query, key, value = self._tape.ops(3, "Split", qkv, list(mixer.qkv_sizes), axis=2)
        return [
            self._rotate(query, mixer.heads, self._table_rows),
            self._rotate(key, mixer.kv_heads, self._table_rows),
            value,
        ]

    def _rotate(self, x: ir.Value, heads: int, rows: ir.Value) -> ir.Value:
        return self._tape.op(
            "com.microsoft.RotaryEmbedding",
            *(x, rows, *self._tables),
            num_heads=heads,
            rotary_embedding_dim=2 * len(self._layout.rope.frequencies),
        )

    @cached_property
    def _positions(self) -> ir.Value:
        """[batch, new tokens]. A padded first call has fewer real tokens than new ones."""
        tape, step = self._tape, self._step
        cached = tape.op("Max", tape.op("Sub", step.lengths, step.new_tokens), 0)
        offsets = tape.op("Range", 0, step.new_tokens, 1)
        return tape.op("Add", tape.op("Unsqueeze", cached, [1]), offsets)

    @cached_property
    def _table_rows(self) -> ir.Value:
        return table_rows(self._tape, self._layout, self._positions, self._step.long_rows)

    def _sparse_bias(
        self, sparsity: BlockSparsity, positions: ir.Value, length: ir.Value
    ) -> ir.Value:
        keys = self._tape.op("Unsqueeze", self._tape.op("Range", 0, length, 1), [0])
        return sparse_bias(self._tape, sparsity, self._layout.heads, positions, keys)

    def _cache(self, name: str) -> ir.Value:
        return ir.val(name, self._cache_type, self._cache_shape("past_sequence_length"))

    def _cache_shape(self, length: str) -> ir.Shape:
        return ir.Shape([self._cache_rows, self._layout.kv_heads, length, self._layout.head_size])
