"""Checks the disk and the memory before the work, and not hours into it."""

import math
import shutil
from pathlib import Path

from onnxmill.artifact import Precision
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.exporting.native.schemes import choose_scheme, stored_bytes
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.families.weights import weight_shapes
from onnxmill.source.checkpoint import Checkpoint
from onnxmill.system.resources import available_memory, format_size

# The gate keeps about this many rows of logits on disk, and needs this much for its libraries.
_GATE_LOGIT_ROWS = 4096
_GATE_BASE_MEMORY = 500_000_000


def check_room(folder: Path, precision: Precision, work_dir: Path) -> None:
    """Stop if the artifact and its gate run cannot fit, judging from `config.json` alone."""
    architecture, layout = describe(Config.read(folder))
    shapes = {name: s for name, s in weight_shapes(architecture, layout).items() if len(s) == 2}
    stored = sum(
        stored_bytes(shape, choose_scheme(name, shape[1], precision))
        for name, shape in shapes.items()
    )
    require_room(
        f"Validating this model at {precision}",
        work_dir,
        disk=stored + 4 * _GATE_LOGIT_ROWS * architecture.vocab_size,
        # The gate holds the artifact, and its largest matrix as float32.
        memory=stored + 4 * max(map(math.prod, shapes.values())) + _GATE_BASE_MEMORY,
        remedy="a smaller --precision",
    )


def check_room_to_trace(folder: Path, precision: Precision, work_dir: Path) -> None:
    """The least that the optimum route can do with: the whole model in float32."""
    try:
        checkpoint = Checkpoint(folder)
    except BadInputError:
        return  # transformers reads some old files that we do not.
    parameters = sum(math.prod(checkpoint.shape(name)) for name in checkpoint.names)
    traced, stored = 4 * parameters, parameters * (4 if precision == "fp32" else 1)
    require_room("Tracing this model", work_dir, traced + stored, traced, "--exporter native")


def require_room(work: str, work_dir: Path, disk: int, memory: int, remedy: str) -> None:
    if disk > (free := shutil.disk_usage(work_dir).free):
        raise OnnxmillError(
            f"This export needs {format_size(disk)} of disk in {work_dir}, which has "
            f"{format_size(free)} free. Free some, or choose another disk with `--work-dir`."
        )
    if memory > (free := available_memory()):
        raise OnnxmillError(
            f"{work} needs {format_size(memory)} of memory, and {format_size(free)} is "
            f"available. Use a larger machine or {remedy}."
        )
