"""The calls into optimum. They load the whole model, so they run in a child process."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxmill.config.optimum import OptimumSettings
from onnxmill.errors import UnsupportedModelError
from onnxmill.source.files import is_index, shards_in, weight_entry
from onnxmill.source.tensor_names import by_plain_name, is_value_head

_GRAPH = "model.onnx"
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length")
# For models that state no limit, such as those with ALiBi.
_DEFAULT_CONTEXT = 2048
# What ORTQuantizer gives int8 weights. It turns each Gemm into a MatMul, with this suffix.
_QUANTIZED_OPERATORS = ("MatMul", "Gemm", "Gather", "Conv")
_GEMM_SUFFIX = "_MatMul"
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Traced:
    """A model's folder, its graph in float32, and what only the loaded model can tell."""

    model: Path
    graph: Path
    model_type: str
    vocab_size: int
    heads: int
    context_length: int
    sliding_window: int | None
    value_heads: list[str]


def trace(model: Path, scratch: Path, trust_remote_code: bool) -> Traced:
    from optimum.onnxruntime import ORTModelForCausalLM

    tempfile.tempdir = str(scratch)  # optimum's own copy can outgrow the system's folder
    try:
        loadable, names = _loadable_model(model, scratch / "plain", trust_remote_code)
        exported = ORTModelForCausalLM.from_pretrained(
            loadable, export=True, use_cache=True, trust_remote_code=trust_remote_code
        )
    except (KeyError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"optimum cannot export this model as a causal LM with a cache: {error} "
            "A newer optimum-onnx may know its architecture."
        ) from None
    folder = scratch / "fp32"
    exported.save_pretrained(folder)
    config = exported.config.get_text_config()
    return Traced(
        model=model,
        graph=folder / _GRAPH,
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        heads=config.num_attention_heads,
        context_length=_context_length(config),
        sliding_window=_sliding_window(config),
        value_heads=list(filter(is_value_head, names)),
    )


def quantize_dynamically(traced: Path, scratch: Path, settings: OptimumSettings) -> Path:
    """ORTQuantizer's int8, from one graph's file to another."""
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    tempfile.tempdir, out = str(scratch), scratch / "int8"
    graph = onnx.load(traced, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    excluded = settings.excluded(
        node.name
        for node in graph.node
        if node.op_type in _QUANTIZED_OPERATORS and weights.intersection(node.input)
    )
    config = getattr(AutoQuantizationConfig, settings.quantizer)(
        is_static=False,
        nodes_to_exclude=[name + suffix for name in excluded for suffix in ("", _GEMM_SUFFIX)],
    )
    ORTQuantizer(traced).quantize(config, out, file_suffix=None, use_external_data_format=True)
    return out / _GRAPH


def _context_length(config: Any) -> int:
    scaling = getattr(config, "rope_scaling", None) or {}
    if "long_factor" in scaling:
        # Tracing keeps only the branch for short rows, so the graph is wrong past the switch.
        key = "original_max_position_embeddings"
        return int(getattr(config, key, None) or scaling[key])
    stated = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    return int(next(filter(None, stated), _DEFAULT_CONTEXT))


def _sliding_window(config: Any) -> int | None:
    """Only the gate uses it, to probe beyond the window."""
    if not getattr(config, "use_sliding_window", True):
        return None
    window = getattr(config, "sliding_window", None) or getattr(config, "window_size", None)
    return window if isinstance(window, int) else None


def _loadable_model(model: Path, copy: Path, trust_remote_code: bool) -> tuple[Path, list[str]]:
    """`model` if transformers finds every weight in it, or else `copy`, with the names mended.

    transformers leaves a weight random when it does not find its name. The names are returned too.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.modeling_utils import load_state_dict

    names = {path.name for path in model.iterdir()}
    entry = weight_entry(names, str(model))
    files = [entry]
    if is_index(entry):
        files = shards_in((model / entry).read_bytes(), names, str(model))
    stored = {
        name: tensor
        for file in files
        for name, tensor in load_state_dict(str(model / file)).items()
    }
    tensors = by_plain_name(stored)

    # Of two tied tables, either may be the one that was saved.
    config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    if getattr(config, "tie_word_embeddings", False) and _HEAD in tensors:
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        embedding = outline.get_input_embeddings().weight
        table = next(name for name, weight in outline.named_parameters() if weight is embedding)
        if not any(table.endswith(name) for name in tensors):
            tensors[table] = tensors[_HEAD]

    if tensors.keys() == stored.keys():
        return model, list(tensors)
    copy.mkdir()
    for name in names - {entry, *files}:
        (copy / name).symlink_to(model / name)
    torch.save(tensors, copy / "pytorch_model.bin")  # Unlike safetensors, it takes shared tensors.
    return copy, list(tensors)
