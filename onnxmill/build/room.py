"""Checks the disk and the memory before the work, and not hours into it."""

import math
import shutil
from pathlib import Path

from onnxmill.artifact import Precision
from onnxmill.build.schemes import TOKEN_TABLES, choose_scheme, stored_bytes
from onnxmill.errors import OnnxmillError
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.families.weights import stacked_shape
from onnxmill.resources import available_memory

# The gate keeps about this many rows of logits on disk, and needs this much for its libraries.
_GATE_LOGIT_ROWS = 4096
_GATE_BASE_MEMORY = 500_000_000


def check_room(folder: Path, precision: Precision, work_dir: Path) -> None:
    """Stop if the artifact and its gate run cannot fit, judging from `config.json` alone."""
    architecture, layout = describe(Config.read(folder))
    table = (architecture.vocab_size, architecture.hidden_size)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        TOKEN_TABLES[: 1 if architecture.tied_head else 2], table
    )
    shapes |= {name: s for name, pieces in layout.items() if len(s := stacked_shape(pieces)) == 2}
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
        remedy="a smaller precision",
    )


def require_room(work: str, work_dir: Path, disk: int, memory: int, remedy: str) -> None:
    if disk > (free := shutil.disk_usage(work_dir).free):
        raise OnnxmillError(
            f"This export needs {disk / 1e9:.1f} GB of disk in {work_dir}, which has "
            f"{free / 1e9:.1f} GB free. Free some, or choose another disk with `--work-dir`."
        )
    if memory > (free := available_memory()):
        raise OnnxmillError(
            f"{work} needs {memory / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is "
            f"available. Use a larger machine or {remedy}."
        )
