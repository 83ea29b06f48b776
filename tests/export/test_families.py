"""Every family, precision and graph against PyTorch; and every quirk, removed, is noticed."""

import shutil
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from onnxmill.artifact import ENGINE_GRAPH, LOGITS_GRAPH, ModelSpec
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.schemes import choose_scheme
from onnxmill.gate.reference import reference_logits
from onnxmill.quantize.blocks import quantize_blocks
from onnxmill.quantize.int8 import quantize_int8
from onnxmill.quantize.rotation import rotate
from tests.export.running import (
    cached_logits,
    engine_logits,
    mean_kl,
    padded_logits,
    random_rows,
    source_model,
    token_kls,
)
from tests.support.models import CONFIGS, NEWER, build
from tests.support.quirks import QUIRKS, with_pieces

# Those that transformers 4.57 checks too, and that are built for GPUs.
MODELS = [
    *sorted({path.stem for path in CONFIGS.iterdir()} - {*NEWER}),
    "Phi-3-small-128k-instruct",
]
NOT_ON_DML = {"Mistral-7B-v0.1", "Phi-3-mini-4k-instruct", "gemma-2-2b-it"} | {
    name for name in MODELS if "small" in name
}
# Each differs from another model of its family in nothing that rounding touches.
FP32_ONLY = {"gemma-3-27b-it", "gemma-4-unified", "Devstral-Small-2-24B-Instruct", "qwen3-yarn"}
CPU_PRECISIONS = ("fp32", "int8", "int4")
KEPT_IN_FLOAT = (".router", ".shared_gate", ".strength", ".decay")
# Both rows are past the shrunken windows, and only the second is past the RoPE switch.
ROWS = random_rows(40, 150)

# Float graphs differ from PyTorch by the order of their sums alone; others round activations too.
EXACT, FP16_ACTIVATIONS = 1e-8, 1e-4


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """(model folder, PyTorch's logits with the weights that a precision keeps)."""

    @cache
    def source(name, **overrides):
        return source_model(tmp_path_factory.mktemp("source"), name, **overrides)

    @cache
    def compute(name, precision, **overrides):
        folder = exact = source(name, **overrides)
        if precision in ("int8", "int4"):
            folder = dequantized_copy(folder, tmp_path_factory.mktemp("rounded"), precision)
        return exact, reference_logits(folder, ROWS, trust_remote_code=True)

    return compute


def dequantized_copy(source, folder, precision):
    """The checkpoint with each matrix rounded where it lies. fp32 proves those places right."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    exact = {k: v.astype(np.float32) for k, v in load_file(source / "model.safetensors").items()}
    tensors = {name: tensor.copy() for name, tensor in exact.items()}
    for name, weight in native.export(source).weights.items():
        if len(weight.shape) == 2 and not name.endswith(KEPT_IN_FLOAT):
            for rows in weight.pieces:
                values = view(exact, rows) * np.float32(rows.times)
                view(tensors, rows)[:] = rounded(name, values, precision) / rows.times
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def view(tensors, rows):
    matrix = tensors[rows.tensor][rows.place.expert] if rows.place else tensors[rows.tensor]
    matrix = matrix.T if rows.transposed else matrix
    ranges = (rows.indices, rows.columns or range(matrix.shape[1]))
    return matrix[tuple(slice(one.start, one.stop, one.step) for one in ranges)]


def rounded(name, weight, precision):
    if precision == "int8":
        codes, scales = quantize_int8(weight)
        rotated = codes.T * scales[:, None]
    else:
        rotated = quantize_blocks(weight, choose_scheme(name, weight.shape[1], "int4")).values()
    return rotate(rotated.reshape(weight.shape))


def trimmed_kl(expected, actual):
    """Without the worst tenth of the tokens, where rounding may have chosen another expert."""
    kls = np.sort(token_kls(expected, actual))
    return kls[: len(kls) * 9 // 10].mean()


def rounding_limit(reference, name, distance):
    """Rounding one factor of each product to 8 bits costs about the same, whichever it is."""
    return 2 * distance(reference(name, "fp32")[1], reference(name, "int8")[1])


def targets():
    for name in MODELS:
        gpus = ("cuda",) if name in NOT_ON_DML else ("cuda", "dml")
        # The version of transformers changes only the reference, which fp32 checks most closely.
        yield pytest.param(name, "cpu", "fp32", marks=pytest.mark.compat)
        yield from product([name], ["cpu"], CPU_PRECISIONS[1:])
        yield from product([name], gpus, ("fp16", "int4"))
    for name in NEWER:
        yield from product([name], ["cpu"], ["fp32"] if name in FP32_ONLY else CPU_PRECISIONS)


@pytest.mark.parametrize(("name", "provider", "precision"), list(targets()))
def test_every_graph_matches_pytorch(reference, tmp_path, name, provider, precision):
    source, expected = reference(name, precision if precision != "fp16" else "fp32")
    artifact = build(source, tmp_path, precision, provider)
    graphs = ModelSpec.read(artifact).graphs
    on_cpu = provider == "cpu"
    assert (ENGINE_GRAPH in graphs) == (artifact / ENGINE_GRAPH).exists() == on_cpu
    for graph in graphs:
        onnx.checker.check_model(artifact / graph, full_check=True)
    plain = onnx.load(artifact / LOGITS_GRAPH, load_external_data=False)
    assert {node.domain for node in plain.graph.node} == {""}
    assert [value.name for value in plain.graph.input] == ["input_ids", "attention_mask"]

    float_limit = EXACT if on_cpu else FP16_ACTIVATIONS
    # Padding has nothing to do with precision, and the newer models are many.
    for side in ("left", "right") if name in MODELS or precision == "fp32" else ("left",):
        assert mean_kl(expected, padded_logits(artifact, ROWS, side)) < float_limit

    distance, fused_limit = mean_kl, float_limit
    if on_cpu and precision != "fp32":
        distance = trimmed_kl if "layers.1.router" in native.export(source).weights else mean_kl
        fused_limit = rounding_limit(reference, name, distance)
    assert distance(expected, cached_logits(artifact, ROWS)) < fused_limit
    if on_cpu:
        for logits in engine_logits(artifact, ROWS):
            assert distance(expected, logits) < fused_limit


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_every_expert_counts_where_no_choice_can_flip(reference, tmp_path, precision):
    """Trimming can hide a fault in one expert. With all of them active, no token is left out."""
    all_active = partial(reference, num_experts_per_tok=8)
    source, expected = all_active("Mixtral-8x7B-v0.1", precision)
    limit = rounding_limit(all_active, "Mixtral-8x7B-v0.1", mean_kl)
    sound = build(source, tmp_path / "sound", precision)
    for logits in (cached_logits(sound, ROWS), *engine_logits(sound, ROWS)):
        assert mean_kl(expected, logits) < limit

    halve_one = with_pieces("0.experts.down", lambda p: (replace(p[0], times=0.5), *p[1:]))
    native.write_artifact(halve_one(native.export(source)), tmp_path / "faulty", precision)
    assert mean_kl(expected, cached_logits(tmp_path / "faulty", ROWS)) > limit


# The gate's tests plant the faults of the newer families.
@pytest.mark.compat
@pytest.mark.parametrize(
    ("name", "quirk"), [(name, quirk) for name in MODELS for quirk in QUIRKS.get(name, ())]
)
def test_a_removed_quirk_is_noticed(reference, tmp_path, name, quirk):
    source, expected = reference(name, "fp32")
    native.write_artifact(QUIRKS[name][quirk](native.export(source)), tmp_path, "fp32")
    assert mean_kl(expected, padded_logits(tmp_path, ROWS, "right")) > 5 * EXACT


@pytest.mark.compat
def test_phi3_small_masks_exactly_its_dummy_tokens(tmp_path):
    source = source_model(tmp_path, "Phi-3-small-8k-instruct", vocab_size=100352)
    (row,) = random_rows(5)
    (expected,) = reference_logits(source, [row], trust_remote_code=True)
    lowest = np.finfo(np.float32).min
    assert (expected == lowest).sum(axis=1).tolist() == [91] * 5
    for [actual] in engine_logits(build(source, tmp_path / "out", "fp32"), [row]):
        np.testing.assert_array_equal(actual == lowest, expected == lowest)
