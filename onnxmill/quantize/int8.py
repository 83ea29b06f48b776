"""Symmetric int8 with one scale per output channel."""

import numpy as np
from numpy.typing import NDArray

from onnxmill.quantize.rotation import rotate

LARGEST_CODE = 127


def quantize_int8(weight: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Rotate and round [outputs, inputs] to codes [inputs, outputs] and scales [outputs]."""
    rotated = rotate(weight)
    largest = np.maximum(rotated.max(axis=1), -rotated.min(axis=1))
    scales = np.maximum(largest / LARGEST_CODE, np.finfo(np.float32).tiny)
    rotated /= scales[:, None]
    return np.rint(rotated, out=rotated).astype(np.int8).T, scales
