"""The calls into optimum. They load the whole model, so they run in a child process."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from onnxmill.config.optimum import OptimumSettings
from onnxmill.errors import UnsupportedModelError
from onnxmill.exporting.optimum.unwrapping import loadable_model
from onnxmill.source.tensor_names import is_value_head

_GRAPH = "model.onnx"
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length")
# For models that state no limit, such as those with ALiBi.
_DEFAULT_CONTEXT = 2048
# What ORTQuantizer gives int8 weights. It turns each Gemm into a MatMul, with this suffix.
_QUANTIZED_OPERATORS = ("MatMul", "Gemm", "Gather", "Conv")
_GEMM_SUFFIX = "_MatMul"


@dataclass(frozen=True)
class Traced:
    """The graph's file, and what only the loaded model can tell."""

    graph: Path
    model_type: str
    vocab_size: int
    heads: int
    context_length: int
    sliding_window: int | None
    value_heads: list[str]


def trace(
    model: Path, scratch: Path, dynamic_int8: OptimumSettings | None, trust_remote_code: bool
) -> Traced:
    """Export `model` into `scratch`, through ORTQuantizer too if `dynamic_int8` is given."""
    from optimum.onnxruntime import ORTModelForCausalLM

    tempfile.tempdir = str(scratch)  # optimum's own copy can outgrow the system's folder
    try:
        model, names = loadable_model(model, scratch / "plain", trust_remote_code)
        exported = ORTModelForCausalLM.from_pretrained(
            model, export=True, use_cache=True, trust_remote_code=trust_remote_code
        )
    except (KeyError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"optimum cannot export this model as a causal LM with a cache: {error} "
            "A newer optimum-onnx may know its architecture."
        ) from None
    folder = scratch / "fp32"
    exported.save_pretrained(folder)
    config = exported.config.get_text_config()
    del exported

    if dynamic_int8 is not None:
        folder = _quantize(folder, scratch / "int8", dynamic_int8)
    return Traced(
        graph=folder / _GRAPH,
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        heads=config.num_attention_heads,
        context_length=_context_length(config),
        sliding_window=_sliding_window(config),
        value_heads=list(filter(is_value_head, names)),
    )


def _quantize(source: Path, out: Path, settings: OptimumSettings) -> Path:
    from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

    graph = onnx.load(source / _GRAPH, load_external_data=False).graph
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
    ORTQuantizer(source / _GRAPH).quantize(
        config, out, file_suffix=None, use_external_data_format=True
    )
    return out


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
