"""The decoder in our operators. It is built at load, and never stored.

Its inputs are those that the model needs of
    tokens          int32 [tokens]: the chunks, end to end
    chunks          int32 [chunks, 4]: length, tokens cached, first entry in `pages`, first RoPE row
    pages           int32: each row's page numbers, end to end
    slots           int32 [chunks]: each row's place in `states`
    wanted          int32: the tokens that get logits
    wanted_chunks   as `chunks`, of only those tokens
    cache           uint8 [pages, page bytes], which it writes to
    states          float32 [slots, floats], which it writes to
and `weights` and the rotary tables, which are inputs so that ONNX Runtime makes no copy of them.

The stock operators in it only copy, or round one sum or product, so their bits cannot vary.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxmill.families.architecture import Architecture, Experts, TokenInput
from onnxmill.kernels.mixers import Mixers
from onnxmill.kernels.nodes import Activation, Nodes


@dataclass(frozen=True)
class FusedDecoder:
    nodes: Nodes
    architecture: Architecture
    mixers: Mixers

    def model(self) -> ir.Model:
        nodes, architecture = self.nodes, self.architecture
        tokens, chunks = nodes.input("tokens"), nodes.input("chunks")
        hidden = embedded = nodes.look_up("embedding", tokens, architecture.embedding_scale)
        last_writer = self._last_writer()
        for number, layer in enumerate(architecture.layers):
            name = f"layers.{number}"
            if number == last_writer + 1:
                chunks = nodes.input("wanted_chunks")
            norm = self._input_norm(f"{name}.attention_norm")
            x = self.mixers.mix(number, hidden, norm, chunks)
            if number == last_writer:
                # The other tokens have left all that later ones will read of them.
                hidden, x = self._wanted(hidden), self._wanted(x)
                if any(later.token_input for later in architecture.layers[number:]):
                    tokens, embedded = self._wanted(tokens), self._wanted(embedded)
            x = self.mixers.gate(number, x, hidden, norm)
            hidden = self._add(hidden, f"{name}.attention_out", x, f"{name}.attention_out_norm")
            if isinstance(layer.mlp, Experts):
                hidden = self._add_experts(name, layer.mlp, hidden)
            else:
                x = nodes.gated(name, layer.mlp, hidden, self._input_norm(f"{name}.mlp_norm"))
                hidden = self._add(hidden, f"{name}.down", x, f"{name}.mlp_out_norm")
            if layer.token_input:
                hidden = self._add_token(name, layer.token_input, hidden, tokens, embedded)
            if architecture.layer_scales:
                hidden = nodes.tape.op("Mul", hidden, nodes.vector(f"{name}.scale"))
        logits = self._head(hidden)
        logits.name, logits.dtype = "logits", ir.DataType.FLOAT
        return nodes.tape.model(list(nodes.inputs.values()), [logits])

    def _last_writer(self) -> int:
        """The last layer that keeps anything of a token."""
        attentions = self.architecture.attentions.items()
        readers = {number for number, mixer in attentions if mixer.reads_layer is not None}
        return max(set(range(len(self.architecture.layers))) - readers)

    def _wanted(self, x: ir.Value) -> ir.Value:
        return self.nodes.tape.op("Gather", x, self.nodes.input("wanted"))

    def _input_norm(self, name: str) -> str | None:
        return name if self.architecture.input_norms else None

    def _add(self, hidden: ir.Value, matrix: str, x: ir.Value, norm: str) -> ir.Value:
        if not self.architecture.branch_norms:
            return self.nodes.linear(matrix, x, residual=hidden)
        return self.nodes.add_norm(norm, self.nodes.linear(matrix, x), hidden)

    def _add_experts(self, layer: str, mlp: Experts, hidden: ir.Value) -> ir.Value:
        nodes, norm = self.nodes, self._input_norm(f"{layer}.mlp_norm")
        total = None if self.architecture.branch_norms else hidden
        if mlp.shared:
            shared = nodes.linear(f"{layer}.down", nodes.gated(layer, mlp.shared, hidden, norm))
            if mlp.shared_gated:
                sigmoid = Activation.SIGMOID
                gate = nodes.linear(f"{layer}.shared_gate", hidden, norm, activation=sigmoid)
                shared = nodes.tape.op("Mul", shared, gate)
            if mlp.own_norms:
                total = nodes.add_norm(f"{layer}.shared_out_norm", shared, total)
            else:
                total = shared if total is None else nodes.tape.op("Add", total, shared)
        if mlp.own_norms:
            logits = nodes.linear(f"{layer}.router", hidden, f"{layer}.router_norm")
            routed = nodes.experts(layer, mlp, hidden, logits, f"{layer}.experts_norm", None)
            total = nodes.add_norm(f"{layer}.experts_out_norm", routed, total)
        else:
            logits = nodes.linear(f"{layer}.router", hidden, norm)
            total = nodes.experts(layer, mlp, hidden, logits, norm, total)
        if not self.architecture.branch_norms:
            return total
        return nodes.add_norm(f"{layer}.mlp_out_norm", total, hidden)

    def _add_token(
        self, layer: str, branch: TokenInput, hidden: ir.Value, tokens: ir.Value, embedded: ir.Value
    ) -> ir.Value:
        nodes, activation = self.nodes, Activation[branch.activation.upper()]
        projected = nodes.linear(f"{layer}.token_projection", embedded)
        looked_up = nodes.look_up(f"{layer}.token_table", tokens)
        both = nodes.add_norm(f"{layer}.token_norm", projected, looked_up)
        gate = nodes.linear(f"{layer}.token_gate", hidden, activation=activation)
        x = nodes.tape.op("Mul", gate, nodes.tape.op("Mul", both, 0.5**0.5))
        out = nodes.linear(f"{layer}.token_out", x)
        return nodes.add_norm(f"{layer}.token_out_norm", out, hidden)

    def _head(self, hidden: ir.Value) -> ir.Value:
        architecture, cap = self.architecture, self.architecture.logit_softcap
        logits = self.nodes.linear(
            "embedding" if architecture.tied_head else "head",
            hidden,
            norm="final_norm",
            scale=architecture.logit_scale,
            activation=Activation.SOFTCAP if cap else Activation.IDENTITY,
            limit=cap,
        )
        if not architecture.masked_token_ids:
            return logits
        masked = np.isin(np.arange(architecture.vocab_size), architecture.masked_token_ids)
        return self.nodes.tape.op("Where", masked, np.finfo(np.float32).min, logits)
