"""The PyTorch reference: transformers' own modeling code, in fp32.

Nothing here comes from the builder, not even its checkpoint reader, so that a mistake there cannot
be repeated here. Importing this package or its `scoring` does not import torch.
"""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxmill.errors import BadInputError
from onnxmill.source.remote_code import needs_remote_code
from onnxmill.source.tokenizer_settings import read_json

# The packages of transformers whose layers are a plain chain, as LayerwiseModel requires.
_LAYERWISE = {
    *("gemma", "gemma2", "gemma3", "gemma4", "gemma4_unified"),
    *("ministral", "ministral3", "mistral", "mistral3", "mixtral"),
    *("qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe"),
    *("gpt_oss", "granite", "granitemoe", "lfm2", "llama", "olmo2", "olmo3", "phi3", "smollm3"),
}


def runs_layerwise(model: Path) -> bool:
    return set(_packages(model)) <= {*_LAYERWISE, "phi3small"}  # which brings its own code


def check_transformers(model: Path) -> None:
    """Refuse a family of ours that is newer than the installed transformers."""
    spec = find_spec("transformers")
    roots = (spec.submodule_search_locations or []) if spec else []
    for name in _packages(model):
        if name in _LAYERWISE and not any(Path(root, "models", name).is_dir() for root in roots):
            raise BadInputError(
                f"The gate compares an export with transformers, and {version('transformers')} has "
                f"no {name} model. Run `pip install --upgrade transformers`, in an environment "
                "without the optimum extra, which holds it back."
            )


def _packages(model: Path) -> list[str]:
    """Those that define the model and, in a multimodal checkpoint, its text model."""
    config = read_json(model / "config.json")
    inner = (config.get("text_config") or {}).get("model_type")
    return [str(name).removesuffix("_text") for name in (config.get("model_type"), inner) if name]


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
