"""Checks the disk and the memory before the work, and not hours into it."""

from pathlib import Path

from onnxmill.errors import OnnxmillError
from onnxmill.system.resources import available_memory, format_size, require_disk


def require_room(work: str, work_dir: Path, disk: int, memory: int, remedy: str) -> None:
    require_disk("This export needs", disk, work_dir, "choose another disk with `--work-dir`")
    if memory > (free := available_memory()):
        raise OnnxmillError(
            f"{work} needs {format_size(memory)} of memory, and {format_size(free)} is "
            f"available. Use a larger machine or {remedy}."
        )
