"""Chooses how a model folder is run in PyTorch, and loads transformers' tokenizer for it."""

import json
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from onnxmill.errors import BadInputError
from onnxmill.parity.reference.blocks import BLOCKWISE_ATTENTION
from onnxmill.parity.reference.layerwise import LayerwiseModel
from onnxmill.parity.reference.weights import WeightFiles
from onnxmill.parity.reference.whole import WholeModel
from onnxmill.source import remote_code

# Those whose layers are a plain chain, each with an `mlp`, as LayerwiseModel requires.
_LAYERWISE_TYPES = {"gemma", "gemma2", "llama", "mistral", "phi3", "phi3small", "qwen2", "qwen3"}


def load_reference(folder: Path, trust_remote_code: bool) -> LayerwiseModel | WholeModel:
    remote = _runs_remote_code(folder, trust_remote_code)
    if json.loads((folder / "config.json").read_bytes()).get("model_type") not in _LAYERWISE_TYPES:
        return WholeModel(folder, trust_remote_code=remote)

    # Buffers, such as rotary tables, are computed by the constructors and must stay real.
    with register_module_parameter_registration_hook(_without_storage):
        module = remote_code.build_model(folder) if remote else _build_model(folder)
    return LayerwiseModel(module.float().eval(), WeightFiles(folder))


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    if _runs_remote_code(folder, trust_remote_code):
        return remote_code.load_tokenizer(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _runs_remote_code(folder: Path, trusted: bool) -> bool:
    needed = remote_code.needs_remote_code(folder)
    if needed and not trusted:
        raise BadInputError(
            "PyTorch can run this model only with the Python code in its repository. "
            "Read that code, then pass --trust-remote-code."
        )
    return needed


def _build_model(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return AutoModelForCausalLM.from_config(
        config,
        dtype=torch.float32,
        attn_implementation=BLOCKWISE_ATTENTION,
        trust_remote_code=False,
    )


def _without_storage(module: Any, name: str, parameter: Any) -> torch.nn.Parameter | None:
    if parameter.is_meta:
        return None
    return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
