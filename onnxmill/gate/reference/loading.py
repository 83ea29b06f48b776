"""Sets a model folder up to run in PyTorch: whole or layer by layer, and watched if need be."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM

from onnxmill.gate.reference import runs_remote_code
from onnxmill.gate.reference.blocks import BLOCKWISE_ATTENTION
from onnxmill.gate.reference.layerwise import LayerwiseModel
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.gate.reference.whole import WholeModel

# Those whose layers are a plain chain, each with an `mlp`, as LayerwiseModel requires.
_LAYERWISE_TYPES = {"gemma", "gemma2", "llama", "mistral", "phi3", "phi3small", "qwen2", "qwen3"}


def load_reference(folder: Path, trust_remote_code: bool) -> LayerwiseModel | WholeModel:
    remote = runs_remote_code(folder, trust_remote_code)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    if config.model_type not in _LAYERWISE_TYPES:
        return WholeModel(folder, trust_remote_code=remote)

    # Buffers, such as rotary tables, are computed by the constructors and must stay real.
    with register_module_parameter_registration_hook(_without_storage):
        module = AutoModelForCausalLM.from_config(
            config,
            dtype=torch.float32,
            # Remote code has attention of its own, which our patches make work in blocks.
            attn_implementation="eager" if remote else BLOCKWISE_ATTENTION,
            trust_remote_code=remote,
        )
    return LayerwiseModel(module.eval(), WeightFiles(folder))


def _without_storage(module: Any, name: str, parameter: Any) -> torch.nn.Parameter | None:
    if parameter.is_meta:
        return None
    return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)


class ActivationPeak:
    """The largest value in or out of any module: a GPU must hold it in fp16, unlike the CPU."""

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
