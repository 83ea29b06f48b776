"""int8's balance: its folds are exact in every family, and it removes an outlier's error."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from onnxmill.config.recipe import resolve_recipe
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native import steps
from onnxmill.exporting.native.calibration.int8 import fit_int8
from onnxmill.exporting.native.folds import folded, head_fold, step_fold
from onnxmill.exporting.plan import read_prompts
from onnxmill.graph.steps import layer_steps
from onnxmill.progress import silent
from onnxmill.quantize.int8 import carries_for, quantize_int8
from onnxmill.quantize.rotation import rotate
from tests.export.running import engine_logits, mean_kl, padded_logits, random_rows, source_model
from tests.support.models import build, tiny_model

ROWS = random_rows(60, 120)
ALL = {"attention_norm", "qkv", "mlp_norm", "up"}
# Between them, these have every reason for or against a fold. With each, the makers that it has.
FOLDS = {
    "Qwen2.5-0.5B": ALL,  # biases, and heads that share values
    "Phi-3-small-8k-instruct": ALL - {"up"},  # layer norms, and an `up` that is clipped
    "OLMo-2-1124-7B": {"qkv", "up", "final_norm"},  # norms only after each branch
    "gpt-oss-20b": ALL - {"up"} | {"final_norm"},  # sinks, and biases in experts
    "gemma-4-E2B-it": ALL - {"qkv"},  # normed and shared values, and token inputs
    "gemma-4-26B-A4B": ALL - {"qkv"} | {"experts_norm"},  # a norm each for router and experts
    "Qwen3.5-35B-A3B": ALL | {"final_norm"},  # the delta rule, gates and a shared expert
    "LFM2-1.2B": ALL,  # convolutions
}


@pytest.mark.parametrize("name", FOLDS)
def test_any_balance_leaves_the_model_as_it_is(tmp_path, name):
    source, random = source_model(tmp_path, name), np.random.default_rng(0)
    exported = native.export(source)
    folds = [step_fold(exported, step) for step in layer_steps(exported.architecture)]
    folds = [fold for fold in (*folds, head_fold(exported.architecture)) if fold]
    assert {fold.maker.rpartition(".")[2] for fold in folds} == FOLDS[name]
    for fold in folds:
        by_row = random.lognormal(size=fold.rows.max() + 1).astype(np.float32)
        exported = folded(exported, fold, by_row[fold.rows])
    native.write_artifact(exported, tmp_path / "folded", "fp32")

    exact = padded_logits(build(source, tmp_path / "fp32", "fp32"), ROWS, "right")
    assert mean_kl(exact, padded_logits(tmp_path / "folded", ROWS, "right")) < 1e-8


def exported_at_int8(source, out):
    recipe = resolve_recipe(str(source), kv_cache="float32")
    prompts = read_prompts(recipe).calibration
    steps.quantize(recipe, native.export(source), prompts, out, out.parent / "saved", silent)
    return out


@pytest.mark.parametrize(
    ("maker", "readers"),
    [
        ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        ("mlp.up_proj", ["mlp.down_proj"]),
    ],
)
def test_loud_channels_cost_an_export_nothing(tiny_source, tiny_fp32, tmp_path, maker, readers):
    source = tiny_model(tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights[f"model.layers.0.{maker}.weight"][::32] *= 32
    for reader in readers:
        weights[f"model.layers.0.{reader}.weight"][:, ::32] /= 32
    save_file(weights, source / "model.safetensors")
    exact = padded_logits(tiny_fp32, ROWS, "right")

    def losses(artifact):
        return np.array([mean_kl(exact, logits) for logits in engine_logits(artifact, ROWS)])

    usual = losses(build(tiny_source, tmp_path / "usual", "int8"))
    assert (losses(build(source, tmp_path / "plain", "int8")) > 2 * usual).all()
    assert (losses(exported_at_int8(source, tmp_path / "balanced")) < 1.2 * usual).all()


def test_a_dead_matrix_is_balanced_too(tmp_path):
    source = tiny_model(tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    for dead in ("0.self_attn.v_proj", "0.mlp.up_proj", "1.mlp.down_proj", "1.input_layernorm"):
        weights[f"model.layers.{dead}.weight"] *= 0
    save_file(weights, source / "model.safetensors")
    exact, plain, balanced = (
        padded_logits(artifact, ROWS, "right")
        for artifact in (
            build(source, tmp_path / "fp32", "fp32"),
            build(source, tmp_path / "plain", "int8"),
            exported_at_int8(source, tmp_path / "balanced"),
        )
    )
    assert mean_kl(exact, balanced) < 1.2 * mean_kl(exact, plain)


@pytest.mark.parametrize("width", [96, 192])
def test_carried_errors_keep_out_of_what_all_inputs_share(width):
    random = np.random.default_rng(0)
    weight, x = (random.standard_normal((rows, width), np.float32) for rows in (300, 1000))
    seen, unseen = np.split(x + 5 * random.standard_normal(width, np.float32), 2)

    def error(carries):
        codes, scales = quantize_int8(weight, carries)
        return np.mean((unseen @ (rotate(codes.T * scales[:, None]) - weight).T) ** 2)

    assert error(carries_for(seen)) < error(None) / 4


def test_an_export_carries_the_errors_of_its_head_alone(tiny_source, tmp_path):
    prompts = read_prompts(resolve_recipe(str(tiny_source))).calibration
    _, encoding = fit_int8(native.export(tiny_source), prompts, tmp_path, silent)
    assert np.tril(encoding("embedding").shares, -1).any()
    assert encoding("layers.0.down") == "int8"
