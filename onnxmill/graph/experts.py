"""A layer's experts: a loop over those that have tokens, in which each takes all of its own.

So the cost follows the active weights, and the graph is the same for any number of experts. ONNX
Runtime's `MoE` and `QMoE` have no place for our rotation, and their results depend on the batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxmill.families.architecture import Experts
from onnxmill.graph.expert_linear import ExpertProducts
from onnxmill.graph.parts import Parts


class Routing(NamedTuple):
    """Both are [tokens, active], with a token's first choice first."""

    chosen: ir.Value  # int64
    weights: ir.Value


@dataclass(frozen=True)
class ExpertBranch:
    parts: Parts
    layer: int

    @property
    def experts(self) -> Experts:
        mlp = self.parts.architecture.layers[self.layer].mlp
        assert isinstance(mlp, Experts)
        return mlp

    def __call__(self, hidden: ir.Value, x: ir.Value) -> ir.Value:
        """The weighted sum of each token's experts. `x` is what they multiply."""
        tape, active = self.parts.tape, self.experts.active
        with tape.scope(self._name("experts")):
            chosen, weights = self.route(hidden, x)
            choices = tape.op("Reshape", chosen, [-1])
            choices.dtype = ir.DataType.INT64  # ONNX's checker loses types past other domains.
            taken = tape.op("Unique", choices, sorted=1)

            def outputs_of(index: ir.Value) -> ir.Value:
                number = tape.op("Gather", taken, index)
                own = tape.op("NonZero", tape.op("Equal", choices, number))
                tokens = tape.op("Div", tape.op("Reshape", own, [-1]), active)
                return self._run(number, tape.op("Gather", x, tokens))

            count, width = tape.op("Size", taken), self.parts.architecture.hidden_size
            by_expert = tape.stacked(count, outputs_of, width)
            # Where each choice's output lies: the inverse of the order that sorts them.
            places = tape.op("Reshape", self._order(self._order(choices)), [-1, active])
            return self._weighted_sum(by_expert, places, weights)

    def route(self, hidden: ir.Value, x: ir.Value) -> Routing:
        parts, tape, experts = self.parts, self.parts.tape, self.experts
        seen = parts.norm(self._name("router_norm"), hidden) if experts.own_norms else x
        logits = parts.linear(self._name("router"), seen)
        best, chosen = tape.ops(2, "TopK", logits, [experts.active])
        if experts.softmax_over_all:
            weights = tape.op("GatherElements", tape.op("Softmax", logits), chosen, axis=1)
        else:
            weights = tape.op("Softmax", best)
        if scales := parts.weights.tensors.get(self._name("router_scales")):
            weights = tape.op("Mul", weights, tape.op("Gather", scales, chosen))
        return Routing(chosen, weights)

    def _run(self, number: ir.Value, x: ir.Value) -> ir.Value:
        parts, tape = self.parts, self.parts.tape
        products = ExpertProducts(tape, number, self.experts.count, parts.products.standard)

        def linear(role: str, x: ir.Value) -> ir.Value:
            name = self._name(f"experts.{role}")
            with tape.scope(name):
                product = products(x, parts.weights.experts[name].stacked)
                bias = parts.weights.tensors.get(f"{name}.bias")
                return tape.op("Add", product, products.share(bias)) if bias else product

        return linear("down", parts.gated(self.experts.each, linear("gate", x), linear("up", x)))

    def _order(self, keys: ir.Value) -> ir.Value:
        """The indices that sort the keys. Equal ones keep their order."""
        tape = self.parts.tape
        return tape.ops(2, "TopK", keys, tape.op("Shape", keys), largest=0)[1]

    def _weighted_sum(self, rows: ir.Value, places: ir.Value, weights: ir.Value) -> ir.Value:
        """Term by term, since `ReduceSum` picks its order by the number of tokens."""
        tape, ones = self.parts.tape, [1] * self.experts.active
        columns = (tape.ops(len(ones), "Split", x, ones, axis=1) for x in (places, weights))
        terms = [
            tape.op("Mul", tape.op("Gather", rows, tape.op("Reshape", place, [-1])), weight)
            for place, weight in zip(*columns, strict=True)
        ]
        return tape.op("Sum", *terms)

    def _name(self, role: str) -> str:
        return f"layers.{self.layer}.{role}"
