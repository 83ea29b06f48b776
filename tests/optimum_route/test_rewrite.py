"""These need no optimum, so they run in every environment."""

import json
from importlib import metadata

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnxmill.config.optimum import OptimumSettings
from onnxmill.config.recipe import resolve_recipe
from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.exporting.optimum.rewrite import rewrite_to_int8
from onnxmill.exporting.optimum.steps import check_support

pytestmark = pytest.mark.compat

PRODUCTS = """
<ir_version: 8, opset_import: ["" : 18]>
products (float[B, S, 96] x, float[T, 96] flat)
    => (float[B, S, 40] plain, float[B, S, 40] tied, float[T, 40] gemm, float[T, 40] turned,
        float[T, T] scores, float[1, 96] row)
{
    [plain] plain = MatMul(x, right)
    alias = Identity(table)
    head = Transpose <perm = [1, 0]> (alias)
    [tied] tied = MatMul(x, head)
    [gemm] gemm = Gemm <alpha = 2.0, beta = 3.0> (flat, right, bias)
    [turned] turned = Gemm <transB = 1> (flat, table)
    [scores] scores = Gemm <transB = 1> (flat, flat)
    first = Constant <value_ints = [0]> ()
    [lookup] row = Gather(table, first)
}
"""
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: RANDOM.standard_normal(shape, np.float32)
    for name, shape in {"right": (96, 40), "table": (40, 96), "bias": (40,)}.items()
}
X = RANDOM.standard_normal((2, 3, 96), np.float32)


def products():
    proto = onnx.parser.parse_model(PRODUCTS)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in WEIGHTS.items())
    return ir.from_proto(proto)


def errors_after(settings):
    """The relative error of each output."""

    def run(model):
        proto = ir.to_proto(model)
        onnx.checker.check_model(proto, full_check=True)
        options = ort.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = ort.InferenceSession(proto.SerializeToString(), options)
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, {"x": X, "flat": X[0]}), strict=True))

    model = products()
    rewrite_to_int8(model, settings)
    exact, rounded = run(products()), run(model)
    assert {n: y.shape for n, y in rounded.items()} == {n: y.shape for n, y in exact.items()}
    return {n: np.linalg.norm(rounded[n] - y) / np.linalg.norm(y) for n, y in exact.items()}


def test_every_form_of_weight_product_is_rewritten_and_nothing_else():
    errors = errors_after(OptimumSettings())
    assert errors.pop("scores") == errors.pop("row") == 0
    assert all(0.001 < error < 0.015 for error in errors.values())


def test_the_fp32_matrix_goes_unless_a_lookup_still_needs_it():
    model = products()
    rewrite_to_int8(model, OptimumSettings())
    assert model.graph.initializers.keys() & WEIGHTS.keys() == {"table", "bias"}


def test_excluded_nodes_stay_exact():
    errors = errors_after(OptimumSettings(exclude_nodes=["t*"]))
    assert {name for name, error in errors.items() if error > 1e-6} == {"plain", "gemm"}


@pytest.mark.parametrize(
    ("pattern", "complaint"), [("plian", "matches no node.*plain, tied"), ("*", "--precision fp32")]
)
def test_a_pointless_exclusion_is_refused(pattern, complaint):
    with pytest.raises(BadInputError, match=complaint):
        rewrite_to_int8(products(), OptimumSettings(exclude_nodes=[pattern]))


@pytest.mark.parametrize(
    ("config", "precision", "provider", "complaint"),
    [
        ({}, "int4", "cpu", "fp32 and int8 for cpu"),
        ({}, "fp32", "cuda", "fp32 and int8 for cpu"),
        ({"quantization_config": {"quant_method": "awq"}}, "int8", "cpu", "quantized already"),
        ({"is_encoder_decoder": True}, "int8", "cpu", "decoder-only"),
    ],
)
def test_what_the_route_cannot_build_is_refused(tmp_path, config, precision, provider, complaint):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **config}))
    target = {"precision": precision, "provider": provider}
    recipe = resolve_recipe("team/bot", exporter="optimum").model_copy(update=target)
    with pytest.raises(UnsupportedModelError, match=complaint):
        check_support(recipe, tmp_path, has_tokenizer=False)


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(BadInputError, match=r"pip install 'onnxmill\[optimum\]'"):
        check_support(resolve_recipe("team/bot", exporter="optimum"), tmp_path, has_tokenizer=False)
