"""The pass through the layers: each is fitted to what the quantized ones before it give."""

import logging
import math
import time
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.fitting import fit_stage
from onnxmill.exporting.native.calibration.workbench import Workbench
from onnxmill.exporting.native.exporter import Exported
from onnxmill.graph.stages import stages
from onnxmill.progress import Progress
from onnxmill.quantize.blocks import BlockScheme

logger = logging.getLogger(__name__)


def calibrate_layers(
    exported: Exported,
    bench: Workbench,
    rows: NDArray[np.int64],
    schemes: Mapping[str, BlockScheme],
    checkpoints: Checkpoints,
    progress: Progress,
) -> None:
    """Leaves every layer's matrices in `checkpoints`."""
    total = len(exported.architecture.layers)
    first, saved = checkpoints.streams()
    if first:
        logger.info("Resuming calibration after layer %d of %d.", first, total)
    exact = saved[: len(saved) // 2] or bench.embed(rows)
    quantized = saved[len(saved) // 2 :] or list(exact)
    del saved

    # Beside a budget's 8-bit matrices, the streams' own rounding would no longer be small.
    in_int8 = all(scheme.bits < 8 for scheme in schemes.values())
    start = time.monotonic()
    progress("Calibrating layers", first, total)
    for layer in range(first, total):
        for stage in (s for s in stages(exported.architecture) if s.layer == layer):
            rounded = fit_stage(exported, stage, schemes, quantized, exact)
            for name, matrix in rounded.items():
                checkpoints.save_matrix(name, matrix)
            bench.advance(stage, quantized, rounded, in_int8)
            bench.advance(stage, exact, in_int8=in_int8)
        done = layer + 1
        checkpoints.save_streams(done, exact + quantized)
        minutes = (time.monotonic() - start) / (done - first) * (total - done) / 60
        progress(f"Calibrating layers, {math.ceil(minutes)} min left", done, total)
