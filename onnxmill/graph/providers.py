"""What each execution provider's attention kernels honour.

From ONNX Runtime's source: `group_query_attention.cc` for the CPU and for CUDA, and
`DmlOperatorGroupQueryAttention.cpp`. DirectML ignores the attributes that it lacks, so a model
that needs one would load and give wrong answers.
"""

from dataclasses import dataclass
from typing import Literal

from onnxmill.artifact import Provider
from onnxmill.errors import UnsupportedModelError
from onnxmill.families.architecture import Architecture


@dataclass(frozen=True)
class AttentionKernel:
    sliding_window: bool
    softcap: bool
    # Takes Q, K and V as one tensor, and applies RoPE itself.
    packed: bool
    # How a block-sparse mask gets in: as a bias, or through the SparseAttention operator.
    sparsity: Literal["bias", "operator"] | None


KERNELS: dict[Provider, AttentionKernel] = {
    "cpu": AttentionKernel(sliding_window=True, softcap=True, packed=True, sparsity="bias"),
    "cuda": AttentionKernel(sliding_window=True, softcap=True, packed=True, sparsity="operator"),
    "dml": AttentionKernel(sliding_window=False, softcap=False, packed=False, sparsity=None),
}


def check_provider(architecture: Architecture, provider: Provider) -> None:
    if (head_size := architecture.head_layout.head_size) % 8:
        raise UnsupportedModelError(
            f"ONNX Runtime's attention needs a head size that is a multiple of 8, and this model's "
            f"is {head_size}. Use `--exporter optimum`."
        )
    if missing := _missing_features(architecture, KERNELS[provider]):
        able = [name for name, k in KERNELS.items() if not _missing_features(architecture, k)]
        raise UnsupportedModelError(
            f"This model needs {' and '.join(missing)}, which attention on the {provider} provider "
            f"does not honour. Export it for {' or '.join(able)}, with --provider {able[0]} "
            "and no --precision."
        )


def _missing_features(architecture: Architecture, kernel: AttentionKernel) -> list[str]:
    mixers = architecture.mixers
    combined = any(mixer.sparsity and (mixer.window or mixer.softcap) for mixer in mixers)
    features = (
        ("a sliding window", architecture.sliding_window, kernel.sliding_window),
        ("a softcap", any(mixer.softcap for mixer in mixers), kernel.softcap),
        ("a block-sparse mask", any(mixer.sparsity for mixer in mixers), kernel.sparsity),
        ("a window or softcap in a block-sparse layer", combined, kernel.sparsity == "bias"),
    )
    return [name for name, needed, honoured in features if needed and not honoured]
