"""Builds an artifact through optimum, for the architectures that onnxmill does not write itself."""

import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from onnxmill.artifact import OPTIMUM_GRAPH, WEIGHTS, ModelSpec, Precision, Provider
from onnxmill.config.optimum import OptimumSettings
from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.exporting.optimum.rewrite import rewrite_to_int8
from onnxmill.exporting.optimum.tracing import trace
from onnxmill.families.catalog import check_unquantized
from onnxmill.families.config import Config
from onnxmill.progress import Progress, silent
from onnxmill.source.remote_code import needs_remote_code
from onnxmill.source.tensor_names import warn_of_value_heads
from onnxmill.source.tokenizer_files import write_tokenizer
from onnxmill.source.tokenizer_settings import read_json
from onnxmill.system.isolation import run_isolated

_PLAIN_INPUTS = {"input_ids", "attention_mask", "position_ids"}
_EXPORTING = "Exporting with optimum"


def check_support(folder: Path, precision: Precision, provider: Provider) -> None:
    """Refuse what can be refused before any weights are fetched."""
    if provider != "cpu" or precision not in ("fp32", "int8"):
        raise UnsupportedModelError(
            f"The optimum exporter cannot build {precision} for {provider}. "
            "It builds fp32 and int8 for cpu."
        )
    check_unquantized(Config.read(folder))
    config = read_json(folder / "config.json")
    if config.get("is_encoder_decoder"):
        raise UnsupportedModelError(
            f"{config.get('model_type')} has an encoder. onnxmill runs decoder-only models."
        )
    try:
        metadata.version("optimum-onnx")
    except metadata.PackageNotFoundError:
        raise BadInputError(
            "--exporter optimum needs an extra that is not installed. Run "
            "`pip install 'onnxmill[optimum]'`, or `pip install -e '.[optimum]'` in a checkout. "
            "It holds transformers below 4.58, so a separate environment is best."
        ) from None


def write_artifact(
    model: Path,
    out: Path,
    precision: Precision,
    settings: OptimumSettings,
    progress: Progress = silent,
    trust_remote_code: bool = False,
) -> ModelSpec:
    check_support(model, precision, "cpu")
    dynamic_int8 = settings if precision == "int8" and settings.quantizer != "rotated" else None
    special = write_tokenizer(model, out)
    # With it, optimum's own ORTModelForCausalLM can load the artifact too.
    shutil.copyfile(model / "config.json", out / "config.json")

    with tempfile.TemporaryDirectory(prefix="optimum-", dir=out.parent) as scratch:
        progress(_EXPORTING, 0, 1)
        remote = trust_remote_code and needs_remote_code(model)
        traced = run_isolated(trace, model.resolve(), Path(scratch).resolve(), dynamic_int8, remote)
        progress(_EXPORTING, 1, 1)
        warn_of_value_heads(traced.value_heads)

        graph = ir.load(traced.graph)
        layers, kv_heads, head_size = _cache_layout(graph, traced.model_type)
        if precision == "int8" and dynamic_int8 is None:
            rewrite_to_int8(graph, settings, progress)
        # Tracing notes source paths, which would make equal exports differ.
        ClearMetadataAndDocStringPass()(graph)
        ir.save(graph, out / OPTIMUM_GRAPH, external_data=WEIGHTS)

    spec = ModelSpec(
        exporter="optimum",
        model_type=traced.model_type,
        precision=precision,
        graphs=(OPTIMUM_GRAPH,),
        vocab_size=traced.vocab_size,
        context_length=traced.context_length,
        bos_token_id=special.bos_token_id,
        eos_token_ids=special.eos_token_ids,
        layers=layers,
        heads=traced.heads,
        kv_heads=kv_heads,
        head_size=head_size,
        sliding_window=traced.sliding_window,
        # ORTQuantizer takes one activation scale for everything in a call.
        batchable=dynamic_int8 is None,
    )
    spec.write(out)
    return spec


def _cache_layout(model: ir.Model, model_type: str) -> tuple[int, int, int]:
    """(layers, KV heads, head size), if every layer caches [batch, heads, length, size] alike."""
    caches = {
        v.name: tuple(v.shape or ()) for v in model.graph.inputs if v.name not in _PLAIN_INPUTS
    }
    layers = len(caches) // 2
    expected = {f"past_key_values.{n}.{kind}" for n in range(layers) for kind in ("key", "value")}
    match list(set(caches.values())):
        case [(_, int(kv_heads), _, int(head_size))] if caches.keys() == expected:
            return layers, kv_heads, head_size
    raise UnsupportedModelError(
        f"optimum exports {model_type} with a cache that onnxmill cannot run: it needs keys and "
        "values of one shape in every layer. Use optimum's own ORTModelForCausalLM for this model."
    )
