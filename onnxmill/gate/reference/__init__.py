"""The PyTorch reference: transformers' own modeling code, in fp32.

Nothing here comes from the builder, not even its checkpoint reader, so that a mistake there cannot
be repeated here. Importing this package or its `scoring` does not import torch.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError
from onnxmill.source.remote_code import needs_remote_code


def runs_remote_code(model: Path, trusted: bool) -> bool:
    needed = needs_remote_code(model)
    if needed and not trusted:
        raise BadInputError(
            "PyTorch can run this model only with the Python code in its repository. "
            "Read that code, then pass --trust-remote-code."
        )
    return needed


def reference_logits(
    model: Path, rows: list[list[int]], trust_remote_code: bool = False
) -> list[NDArray[np.float32]]:
    """Each row's logits, [len(row), vocab], from one uncached pass in this process."""
    from onnxmill.gate.reference.loading import load_reference

    reference = load_reference(model, trust_remote_code)
    return list(reference.logits(rows, [list(range(len(row))) for row in rows]))
