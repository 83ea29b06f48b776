"""How much each matrix's rounding alone moves the logits."""

import logging
import shutil
from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from onnxmill.config.calibration import Method
from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.fitting import fit_step
from onnxmill.exporting.native.calibration.workbench import Batch, Workbench
from onnxmill.exporting.native.exporter import Exported
from onnxmill.exporting.native.weights_file import StackRounding
from onnxmill.graph.steps import LayerStep, layer_steps
from onnxmill.progress import Progress
from onnxmill.quantize.blocks import BlockScheme
from onnxmill.quantize.rotation import Floats

_PROBE_ROWS, _PROBE_LENGTH = 4, 128
PROBE_TOKENS = _PROBE_ROWS * _PROBE_LENGTH
_DRIFTING_ROWS = 2  # A drift varies far less between tokens than a KL does.
_FITTED_EVERY = 7  # Those rows show well enough what calibration will make of a matrix.
_SPAN = 4  # Layers in the middle count much like their neighbours, so this many share a branch.
_CAP = 0.9  # a quantile of the tokens' KL
_MENDED = 0.4  # Calibration's later layers make up for an error: by this much, if all come later.
_SCORED_EVERY = 2  # The head costs as much as several layers.

logger = logging.getLogger(__name__)


def measure_losses(
    exported: Exported,
    bench: Workbench,
    rows: NDArray[np.int64],
    schemes: Mapping[str, BlockScheme],
    method: Method,
    checkpoints: Checkpoints,
    progress: Progress,
) -> dict[str, float]:
    """Mean KL by matrix. A stack of experts counts as one. It resumes at a layer."""
    own = Checkpoints(checkpoints.folder / "sensitivity")  # Calibration saves the same names.
    losses = checkpoints.remembered(
        "losses", lambda: _measure(exported, bench, rows, schemes, method, own, progress)
    )
    shutil.rmtree(own.folder)
    return losses


def _measure(
    exported: Exported,
    bench: Workbench,
    rows: NDArray[np.int64],
    schemes: Mapping[str, BlockScheme],
    method: Method,
    checkpoints: Checkpoints,
    progress: Progress,
) -> dict[str, float]:
    """At each span of layers, a copy of the probe branches off through all of its rounded matrices,
    and goes on through the exact layers to the logits. The matrices share that KL by their drifts.
    """
    probed = np.linspace(0, len(rows) - 1, min(_PROBE_ROWS, len(rows) // 2), dtype=int)
    others = np.delete(rows, probed, axis=0)[::_FITTED_EVERY]
    fitted = bench.embed(others) if method == "gptq" else []
    probes = bench.embed(rows[probed, :_PROBE_LENGTH])  # one batch, and then its branches

    total = len(exported.architecture.layers)
    first, saved = checkpoints.streams()
    if first:
        logger.info("Resuming the measure of sensitivity after layer %d of %d.", first, total)
        fitted, probes = saved[: len(fitted)], saved[len(fitted) :]
    del saved

    def rounded(step: LayerStep) -> Mapping[str, StackRounding]:
        if not fitted:
            return schemes
        roundings = fit_step(exported, bench, step, schemes, checkpoints, fitted)
        bench.advance(step, fitted, quick=True)
        return roundings

    spans = _spans(total)
    for layer in range(first, total):
        progress("Measuring sensitivity", layer, total)
        steps = [step for step in layer_steps(exported.architecture) if step.layer == layer]
        if any(span.start == layer for span in spans):
            probes.append(probes[0])
        checkpoints.remember(f"drifts.{layer}", _cross_layer(bench, steps, rounded, probes))
        checkpoints.save_streams(layer + 1, fitted + probes)

    losses: dict[str, float] = {}
    for span, divergence in zip(spans, _divergences(exported, bench, probes), strict=True):
        drifts: dict[str, float] = {}
        for layer in span:
            drifts |= checkpoints.recall(f"drifts.{layer}")
        whole = sum(drifts.values()) or 1
        if fitted:
            divergence *= 1 - _MENDED * (total - span.stop) / total
        losses |= {name: divergence * drift / whole for name, drift in drifts.items()}
    progress("Measuring sensitivity", total, total)
    return losses


def _spans(layers: int) -> list[range]:
    """The first layer and the last two are unlike the others, and stand alone."""
    starts = {0, *range(1, layers - 2, _SPAN), max(layers - 2, 0), layers - 1, layers}
    return [range(*ends) for ends in pairwise(sorted(starts))]


def _cross_layer(
    bench: Workbench,
    steps: list[LayerStep],
    rounded: Callable[[LayerStep], Mapping[str, StackRounding]],
    probes: list[Batch],
) -> dict[str, float]:
    """Takes the probes through the layer, and the last of them through its rounded matrices. Gives
    each matrix's drift: how far its rounding alone moves the layer's output."""
    together, names = [probes.pop()], [name for step in steps for name in step.matrices]
    for step in steps:
        roundings, alone = rounded(step), []
        for name in step.matrices:
            branch = [probes[0].first_rows(_DRIFTING_ROWS)]
            bench.advance(step, branch, {name: roundings[name]})
            alone += branch
        bench.advance(step, together, roundings)
        bench.advance(step, probes)
        probes += alone
    moved, exact = probes[-len(names) :], probes[0].first_rows(_DRIFTING_ROWS).hidden
    probes[-len(names) :] = together
    return {name: _drift(one.hidden, exact) for name, one in zip(names, moved, strict=True)}


def _drift(moved: Floats, exact: Floats) -> float:
    """The relative squared error, token by token, since every reader norms the residual."""
    sizes = np.maximum(np.square(exact).sum(axis=1), np.finfo(np.float32).tiny)
    return float(np.mean(np.square(moved - exact).sum(axis=1) / sizes))


def _divergences(exported: Exported, bench: Workbench, probes: list[Batch]) -> list[float]:
    """The mean capped KL from the first probe to each of the others."""
    scored = [probe._replace(x=probe.x[1::_SCORED_EVERY].copy()) for probe in probes]
    masked = exported.architecture.masked_token_ids
    logs = (log_softmax(np.delete(one, masked, axis=1), axis=1) for one in bench.logits(scored))
    exact = next(logs)
    chances = np.exp(exact)
    return [capped_mean(np.sum(chances * (exact - one), axis=1, dtype=np.float64)) for one in logs]


def capped_mean(by_token: NDArray[np.float64]) -> float:
    """Among a probe's few tokens, a single one can otherwise make up half of the sum."""
    return max(float(np.minimum(by_token, np.quantile(by_token, _CAP)).mean()), 0)
