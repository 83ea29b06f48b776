"""`ExporterSteps` through optimum, for the architectures that onnxmill does not write itself."""

import math
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from onnxmill.artifact import OPTIMUM_GRAPH, WEIGHTS, ModelSpec
from onnxmill.config.recipe import Recipe
from onnxmill.engine.request import Request
from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.exporting.optimum.rewrite import rewrite_to_int8
from onnxmill.exporting.optimum.tracing import Traced, quantize_dynamically, trace
from onnxmill.exporting.room import require_room
from onnxmill.families.config import Config
from onnxmill.progress import Progress
from onnxmill.source.checkpoint import Checkpoint
from onnxmill.source.quantization import check_quantization, quantization_of
from onnxmill.source.remote_code import needs_remote_code
from onnxmill.source.tensor_names import warn_of_value_heads
from onnxmill.source.tokenizer_files import write_tokenizer
from onnxmill.system.isolation import run_isolated

_PLAIN_INPUTS = {"input_ids", "attention_mask", "position_ids"}
_EXPORTING = "Exporting with optimum"


def check_support(recipe: Recipe, model: Path, has_tokenizer: bool) -> None:
    precision, provider = recipe.precision, recipe.provider
    if provider != "cpu" or precision not in ("fp32", "int8"):
        raise UnsupportedModelError(
            f"The optimum exporter cannot build {precision} for {provider}. "
            "It builds fp32 and int8 for cpu."
        )
    config = Config.read(model)
    check_quantization(config.values)
    if quantization := quantization_of(config.values):
        raise UnsupportedModelError(
            f"The checkpoint is quantized already ({quantization['quant_method']}), which only the "
            "native exporter reads. Use that, or export the model that it was made from."
        )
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


def check_room(recipe: Recipe, model: Path, work_dir: Path) -> None:
    """The least that tracing can do with: the whole model in float32."""
    try:
        checkpoint = Checkpoint(model)
    except BadInputError:
        return  # The weights are still to come, or in an old format that only transformers reads.
    parameters = sum(math.prod(checkpoint.shape(name)) for name in checkpoint.names)
    traced, stored = 4 * parameters, parameters * (4 if recipe.precision == "fp32" else 1)
    require_room("Tracing this model", work_dir, traced + stored, traced, "--exporter native")


def export(recipe: Recipe, model: Path, scratch: Path, progress: Progress) -> Traced:
    progress(_EXPORTING, 0, 1)
    remote = recipe.trust_remote_code and needs_remote_code(model)
    folder = Path(tempfile.mkdtemp(dir=scratch))  # A second try must not meet the first's files.
    traced = run_isolated(trace, model.resolve(), folder.resolve(), remote)
    progress(_EXPORTING, 1, 1)
    warn_of_value_heads(traced.value_heads)
    return traced


def quantize(
    recipe: Recipe,
    exported: Traced,
    calibration: list[Request],
    out: Path,
    checkpoints: Path,
    progress: Progress,
) -> None:
    special = write_tokenizer(exported.model, out)
    # With it, optimum's own ORTModelForCausalLM can load the artifact too.
    shutil.copyfile(exported.model / "config.json", out / "config.json")

    int8, settings, path = recipe.precision == "int8", recipe.optimum, exported.graph
    dynamic = int8 and settings.quantizer != "rotated"
    with tempfile.TemporaryDirectory(prefix="optimum-", dir=out.parent) as scratch:
        if dynamic:
            path = run_isolated(quantize_dynamically, path, Path(scratch).resolve(), settings)
        graph = ir.load(path)
        layers, kv_heads, head_size = _cache_layout(graph, exported.model_type)
        if int8 and not dynamic:
            rewrite_to_int8(graph, settings, progress)
        # Tracing notes source paths, which would make equal exports differ.
        ClearMetadataAndDocStringPass()(graph)
        ir.save(graph, out / OPTIMUM_GRAPH, external_data=WEIGHTS)

    spec = ModelSpec(
        exporter="optimum",
        model_type=exported.model_type,
        precision=recipe.precision,
        graphs=(OPTIMUM_GRAPH,),
        vocab_size=exported.vocab_size,
        context_length=exported.context_length,
        bos_token_id=special.bos_token_id,
        eos_token_ids=special.eos_token_ids,
        layers=layers,
        heads=exported.heads,
        kv_heads=kv_heads,
        head_size=head_size,
        sliding_window=exported.sliding_window,
        # ORTQuantizer takes one activation scale for everything in a call.
        batchable=not dynamic,
    )
    spec.write(out)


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
