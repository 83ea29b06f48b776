"""Rounds a layer's experts one at a time, each for the tokens that are routed to it.

The text gives some experts few tokens or none, and GPTQ would fit their chance. So every expert
also counts the layer's tokens at large, with the weight of as many as its matrix has inputs. That
is little beside a busy expert's own tokens, and all there is for an idle one.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxmill.exporting.native.calibration.workbench import Batch, Routes, Workbench
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.weights_file import Rounded
from onnxmill.graph.steps import LayerStep
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.quantize.gptq import Factor, factor, quantize_gptq
from onnxmill.quantize.rotation import Floats, balance_for

_BORROWED_TOKENS_PER_INPUT = 1.0
# What `down` multiplies differs by expert, so for it a sample of the tokens goes through each.
_SAMPLED_TOKENS_PER_INPUT = 2


def fit_experts(
    exported: Exported,
    bench: Workbench,
    step: LayerStep,
    schemes: Mapping[str, BlockScheme],
    inputs: list[Batch],
    draft: bool = False,
) -> Iterator[dict[str, Rounded]]:
    """Each expert's matrices, by the names of their stacks."""
    gate, up, down = step.matrices
    stacks = {name: exported.experts(name) for name in step.matrices}
    x = np.concatenate([batch.x for batch in inputs])
    routes = Routes(*map(np.concatenate, zip(*bench.routes(step, inputs), strict=True)))
    usual_square = float(np.mean(routes.weights**2))

    # The experts read one input, and so share its balance. Each `down` has an input of its own.
    balance = balance_for(weight.read() for name in (gate, up) for weight in stacks[name])
    pooled = _mean_moments(x * balance)
    sampled = _SAMPLED_TOKENS_PER_INPUT * stacks[down][0].shape[1]
    sample = np.random.default_rng(0).permutation(len(x))[:sampled]

    def blend(own: Floats, borrowed: Floats) -> Factor:
        """From an expert's inputs times their routing weights, by which its errors count."""
        weight = _BORROWED_TOKENS_PER_INPUT * len(borrowed) * usual_square
        return factor(own.T @ own + np.float32(weight) * borrowed)

    def fit(name: str, expert: int, moments: Factor, balance: Floats | None) -> Rounded:
        weight, scheme = stacks[name][expert].read(), schemes[name]
        balanced = weight if balance is None else weight / balance
        return Rounded(quantize_gptq(balanced, moments, scheme, draft), scheme.bits, balance)

    for expert in range(len(stacks[gate])):
        tokens, weights = routes.to(expert)
        moments = blend(x[tokens] * balance * weights, pooled)
        rounded = {name: fit(name, expert, moments, balance) for name in (gate, up)}
        seen = [x[np.concatenate([tokens, sample])]]
        [inner] = bench.through_expert(step, expert, seen, rounded, quick=True, whole=False)
        moments = blend(inner[: len(tokens)] * weights, _mean_moments(inner[len(tokens) :]))
        yield rounded | {down: fit(down, expert, moments, None)}


def _mean_moments(x: Floats) -> Floats:
    return x.T @ x / np.float32(len(x))
