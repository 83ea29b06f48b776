"""Picks a model's family from its config."""

from collections.abc import Callable

from onnxmill.errors import UnsupportedModelError
from onnxmill.families import gemma, gemma2, llama, mistral, phi3, phi3small, qwen2, qwen3
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout

FAMILIES: dict[str, Callable[[Config], tuple[Architecture, Layout]]] = {
    "gemma": gemma.describe,
    "gemma2": gemma2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "phi3": phi3.describe,
    "phi3small": phi3small.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}


def describe(config: Config) -> tuple[Architecture, Layout]:
    check_unquantized(config)
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise UnsupportedModelError(
            f"The native exporter has no family for model_type {config.get('model_type')!r}; it "
            f"builds {', '.join(FAMILIES)}. For other architectures, use `--exporter optimum`."
        )
    classes = config.get("architectures")
    if classes and "ForCausalLM" not in str(classes):
        raise UnsupportedModelError(
            f"The checkpoint was saved as {classes}, which does not generate text. "
            "Export a checkpoint of the ...ForCausalLM class."
        )
    return family(config)


def check_unquantized(config: Config) -> None:
    # MLX spells the key without its suffix.
    if quantization := config.table("quantization_config") or config.table("quantization"):
        method = quantization.get("quant_method", "method not named")
        raise UnsupportedModelError(
            f"The checkpoint is quantized already ({method}). Export the bf16, fp16 or fp32 model "
            "that it was made from, and choose a size with `--precision`."
        )
