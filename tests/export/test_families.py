"""Every family, precision and graph against PyTorch; and every quirk, removed, is noticed."""

import shutil
from functools import cache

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
)
from tests.support.models import CONFIGS, NEWER, build
from tests.support.quirks import QUIRKS

pytestmark = pytest.mark.compat

MODELS = [
    *sorted({path.stem for path in CONFIGS.iterdir()} - {*NEWER}),
    "Phi-3-small-128k-instruct",
]
NOT_ON_DML = {"Mistral-7B-v0.1", "Phi-3-mini-4k-instruct", "gemma-2-2b-it"} | {
    name for name in MODELS if "small" in name
}
# Both rows are past the shrunken windows, and only the second is past the RoPE switch.
ROWS = random_rows(40, 150)

# Float graphs differ from PyTorch by the order of their sums alone; others round activations too.
EXACT, FP16_ACTIVATIONS = 1e-8, 1e-4


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """(model folder, PyTorch's logits with the weights that a precision keeps)."""

    @cache
    def source(name):
        return source_model(tmp_path_factory.mktemp("source"), name)

    @cache
    def compute(name, precision):
        folder = source(name)
        if precision in ("int8", "int4"):
            folder = dequantized_copy(folder, tmp_path_factory.mktemp("rounded"), precision)
        return source(name), reference_logits(folder, ROWS, trust_remote_code=True)

    return compute


def dequantized_copy(source, folder, precision):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = {k: v.astype(np.float32) for k, v in load_file(source / "model.safetensors").items()}
    for name, weight in tensors.items():
        if weight.ndim == 1:
            continue
        if precision == "int8":
            codes, scales = quantize_int8(weight)
            rounded = codes.T * scales[:, None]
        else:
            scheme = choose_scheme(name if "layers" in name else "head", weight.shape[1], "int4")
            rounded = quantize_blocks(weight, scheme).values()
        tensors[name] = rotate(rounded.reshape(weight.shape))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def targets():
    for name in MODELS:
        yield from ((name, "cpu", precision) for precision in ("fp32", "int8", "int4"))
        for provider in ("cuda",) if name in NOT_ON_DML else ("cuda", "dml"):
            yield from ((name, provider, precision) for precision in ("fp16", "int4"))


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
    fused_limit = float_limit
    if on_cpu and precision != "fp32":
        # Rounding one factor of each product to 8 bits costs about the same, whichever it is.
        fused_limit = 2 * mean_kl(reference(name, "fp32")[1], reference(name, "int8")[1])
    for side in ("left", "right"):
        assert mean_kl(expected, padded_logits(artifact, ROWS, side)) < float_limit
    assert mean_kl(expected, cached_logits(artifact, ROWS)) < fused_limit
    if on_cpu:
        for logits in engine_logits(artifact, ROWS):
            assert mean_kl(expected, logits) < fused_limit


# The gate's tests plant the faults of the newer families.
@pytest.mark.parametrize(
    ("name", "quirk"), [(name, quirk) for name in MODELS for quirk in QUIRKS.get(name, ())]
)
def test_a_removed_quirk_is_noticed(reference, tmp_path, name, quirk):
    source, expected = reference(name, "fp32")
    native.write_artifact(QUIRKS[name][quirk](native.export(source)), tmp_path, "fp32")
    assert mean_kl(expected, padded_logits(tmp_path, ROWS, "right")) > 5 * EXACT


def test_phi3_small_masks_exactly_its_dummy_tokens(tmp_path):
    source = source_model(tmp_path, "Phi-3-small-8k-instruct", vocab_size=100352)
    (row,) = random_rows(5)
    (expected,) = reference_logits(source, [row], trust_remote_code=True)
    lowest = np.finfo(np.float32).min
    assert (expected == lowest).sum(axis=1).tolist() == [91] * 5
    for [actual] in engine_logits(build(source, tmp_path / "out", "fp32"), [row]):
        np.testing.assert_array_equal(actual == lowest, expected == lowest)
