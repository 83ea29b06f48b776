"""The step of a layer in which tokens meet: attention over pages, or a state in a slot."""

from dataclasses import asdict, dataclass

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Attention, Convolution, DeltaRule
from onnxmill.graph.index import cache_scale_names
from onnxmill.graph.rotary import growth_factors, rope_switch, table_names
from onnxmill.kernels.nodes import Activation, Nodes
from onnxmill.kernels.pages import PageLayout
from onnxmill.kernels.states import StateLayout

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class Mixers:
    nodes: Nodes
    architecture: Architecture
    page_layout: PageLayout
    state_layout: StateLayout

    def mix(self, number: int, hidden: ir.Value, norm: str | None, chunks: ir.Value) -> ir.Value:
        qkv = self.nodes.linear(f"layers.{number}.qkv", hidden, norm)
        with self.nodes.tape.scope(f"layers.{number}.attention"):
            match mixer := self.architecture.layers[number].mixer:
                case Attention():
                    return self.attend(number, mixer, qkv, chunks)
                case Convolution():
                    return self._convolve(number, qkv, chunks, gated=1)
                case DeltaRule():
                    qkv = self._convolve(number, qkv, chunks, activation=int(Activation.SILU))
                    return self._apply_delta_rule(number, mixer, qkv, hidden, norm, chunks)

    def gate(self, number: int, mixed: ir.Value, hidden: ir.Value, norm: str | None) -> ir.Value:
        match self.architecture.layers[number].mixer:
            case Attention(gated=True):
                activation = Activation.SIGMOID
            case DeltaRule():
                activation = Activation.SILU
            case _:
                return mixed
        gate = self.nodes.linear(f"layers.{number}.mixer_gate", hidden, norm, activation=activation)
        return self.nodes.tape.op("Mul", mixed, gate)

    def attend(self, number: int, mixer: Attention, qkv: ir.Value, chunks: ir.Value) -> ir.Value:
        nodes, name, growth = self.nodes, f"layers.{number}", mixer.query_growth
        norms = (f"{name}.query_norm", f"{name}.key_norm")
        if mixer.joint_norms:
            qkv = self._norm_jointly(mixer, qkv, norms)
        if rope_switch(self.architecture) and not mixer.long_rope:
            # Its table has no second regime for a long row to begin in.
            chunks = nodes.tape.op("Mul", chunks, np.array([1, 1, 1, 0], np.int32))
        tables = table_names(self.architecture, number) or (None, None)
        owner = number if mixer.reads_layer is None else mixer.reads_layer
        return nodes.op(
            "PagedAttention",
            *(qkv, nodes.input("cache", ir.DataType.UINT8), chunks, nodes.input("pages")),
            *(nodes.input(table, _FLOAT) if table else None for table in tables),
            *map(nodes.vector, cache_scale_names(number)),
            *(nodes.vector(norm) if mixer.head_norms else None for norm in norms),
            np.ones(mixer.head_size, np.float32) if mixer.value_norm else None,
            nodes.vector(f"{name}.sinks"),
            growth_factors(growth, self.architecture.context_length) if growth else None,
            heads=mixer.heads,
            kv_heads=mixer.kv_heads,
            offset=self.page_layout.offset(owner),
            only_reads=int(owner != number),
            scale=float(mixer.scale),
            softcap=float(mixer.softcap or 0),
            epsilon=nodes.epsilon,
            window=mixer.window,
            period=growth.period if growth else None,
            **(asdict(mixer.sparsity) if mixer.sparsity else {}),
        )

    def _norm_jointly(self, mixer: Attention, qkv: ir.Value, norms: tuple[str, str]) -> ir.Value:
        tape, sizes = self.nodes.tape, [size for size in mixer.qkv_sizes if size]
        parts = tape.ops(len(sizes), "Split", qkv, sizes, axis=1)
        return tape.op("Concat", *map(self.nodes.add_norm, norms, parts), *parts[2:], axis=1)

    def _convolve(self, number: int, x: ir.Value, chunks: ir.Value, **attributes: int) -> ir.Value:
        nodes, name = self.nodes, f"layers.{number}.convolution"
        kernel = nodes.floats(nodes.index.tensors[name])[:, 0].T.copy()
        return nodes.op(
            "Convolution",
            *(x, *self._slots(chunks), kernel, nodes.vector(f"{name}.bias")),
            offset=self.state_layout.offset(f"{number}.convolution"),
            **attributes,
        )

    def _apply_delta_rule(
        self,
        number: int,
        mixer: DeltaRule,
        qkv: ir.Value,
        hidden: ir.Value,
        norm: str | None,
        chunks: ir.Value,
    ) -> ir.Value:
        nodes, name = self.nodes, f"layers.{number}"
        return nodes.op(
            "DeltaRule",
            *(qkv, *self._slots(chunks)),
            *(nodes.linear(f"{name}.{role}", hidden, norm) for role in ("strength", "decay")),
            *(nodes.vector(f"{name}.{role}") for role in ("decay_log", "value_norm")),
            offset=self.state_layout.offset(f"{number}.recurrent"),
            key_heads=mixer.key_heads,
            key_size=mixer.key_size,
            epsilon=nodes.epsilon,
        )

    def _slots(self, chunks: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
        return self.nodes.input("states", _FLOAT), chunks, self.nodes.input("slots")
