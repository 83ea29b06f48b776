"""The PyTorch reference: transformers' own modeling code, in fp32.

Nothing here comes from the builder, not even its checkpoint reader, so that a mistake there cannot
be repeated here. Importing this package does not import torch; its modules do.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def reference_logits(
    model: Path, rows: list[list[int]], trust_remote_code: bool = False
) -> list[NDArray[np.float32]]:
    """Each row's logits, [len(row), vocab], from one uncached pass in this process."""
    from onnxmill.parity.reference.loading import load_reference

    reference = load_reference(model, trust_remote_code)
    return list(reference.logits(rows, [list(range(len(row))) for row in rows]))
