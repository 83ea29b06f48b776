"""Checks the disk and the memory before the work, and not hours into it."""

import shutil
from pathlib import Path

from onnxmill.errors import OnnxmillError
from onnxmill.system.resources import available_memory, format_size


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
