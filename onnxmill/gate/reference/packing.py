"""Lays a layer's matrices out for the CPU once, where PyTorch would do so again for every row.

A row of the gate's is about a hundred tokens long, and for that the work is a large part of a
product. The products are still PyTorch's, in float32: these are the operators of its compiler.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from onnxmill.gate.reference.blocks import standing_in

_USUAL_TOKENS = 128  # Only a hint for the layout.
# Each length of row has its code generated, which a smaller matrix does not repay.
_FEWEST_WEIGHTS = 1 << 18


@contextmanager
def packed(layer: Any, rows_are_pooled: bool) -> Iterator[None]:
    """Model code may read a weight by itself, so the originals stay in memory too."""
    # With AVX2 alone, the plain product is the faster one on a thousand tokens.
    gaining = ("AVX512",) if rows_are_pooled else ("AVX2", "AVX512")
    gains = torch.backends.cpu.get_cpu_capability() in gaining
    with ExitStack() as stack:
        for part in layer.modules() if gains and torch.backends.mkldnn.is_available() else ():
            if type(part) is torch.nn.Linear and part.weight.numel() >= _FEWEST_WEIGHTS:
                weight = torch.ops.mkldnn._reorder_linear_weight(part.weight, _USUAL_TOKENS)
                stack.enter_context(standing_in([part], partial(_product, weight, part.bias)))
        yield


def _product(weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
