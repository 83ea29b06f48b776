"""Rounds each step's matrices so that, on its real inputs, it gives the float model's outputs."""

import logging
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.experts import fit_experts
from onnxmill.exporting.native.calibration.workbench import Batch, Workbench
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.weights_file import Rounded, StackRounding
from onnxmill.families.architecture import Architecture, Experts
from onnxmill.graph.steps import LayerStep, layer_steps
from onnxmill.progress import Progress
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.quantize.gptq import factor, quantize_gptq
from onnxmill.quantize.rotation import Floats, balance_for

# The least-squares correction also fits the text's chance. In full, it gains nothing.
_CORRECTION_SHARE = 0.5
_USUAL_NORMS = 3  # Ordinary tokens' residuals are within this many times their median.
logger = logging.getLogger(__name__)


def fit_step(
    exported: Exported,
    bench: Workbench,
    step: LayerStep,
    schemes: Mapping[str, BlockScheme],
    checkpoints: Checkpoints,
    inputs: list[Batch],
    exact: list[Batch] | None = None,
) -> dict[str, StackRounding]:
    """Saves the step's matrices, and gives them.

    `inputs` come through the quantized steps before it, and `exact` through the float ones.
    """
    if step.role == "experts":
        # They are not corrected: each has too few tokens to tell a shortfall from chance.
        for expert, rounded in enumerate(fit_experts(exported, bench, step, schemes, inputs)):
            for name, matrix in rounded.items():
                checkpoints.save_matrix(name, matrix, expert)
    else:
        for name, matrix in _fit_matrices(exported, step, schemes, inputs, exact).items():
            checkpoints.save_matrix(name, matrix)
    return {name: checkpoints.rounding(name) for name in step.matrices}


def _fit_matrices(
    exported: Exported,
    step: LayerStep,
    schemes: Mapping[str, BlockScheme],
    inputs: list[Batch],
    exact: list[Batch] | None,
) -> dict[str, Rounded]:
    weights = {name: exported.weights[name].read() for name in step.matrices}
    balance = balance_for(weights.values())
    moments = np.zeros((len(balance), len(balance)), np.float32)
    for batch in inputs:
        x = batch.x * balance
        moments += x.T @ x
    factored = factor(moments)
    del moments

    mends_residual = _mends_residual(exported.architecture, step)
    shortfalls = _shortfalls(weights, inputs, exact, mends_residual) if exact else {}
    rounded = {}
    for name, weight in weights.items():
        weight /= balance
        if exact:
            weight += _CORRECTION_SHARE * factored.solve(shortfalls.pop(name) * balance)
        scheme = schemes[name]
        rounded[name] = Rounded(quantize_gptq(weight, factored, scheme), scheme.bits, balance)
    return rounded


def _mends_residual(architecture: Architecture, step: LayerStep) -> bool:
    """A norm on the branch would rescale whatever we add to mend the residual."""
    mlp = architecture.layers[step.layer].mlp
    own_norm = step.role == "down" and isinstance(mlp, Experts) and mlp.own_norms
    return step.adds_to_residual and not (architecture.branch_norms or own_norm)


def _shortfalls(
    weights: Mapping[str, Floats], inputs: list[Batch], exact: list[Batch], with_residual: bool
) -> dict[str, Floats]:
    """[outputs, inputs]: how what each output lacks of the float model's goes with each input."""
    pairs = zip(inputs, exact, strict=True)
    if with_residual:
        [(name, weight)] = weights.items()
        shortfall = np.zeros_like(weight)
        for ours, theirs in pairs:
            lack = (theirs.x - ours.x) @ weight.T + _residual_drift(ours.hidden, theirs.hidden)
            shortfall += lack.T @ ours.x
        return {name: shortfall}
    # The matrices can wait until the sum is taken, which is cheaper.
    drift = np.zeros((inputs[0].x.shape[1],) * 2, np.float32)
    for ours, theirs in pairs:
        drift += (theirs.x - ours.x).T @ ours.x
    return {name: weight @ drift for name, weight in weights.items()}


def _residual_drift(ours: Floats, exact: Floats) -> Floats:
    """[tokens, hidden size], discounted for tokens that serve as attention sinks.

    Theirs can be hundreds of times as large as the others', and would take over the fit. Every
    reader norms the residual, so an error counts only in proportion to it.
    """
    norms = np.linalg.norm(exact, axis=1, keepdims=True)
    usual = max(_USUAL_NORMS * np.median(norms), np.finfo(np.float32).tiny)
    drift: Floats = (exact - ours) * (usual / np.maximum(norms, usual)) ** 2
    return drift


def calibrate_layers(
    exported: Exported,
    bench: Workbench,
    rows: NDArray[np.int64],
    schemes: Mapping[str, BlockScheme],
    checkpoints: Checkpoints,
    progress: Progress,
) -> None:
    """Fits each layer to what the quantized ones before it give, into `checkpoints`."""
    total = len(exported.architecture.layers)
    first, saved = checkpoints.streams()
    if first:
        logger.info("Resuming calibration after layer %d of %d.", first, total)
    exact = saved[: len(saved) // 2] or bench.embed(rows)
    quantized = saved[len(saved) // 2 :] or list(exact)
    del saved

    # Beside a budget's 8-bit matrices, the streams' own rounding would no longer be small.
    in_int8 = all(scheme.bits < 8 for scheme in schemes.values())
    progress("Calibrating layers", first, total)
    for layer in range(first, total):
        for step in (s for s in layer_steps(exported.architecture) if s.layer == layer):
            rounded = fit_step(exported, bench, step, schemes, checkpoints, quantized, exact)
            bench.advance(step, quantized, rounded, in_int8)
            bench.advance(step, exact, in_int8=in_int8)
        done = layer + 1
        checkpoints.save_streams(done, exact + quantized)
        progress("Calibrating layers", done, total)
