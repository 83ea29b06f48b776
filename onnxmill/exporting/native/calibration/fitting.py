"""Rounds one stage's matrices so that, on its real inputs, it gives the float model's outputs."""

from collections.abc import Mapping

import numpy as np

from onnxmill.exporting.native.calibration.workbench import Batch
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.weights_file import Rounded
from onnxmill.graph.stages import Stage
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.quantize.gptq import factor, quantize_gptq
from onnxmill.quantize.rotation import Floats, balance_for

# The least-squares correction also fits the text's chance. In full, it gains nothing.
_CORRECTION_SHARE = 0.5


def fit_stage(
    exported: Exported,
    stage: Stage,
    schemes: Mapping[str, BlockScheme],
    inputs: list[Batch],
    exact: list[Batch] | None = None,
) -> dict[str, Rounded]:
    """`inputs` come through the quantized stages before it, and `exact` through the float ones."""
    weights = {name: exported.weights[name].read() for name in stage.matrices}
    balance = balance_for(list(weights.values()))
    moments = np.zeros((len(balance), len(balance)), np.float32)
    for batch in inputs:
        x = batch.x * balance
        moments += x.T @ x
    factored = factor(moments)
    del moments

    # A norm on the branch would rescale whatever we add to mend the residual.
    mends_residual = stage.adds_to_residual and not exported.architecture.branch_norms
    shortfalls = _shortfalls(weights, inputs, exact, mends_residual) if exact else {}
    rounded = {}
    for name, weight in weights.items():
        weight /= balance
        if exact:
            weight += _CORRECTION_SHARE * factored.solve(shortfalls.pop(name) * balance)
        scheme = schemes[name]
        rounded[name] = Rounded(quantize_gptq(weight, factored, scheme), scheme.bits, balance)
    return rounded


def _shortfalls(
    weights: Mapping[str, Floats], inputs: list[Batch], exact: list[Batch], with_residual: bool
) -> dict[str, Floats]:
    """[outputs, inputs]: how what each output lacks of the float model's goes with each input."""
    pairs = zip(inputs, exact, strict=True)
    if with_residual:
        [(name, weight)] = weights.items()
        shortfall = np.zeros_like(weight)
        for ours, theirs in pairs:
            lack = (theirs.x - ours.x) @ weight.T + (theirs.hidden - ours.hidden)
            shortfall += lack.T @ ours.x
        return {name: shortfall}
    # The matrices can wait until the sum is taken, which is cheaper.
    drift = np.zeros((inputs[0].x.shape[1],) * 2, np.float32)
    for ours, theirs in pairs:
        drift += (theirs.x - ours.x).T @ ours.x
    return {name: weight @ drift for name, weight in weights.items()}
