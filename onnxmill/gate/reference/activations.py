"""Finds the largest activation, which a GPU must hold in fp16 although the CPU never does."""

from functools import partial
from typing import Any

import torch


class ActivationPeak:
    """Watches what enters and leaves each module of the decoder, the residual stream included."""

    def __init__(self, model: Any) -> None:
        self.peak = (0.0, "")
        for name, module in model.base_model.named_modules():
            module.register_forward_hook(partial(self._see, name))

    def _see(self, name: str, module: Any, inputs: tuple[Any, ...], output: Any) -> None:
        first_output = output[0] if isinstance(output, tuple) else output
        for value in (*inputs[:1], first_output):
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                lowest, highest = torch.aminmax(value)
                magnitude = max(-lowest.item(), highest.item())
                if magnitude > self.peak[0]:
                    self.peak = (magnitude, name)
