"""Picks a model's family from its config."""

import re
from collections.abc import Callable

from onnxmill.errors import UnsupportedModelError
from onnxmill.families import (
    gemma,
    gemma2,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granitemoe,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    multimodal,
    olmo2,
    olmo3,
    phi3,
    phi3small,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout
from onnxmill.source.quantization import check_quantization

FAMILIES: dict[str, Callable[[Config], tuple[Architecture, Layout]]] = {
    "gemma": gemma.describe,
    "gemma2": gemma2.describe,
    "gemma3_text": gemma3.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_text": gemma4.describe_unified,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granitemoe.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "ministral": mistral.describe,
    "ministral3": ministral3.describe,
    "mistral": mistral.describe,
    "mixtral": mixtral.describe,
    "olmo2": olmo2.describe,
    "olmo3": olmo3.describe,
    "phi3": phi3.describe,
    "phi3small": phi3small.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5_moe_text": qwen3_5_moe.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "smollm3": smollm3.describe,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    check_quantization(config.values)
    if str(config.get("model_type")) in multimodal.WRAPPERS:
        _check_generates(config)
        return multimodal.describe(config, _describe_text)
    return _describe_text(config)


def _describe_text(config: Config) -> tuple[Architecture, Layout]:
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        known = sorted({name.removesuffix("_text") for name in (*FAMILIES, *multimodal.WRAPPERS)})
        raise UnsupportedModelError(
            f"The native exporter has no family for model_type {config.get('model_type')!r}; it "
            f"builds {', '.join(known)}. For other architectures, use `--exporter optimum`."
        )
    _check_generates(config)
    return family(config)


def _check_generates(config: Config) -> None:
    classes = config.get("architectures")
    if classes and not re.search("ForCausalLM|ForConditionalGeneration", str(classes)):
        raise UnsupportedModelError(
            f"The checkpoint was saved as {classes}, which does not generate text. "
            "Export a checkpoint of the ...ForCausalLM class."
        )
