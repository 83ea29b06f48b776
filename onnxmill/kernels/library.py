"""Loads the compiled library, and chooses the instructions that it runs on this CPU."""

import ctypes
import itertools
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.kernels.build import LIBRARY_NAME

LIBRARY = Path(__file__).with_name(LIBRARY_NAME)
TARGET_VARIABLE = "ONNXMILL_KERNEL_TARGET"


class KernelsUnavailable(OnnxmillError):
    """Our operators cannot run here. ONNX Runtime's own still can."""


@dataclass(frozen=True)
class Library:
    path: Path
    functions: ctypes.CDLL
    targets: dict[str, int]  # the numbers of those that this CPU runs, fastest first
    target: str

    @property
    def target_number(self) -> int:
        return self.targets[self.target]


def load_library(target: str | None = None) -> Library:
    """With this target, or the one that the environment names, or the fastest."""
    functions, targets = _open(LIBRARY)
    target = target or os.environ.get(TARGET_VARIABLE) or next(iter(targets))
    if target not in targets:
        raise BadInputError(
            f"This CPU cannot run the kernel target {target!r}. "
            f"Unset {TARGET_VARIABLE}, or set it to one of: {', '.join(targets)}."
        )
    return Library(LIBRARY, functions, targets, target)


def usable_library() -> Library | None:
    """For work that only goes faster with it."""
    try:
        return load_library()
    except KernelsUnavailable:
        return None


@cache
def _open(path: Path) -> tuple[ctypes.CDLL, dict[str, int]]:
    number, pointer = ctypes.c_int64, ctypes.c_void_p
    try:
        functions = ctypes.CDLL(str(path))
        _declare(functions.onnxmill_target_name, ctypes.c_char_p, number)
        _declare(functions.onnxmill_target_runs, ctypes.c_bool, number)
        _declare(functions.onnxmill_packed_bytes, number, number, pointer)
        _declare(functions.onnxmill_pack_one, None, number, pointer, number, pointer)
    except (OSError, AttributeError) as error:  # A library from other sources may lack a function.
        raise KernelsUnavailable(
            f"onnxmill's kernel library cannot be loaded ({error}). Installing onnxmill with pip "
            "builds it, on Linux and macOS for x86-64 and arm64."
        ) from None
    names = itertools.takewhile(bool, map(functions.onnxmill_target_name, itertools.count()))
    targets = {n.decode(): i for i, n in enumerate(names) if functions.onnxmill_target_runs(i)}
    if not targets:
        raise KernelsUnavailable(
            "onnxmill's kernels need a CPU with AVX2, or an arm64 one with dot products."
        )
    return functions, targets


def _declare(function: Any, result: type | None, *arguments: type) -> None:
    function.restype, function.argtypes = result, arguments
