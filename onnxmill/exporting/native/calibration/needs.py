"""The text, memory and disk that calibration takes. A model's shapes alone tell."""

import math
from pathlib import Path

from onnxmill.config.calibration import CalibrationSettings
from onnxmill.exporting.native.calibration.sensitivity import PROBE_TOKENS
from onnxmill.exporting.room import require_room
from onnxmill.families.architecture import Architecture
from onnxmill.families.weights import Shapes
from onnxmill.graph.steps import layer_steps

_ROW_LENGTH = 512
_FEWEST_ROWS = 2  # one to fit on, and one to probe with


def text_shape(
    architecture: Architecture, shapes: Shapes, settings: CalibrationSettings
) -> tuple[int, int]:
    """With fewer tokens than twice a matrix's inputs, rounding would fit the text's chance."""
    length = min(_ROW_LENGTH, architecture.context_length)
    tokens = max(settings.tokens, 2 * max(_input_widths(architecture, shapes)))
    return max(-(-tokens // length), _FEWEST_ROWS), length


def check_calibration_room(
    architecture: Architecture,
    shapes: Shapes,
    settings: CalibrationSettings,
    has_budget: bool,
    work_dir: Path,
) -> None:
    widths = _input_widths(architecture, shapes)
    hidden, widest = architecture.hidden_size, max(widths)
    tokens = math.prod(text_shape(architecture, shapes, settings))
    # Sensitivity holds at most a quarter of the text, a probe a layer, and one for each matrix.
    layers = len(architecture.layers)
    probed = tokens // 4 + PROBE_TOKENS * (2 + layers + len(widths) // layers) if has_budget else 0
    # In float32: two streams, the moments in three forms, and a step's matrices in three.
    streams = max(2 * tokens, probed) * (hidden + widest)
    layer = 4 * (streams + 3 * widest**2 + 6 * hidden * widest)
    # The int8 build that writes the text, and later the saved codes, take a byte a weight.
    parameters = sum(map(math.prod, shapes.values()))
    disk, memory = 2 * parameters + layer, max(parameters * 4 // 3, layer)
    remedy = "--precision int4 --method rtn" + (" with no --max-size" if has_budget else "")
    require_room("Calibration", work_dir, disk, memory, remedy)


def _input_widths(architecture: Architecture, shapes: Shapes) -> list[int]:
    return [shapes[name][1] for step in layer_steps(architecture) for name in step.matrices]
