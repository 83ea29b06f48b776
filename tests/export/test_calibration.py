"""Calibrated int4 on tiny random models: accuracy, resuming, the size budget and the text."""

import json
import re
import shutil
from dataclasses import replace
from datetime import datetime

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import onnxmill
from onnxmill.artifact import ENGINE_GRAPH, WEIGHTS, ModelSpec
from onnxmill.config.calibration import CalibrationSettings
from onnxmill.config.recipe import resolve_recipe
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.engine.tokens import tokenizer
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.exporting import room
from onnxmill.exporting.builds import held_build
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native import steps
from onnxmill.exporting.native.calibration import int4, workbench
from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.fitting import fit_head, fit_step
from onnxmill.exporting.native.calibration.int4 import Int4Build
from onnxmill.exporting.native.calibration.sensitivity import capped_mean, measure_losses
from onnxmill.exporting.native.calibration.text import starting_prompts, write_text
from onnxmill.exporting.native.schemes import finer_schemes
from onnxmill.exporting.plan import read_prompts
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.families.weights import weight_shapes
from onnxmill.gate.prompts import shipped_prompts
from onnxmill.graph.read_back import read_back
from onnxmill.graph.steps import LayerStep, layer_steps
from onnxmill.kernels.weights import read_tensor
from onnxmill.progress import silent
from onnxmill.quantize.blocks import BlockScheme, quantize_blocks
from onnxmill.system.resources import parse_size
from tests.export.running import (
    cached_logits,
    engine_logits,
    matrix_of,
    mean_kl,
    padded_logits,
    random_rows,
    source_model,
)
from tests.support.missing_library import without_library
from tests.support.models import build, tiny_model
from tests.support.tiny_configs import CONFIGS

ROWS = random_rows(40, 150, 200, 250)
FAMILIES = [
    "SmolLM2-135M-Instruct",
    "Phi-3-small-8k-instruct",
    "Phi-4-mini-instruct",
    "gemma-7b",
    "gemma-2-2b-it",
    "Qwen2.5-0.5B",
    "Qwen3-4B",
    "Mistral-7B-v0.1",
]
# Between them, these have every other kind of step and of mixer.
NEWER_KINDS = [
    "gpt-oss-20b",
    "gemma-4-E2B-it",
    "gemma-4-26B-A4B",
    "Qwen3.5-35B-A3B",
    "LFM2-1.2B",
]


@pytest.fixture(autouse=True)
def no_child_process(monkeypatch):
    """The flow's tests cover the child, which takes seconds to start."""
    monkeypatch.setattr(int4, "run_isolated", lambda call, *args, **kwargs: call(*args, **kwargs))


def plan(source, provider="cpu", method="gptq", max_size=None, **settings):
    settings = CalibrationSettings(**{"tokens": 2048} | settings)
    prompts = starting_prompts(settings, [])
    return Int4Build(native.export(source), provider, method, settings, prompts, max_size)


def made(chosen, folder, progress=silent):
    chosen.write(folder / "artifact", folder / "checkpoints", progress)
    return folder / "artifact"


def with_random_text(folder):
    """Spares `made` the writing of the shortest text."""
    Checkpoints(folder / "checkpoints").remembered("text", lambda: random_rows(1024)[0])
    return folder


def size_of(artifact):
    return sum(file.stat().st_size for file in artifact.rglob("*"))


@pytest.mark.parametrize("name", FAMILIES)
def test_calibration_beats_plain_rounding_and_all_graphs_agree(tmp_path, name):
    source = source_model(tmp_path / "source", name)
    exact = padded_logits(build(source, tmp_path / "fp32", "fp32"), ROWS, "right")
    plain = padded_logits(build(source, tmp_path / "rtn", "int4"), ROWS, "right")
    artifact = made(plan(source), tmp_path)
    calibrated = padded_logits(artifact, ROWS, "left")

    loss = mean_kl(exact, calibrated)
    assert loss < 0.85 * mean_kl(exact, plain)
    # These also round their activations, to 16 times as many levels as the weights have.
    for logits in (*engine_logits(artifact, ROWS), cached_logits(artifact, ROWS)):
        assert mean_kl(calibrated, logits) < loss / 10
    for graph in ModelSpec.read(artifact).graphs:
        onnx.checker.check_model(artifact / graph, full_check=True)


@pytest.mark.parametrize("name", ["gemma-4-E2B-it", "gemma-4-26B-A4B"])
def test_newer_kinds_of_layers_are_calibrated_and_resumed(tmp_path, name):
    def stop_before_the_last_layer(activity, done, total):
        if activity.startswith("Calibrating") and done == total - 1:
            raise KeyboardInterrupt

    source = tiny_model(tmp_path / "source", name)
    exact = padded_logits(build(source, tmp_path / "fp32", "fp32"), ROWS, "right")
    plain = padded_logits(build(source, tmp_path / "rtn", "int4"), ROWS, "right")
    with pytest.raises(KeyboardInterrupt):
        made(plan(source, tokens=1), with_random_text(tmp_path), stop_before_the_last_layer)
    calibrated = padded_logits(made(plan(source, tokens=1), tmp_path), ROWS, "left")
    assert mean_kl(exact, calibrated) < 0.85 * mean_kl(exact, plain)


@pytest.mark.parametrize("name", NEWER_KINDS)
def test_the_pieces_make_up_the_whole_model(tmp_path, name, monkeypatch):
    monkeypatch.setattr(workbench, "choose_scheme", lambda *_: "fp32")  # for the token tables
    source, row = tiny_model(tmp_path / "source", name), ROWS[0]
    exported = native.export(source)
    with workbench.open_workbench(exported, tmp_path) as bench:
        batches = bench.embed(np.array([row]))
        for step in layer_steps(exported.architecture):
            bench.advance(step, batches)
        [pieced] = bench.logits(batches)
    [whole] = padded_logits(build(source, tmp_path / "fp32", "fp32"), [row], "right")
    np.testing.assert_allclose(pieced, whole, atol=1e-3)


def test_an_attention_sinks_drift_does_not_spoil_a_matrix_for_other_tokens(tiny_source, tmp_path):
    exported, step = native.export(tiny_source), LayerStep(0, "attention_out")
    [name], random = step.matrices, np.random.default_rng(0)
    weight = exported.weights[name].read()
    hidden, x = (random.standard_normal((2048, width), np.float32) for width in weight.shape)
    hidden *= (x @ weight.T).std()

    def error(sink_size):
        """One token in 512 is the sink, and the earlier layers have left it 5% too large."""
        exact = hidden.copy()
        exact[::512] *= sink_size
        ours = exact.copy()
        ours[::512] *= 1.05
        streams = ([workbench.Batch(one, x, {})] for one in (ours, exact))
        schemes = int4.layer_schemes(exported)
        with workbench.open_workbench(exported, tmp_path) as bench:
            rounded = fit_step(exported, bench, step, schemes, Checkpoints(tmp_path), *streams)
        return np.linalg.norm(matrix_of(rounded[name]) - weight)

    assert error(sink_size=600) < 1.05 * error(sink_size=1)


def test_a_few_tokens_with_a_large_drift_do_not_spoil_a_matrix(tiny_source, tmp_path):
    exported, step = native.export(tiny_source), LayerStep(0, "attention_out")
    [name], random = step.matrices, np.random.default_rng(0)
    weight = exported.weights[name].read()
    drift, x = (random.standard_normal((1024, width), np.float32) for width in weight.shape)
    drift *= 0.1 * (x @ weight.T).std()

    def error(times):
        hidden = np.ones_like(drift)
        hidden[::50] += times * drift[::50]
        streams = ([workbench.Batch(one, x, {})] for one in (hidden + drift, np.ones_like(drift)))
        schemes = int4.layer_schemes(exported)
        with workbench.open_workbench(exported, tmp_path) as bench:
            rounded = fit_step(exported, bench, step, schemes, Checkpoints(tmp_path), *streams)
        return np.linalg.norm(matrix_of(rounded[name]) - weight)

    assert error(times=100) < 1.05 * error(times=0)


@pytest.mark.parametrize(
    ("name", "finer"),
    [
        (
            "SmolLM2-135M-Instruct",
            {"0.down": 4, "27.down": 4, "28.down": 4, "29.up": 8, "29.down": 8},
        ),
        ("granite-3.1-1b-a400m-instruct", {}),
    ],
)
def test_a_dense_model_gets_finer_schemes_at_its_ends(tmp_path, name, finer):
    shutil.copy(CONFIGS / f"{name}.json", tmp_path / "config.json")
    architecture, layout = describe(Config.read(tmp_path))
    assert finer_schemes(architecture, weight_shapes(architecture, layout)) == {
        f"layers.{matrix}": (bits, 16 if bits == 4 else 64) for matrix, bits in finer.items()
    }


def test_finer_schemes_reach_the_artifact(tiny_source, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxmill.exporting.native.schemes._FEWEST_LAYERS_FOR_FINER", 2)
    artifact = made(plan(tiny_source, tokens=1), with_random_text(tmp_path))
    _, index = read_back(artifact, ModelSpec.read(artifact))
    wide = {name for name, matrix in index.matrices.items() if matrix.bits == 8}
    assert wide == {"embedding", "layers.1.up", "layers.1.down"}
    assert index.matrices["layers.0.down"].block_size == 16


def test_the_head_is_rounded_for_what_it_multiplies(tiny_source, tmp_path):
    exported, random = native.export(tiny_source), np.random.default_rng(0)
    table, saved = exported.weights["embedding"].read(), Checkpoints(tmp_path)
    x = random.standard_normal((1000, table.shape[1]), np.float32)
    seen, unseen = np.split(x + 5 * x[0], 2)
    saved.save_streams(2, [workbench.Batch(seen, seen, {})] * 2)
    fitted = fit_head(exported, saved)
    plain = fitted._replace(blocks=quantize_blocks(table, BlockScheme(8, 32)))

    def error(rounded):
        return np.mean((unseen @ (matrix_of(rounded) - table).T) ** 2)

    assert error(fitted) < error(plain) / 3


def test_a_budgets_head_is_the_fitted_one(tiny_source, tmp_path):
    chosen = plan(tiny_source, tokens=1, max_size=10**9)
    artifact = made(chosen, with_random_text(tmp_path))
    _, index = read_back(artifact, ModelSpec.read(artifact))
    stored = read_tensor(artifact / WEIGHTS, index.matrices["embedding"].codes)
    fitted = fit_head(chosen.exported, Checkpoints(tmp_path / "checkpoints"))
    np.testing.assert_array_equal(stored, fitted.blocks.codes)


def test_a_step_rounds_keys_for_what_the_queries_bias_makes_of_them(tmp_path):
    source, step = tiny_model(tmp_path / "source", "Qwen2.5-0.5B"), LayerStep(0, "qkv")
    weights = load_file(source / "model.safetensors")
    bias = weights["model.layers.0.self_attn.q_proj.bias"]
    mixer = native.export(source).architecture.attentions[0]
    # All queries point one way, among the dimensions that RoPE hardly turns.
    way = (np.arange(mixer.head_size) % (mixer.head_size // 2) >= mixer.head_size // 4).astype("f")
    bias[:] = 100 * np.tile(way, mixer.heads)
    save_file(weights, source / "model.safetensors")
    exported, [name] = native.export(source), step.matrices
    weight = exported.weights[name].read()
    x = np.random.default_rng(0).standard_normal((1024, weight.shape[1]), np.float32)
    batches, schemes = [workbench.Batch(x, x, {})], int4.layer_schemes(exported)
    rounded = fit_step(exported, None, step, schemes, Checkpoints(tmp_path), batches, batches)
    _, keys, values = np.split(matrix_of(rounded[name]) - weight, np.cumsum(mixer.qkv_sizes[:2]))

    def share_along_queries(errors):
        by_head = errors.reshape(mixer.kv_heads, mixer.head_size, -1)
        return np.square(way @ by_head).sum() / np.square(errors).sum()

    assert share_along_queries(keys) < share_along_queries(values) / 2


def test_a_few_loud_tokens_do_not_decide_a_fit(tiny_source, tmp_path):
    exported, step = native.export(tiny_source), LayerStep(0, "down")
    [name], random = step.matrices, np.random.default_rng(0)
    weight, schemes = exported.weights[name].read(), int4.layer_schemes(exported)
    width = weight.shape[1]
    mixing = random.standard_normal((width // 8, width), np.float32)
    usual = random.standard_normal((2048, width // 8), np.float32) @ mixing

    def error(loudness):
        loud = loudness * usual.std() * random.standard_normal((64, width), np.float32)
        batches = [workbench.Batch(None, np.concatenate([usual, loud]), {})]
        rounded = fit_step(exported, None, step, schemes, Checkpoints(tmp_path), batches)[name]
        return np.mean(np.square(usual @ (matrix_of(rounded) - weight).T))

    assert error(4) < 1.5 * error(0)


def test_a_gpu_artifact_is_calibrated_too(tiny_source, tiny_fp32, tmp_path):
    exact = padded_logits(tiny_fp32, ROWS, "right")
    plain = cached_logits(build(tiny_source, tmp_path / "rtn", "int4", "cuda"), ROWS)
    calibrated = cached_logits(made(plan(tiny_source, "cuda"), tmp_path), ROWS)
    assert mean_kl(exact, calibrated) < 0.85 * mean_kl(exact, plain)


def test_an_interrupted_run_resumes_and_only_the_seed_changes_the_weights(tiny_source, tmp_path):
    def stop_after_a_layer(activity, done, total):
        if activity.startswith("Calibrating") and done == 1:
            raise KeyboardInterrupt

    chosen, seen = plan(tiny_source), []
    with pytest.raises(KeyboardInterrupt), held_build(tmp_path, "a") as held, held.writing() as out:
        chosen.write(out, held.checkpoints, stop_after_a_layer)
    with held_build(tmp_path, "a") as held, held.writing() as out:
        chosen.write(out, held.checkpoints, lambda *update: seen.append(update))

    assert seen[:2] == [("Calibrating layers", 1, 2), ("Calibrating layers", 2, 2)]
    assert not held.checkpoints.exists()
    resumed = (held.artifact / WEIGHTS).read_bytes()
    assert resumed == (made(chosen, tmp_path / "whole") / WEIGHTS).read_bytes()
    assert resumed != (made(plan(tiny_source, seed=1), tmp_path / "other") / WEIGHTS).read_bytes()


@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_an_interrupted_measure_of_sensitivity_resumes(tmp_path, method):
    def stop_after_two_layers(activity, done, total):
        if activity == "Measuring sensitivity" and done >= 2:
            raise KeyboardInterrupt

    source = tiny_model(tmp_path / "source", num_hidden_layers=5)  # It stops within a span.
    chosen, seen = plan(source, method=method, tokens=1), []
    chosen = replace(chosen, max_size=smallest_size(chosen) + 30_000)
    with pytest.raises(KeyboardInterrupt):
        made(chosen, with_random_text(tmp_path), stop_after_two_layers)
    resumed = made(chosen, tmp_path, lambda *update: seen.append(update))
    whole = made(chosen, with_random_text(tmp_path / "whole"))

    assert seen[0][0] == "Measuring sensitivity" and seen[0][1] >= 2
    ours, theirs = (Checkpoints(one.with_name("checkpoints")) for one in (resumed, whole))
    assert ours.remembered("losses", dict) == theirs.remembered("losses", dict) != {}
    assert (resumed / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes()


def test_calibration_is_as_good_without_the_kernel_library(
    tiny_source, tiny_fp32, tmp_path, caplog
):
    with without_library():
        stock = made(plan(tiny_source), tmp_path / "stock")
    assert "stock operators" not in caplog.text
    exact, artifacts = (
        padded_logits(tiny_fp32, ROWS, "right"),
        (stock, made(plan(tiny_source), tmp_path)),
    )
    without, usual = (mean_kl(exact, padded_logits(one, ROWS, "right")) for one in artifacts)
    assert without == pytest.approx(usual, rel=0.2)


def smallest_size(chosen):
    with pytest.raises(BadInputError, match="smallest possible") as refusal:
        replace(chosen, max_size=1000).check()
    return parse_size(re.search(r"is (\S+MB)", str(refusal.value))[1])


@pytest.mark.parametrize("method", ["gptq", "rtn"])
def test_a_budget_is_kept_and_more_of_it_buys_accuracy(tmp_path, method):
    source = tiny_model(tmp_path / "source", hidden_size=192, intermediate_size=512)
    exact = padded_logits(build(source, tmp_path / "fp32", "fp32"), ROWS, "right")
    chosen = plan(source, method=method)
    least, losses = smallest_size(chosen), []
    for size in (least, least + 200_000):
        artifact = made(replace(chosen, max_size=size), tmp_path / str(size))
        assert size - 60_000 < size_of(artifact) <= size
        losses.append(mean_kl(exact, padded_logits(artifact, ROWS, "right")))
    assert losses[1] < 0.7 * losses[0]


def test_a_budget_covers_experts_and_the_matrices_that_stay_in_float(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
    source = tiny_model(tmp_path / "source", "Qwen3.5-35B-A3B", **layers, **experts)
    exact = padded_logits(build(source, tmp_path / "fp32", "fp32"), ROWS, "right")
    chosen = plan(source, tokens=1)
    size = smallest_size(chosen) + 100_000
    artifact = made(replace(chosen, max_size=size), with_random_text(tmp_path))
    assert size - 60_000 < size_of(artifact) <= size
    plain = padded_logits(build(source, tmp_path / "rtn", "int4"), ROWS, "right")
    budgeted = padded_logits(artifact, ROWS, "right")
    assert mean_kl(exact, budgeted) < 0.5 * mean_kl(exact, plain)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("SmolLM2-135M-Instruct", 2), ("SmolLM2-135M-Instruct", 5), ("gemma-2-2b-it", 2)],
)
def test_each_loss_is_near_the_kl_of_rounding_that_matrix_alone(tmp_path, name, layers):
    exported = native.export(tiny_model(tmp_path / "source", name, num_hidden_layers=layers))
    rows, schemes = np.array(random_rows(*[128] * 8)), int4.layer_schemes(exported)
    with workbench.open_workbench(exported, tmp_path) as bench:

        def logits(rounded):
            batches = bench.embed(rows)
            for step in layer_steps(exported.architecture):
                bench.advance(step, batches, rounded)
            return list(bench.logits(batches))

        saved, exact = Checkpoints(tmp_path / "saved"), logits({})
        losses = measure_losses(exported, bench, rows, schemes, "rtn", saved, silent)
        alone = {name: mean_kl(exact, logits({name: schemes[name]})) for name in schemes}

    assert max(alone.values()) > 4 * min(alone.values())
    assert losses == pytest.approx(alone, rel=0.4)


def test_an_early_loss_counts_less_if_calibration_will_mend_it(tiny_source, tmp_path, monkeypatch):
    exported, rows = native.export(tiny_source), np.array(random_rows(*[128] * 4))

    def losses(folder):
        schemes, saved = int4.layer_schemes(exported), Checkpoints(tmp_path / folder)
        with workbench.open_workbench(exported, tmp_path) as bench:
            found = measure_losses(exported, bench, rows, schemes, "gptq", saved, silent)
        return found["layers.0.down"], found["layers.1.down"]

    early, late = losses("mended")
    monkeypatch.setattr("onnxmill.exporting.native.calibration.sensitivity._MENDED", 0)
    assert losses("alone") == pytest.approx((early / 0.8, late))


def test_one_wild_token_does_not_decide_a_loss():
    usual = np.random.default_rng(0).exponential(0.003, 255)
    assert capped_mean(np.append(usual, 1.4)) == pytest.approx(usual.mean(), rel=0.15)


def test_no_bytes_go_to_a_layer_that_changes_nothing(tmp_path):
    source = tiny_model(tmp_path / "source", hidden_size=192, intermediate_size=512)
    weights = load_file(source / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 0
    save_file(weights, source / "model.safetensors")
    artifact = made(plan(source, max_size=10**9), tmp_path)

    nodes = onnx.load(artifact / ENGINE_GRAPH, load_external_data=False).graph.node
    narrow = {
        node.input[1]
        for node in nodes
        if any(attribute.name == "bits" and attribute.i == 4 for attribute in node.attribute)
    }
    assert narrow == {"layers.0.gate", "layers.0.up", "layers.0.down"}


def test_the_text_has_twice_as_many_tokens_as_the_widest_input(tmp_path):
    source = tiny_model(tmp_path / "source", intermediate_size=800, num_hidden_layers=1)
    made(plan(source, tokens=1), tmp_path)
    text = json.loads(np.load(tmp_path / "checkpoints/text.npz")["json"].tobytes())
    assert len(text) >= 1600


def test_the_text_starts_from_the_users_prompts_less_the_gates(tiny_int8, tmp_path):
    lines = [f"Question {number}" for number in range(6)]
    (tmp_path / "all.txt").write_text("\n".join(lines))
    recipe = tmp_path / "mine.yaml"
    keys = "source: a/b\nprecision: int4\ncalibration: {prompts: all.txt}\n"
    recipe.write_text(keys + "gate: {prompts: all.txt, prompt_count: 3}")
    prompts = read_prompts(resolve_recipe(str(recipe))).calibration
    text = onnxmill.load(tiny_int8).tokenizer.decode(
        write_text(tiny_int8, prompts, 2000, 0, silent)
    )
    assert [line in text for line in lines] == [False, True] * 3

    recipe.write_text(keys + "gate: {prompts: all.txt}")
    with pytest.raises(BadInputError, match="no prompt besides those that the gate scores"):
        read_prompts(resolve_recipe(str(recipe)))


def prompt_file(path, *bodies):
    path.write_text("".join(json.dumps({"body": body}) + "\n" for body in bodies))
    return str(path)


def test_the_text_strays_from_our_prompts_but_not_from_the_users(
    tiny_source, tmp_path, monkeypatch
):
    def starts(folder, **settings):
        seen, run = [], Model.run

        def watched(model, requests, **options):
            requests = list(requests)
            seen.extend(request.prompts[0] for _, request in requests)
            return run(model, requests, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Model, "run", watched)
            made(plan(tiny_source, tokens=1024, **settings), folder)
        return seen

    own = prompt_file(tmp_path / "own.jsonl", {"prompt": [5, 6, 7]})
    assert set(starts(tmp_path / "own", prompts=own)) == {(5, 6, 7)}
    ours, words = starts(tmp_path / "ours"), tokenizer.Tokenizer(tmp_path / "ours/artifact")
    strays = [start for number, start in enumerate(ours) if number % 3]
    assert words.decode(ours[0]).startswith("Margaret")
    assert len(set(strays)) == len(strays) > 4
    assert all(len(start) == 2 and words.special_ids.isdisjoint(start) for start in strays)


def test_no_form_of_a_scored_prompt_is_calibrated_on(tmp_path):
    scored = prompt_file(tmp_path / "gate.jsonl", {"prompt": ["Where is it?", "Other"]})
    own = prompt_file(
        tmp_path / "own.jsonl",
        {"prompt": ["Where  is it?\n", "First", "Second"]},
        shipped_prompts()[-1].request.body(),
    )
    keys = {"precision": "int4", "gate": {"prompts": scored}, "calibration": {"prompts": own}}
    prompts = read_prompts(resolve_recipe("a/b", **keys)).calibration
    assert sorted(prompt.prompts for prompt in prompts) == [("First",), ("Second",)]


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        ([], "calibration.prompts.*no prompts"),
        ([{"prompt": "Fine"}, {"prompt": 7}], "calibration.prompts: own.jsonl, line 2"),
        ([{"prompt": [[5, 6], [7, 320]]}], "calibration.prompts has token id 320"),
    ],
)
def test_a_bad_prompt_file_is_refused_before_the_work(tiny_source, tmp_path, bodies, message):
    with pytest.raises(BadInputError, match=message):
        plan(tiny_source, prompts=prompt_file(tmp_path / "own.jsonl", *bodies)).check()


def test_a_long_prompt_keeps_its_question(tiny_int8):
    turns = [("system", "Rules. " * 500), ("user", "Where is it?")]
    chat = parse_request({"messages": [{"role": role, "content": text} for role, text in turns]})
    ids = write_text(tiny_int8, [chat], 1024, 0, silent)
    text = tokenizer.Tokenizer(tiny_int8).decode(ids, skip_special_tokens=False)
    assert text.startswith("<|im_start|>system")
    assert text.endswith("Where is it?<|im_end|>\n<|im_start|>assistant\n")


def set_chat_template(folder, template):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": template}))


def test_the_text_does_not_depend_on_the_day(tiny_int8, tmp_path):
    artifact = shutil.copytree(tiny_int8, tmp_path / "dated")
    set_chat_template(artifact, "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}")
    ids = write_text(artifact, [parse_request("Hello")], 16, 0, silent)
    assert datetime.fromisoformat(tokenizer.Tokenizer(artifact).decode(ids)[:10]).year == 2025


def test_a_base_model_with_a_tiny_context_and_dead_matrices(tmp_path):
    source = tiny_model(tmp_path / "source", max_position_embeddings=16)
    set_chat_template(source, None)
    weights = load_file(source / "model.safetensors")
    for dead in ("0.self_attn.v_proj", "0.mlp.gate_proj", "0.mlp.up_proj"):
        weights[f"model.layers.{dead}.weight"] *= 0
    save_file(weights, source / "model.safetensors")
    rows = random_rows(15, 16)
    exact = padded_logits(build(source, tmp_path / "fp32", "fp32"), rows, "right")
    plain = padded_logits(build(source, tmp_path / "rtn", "int4"), rows, "right")
    artifact = made(plan(source, max_size=10**9, tokens=1), tmp_path)
    assert mean_kl(exact, padded_logits(artifact, rows, "right")) < mean_kl(exact, plain)


def test_a_damaged_checkpoint_names_the_remedy(tiny_source, tmp_path):
    chosen = plan(tiny_source, tokens=1)
    made(chosen, tmp_path)
    saved = tmp_path / "checkpoints/layers.0.down.npz"
    for damage in (lambda: saved.write_bytes(saved.read_bytes()[:-50]), saved.unlink):
        damage()
        with pytest.raises(OnnxmillError, match=r"down.npz is missing or damaged.*--force"):
            made(chosen, tmp_path)


def test_the_shipped_prompts_are_not_the_gates():
    ours = starting_prompts(CalibrationSettings(), [])
    assert starting_prompts(CalibrationSettings(), [p.request for p in shipped_prompts()]) == ours


def test_a_size_implies_int4_and_a_tag_of_its_own():
    recipe = resolve_recipe("smollm2-135m", max_size="100MB")
    assert (recipe.precision, recipe.tag) == ("int4", "int4")
    with pytest.raises(BadInputError, match="max_size is for int4"):
        resolve_recipe("smollm2-135m", max_size="100MB", precision="int8")
    with pytest.raises(BadInputError, match="not a size"):
        resolve_recipe("smollm2-135m", max_size="small")


def test_an_int4_option_is_never_dropped_in_silence(tmp_path):
    with pytest.raises(BadInputError, match="method is for int4"):
        resolve_recipe("smollm2-135m", method="rtn")
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("source: a/b\nprecision: int8\n")
    assert resolve_recipe(str(recipe), max_size="100MB").precision == "int4"


def test_too_little_memory_is_found_before_the_download(tmp_path, monkeypatch):
    shutil.copy(CONFIGS / "Qwen3-4B.json", tmp_path / "config.json")
    monkeypatch.setattr(room, "available_memory", lambda: 5 * 10**9)
    monkeypatch.setattr(room, "require_disk", lambda *_: None)

    def check(**keys):
        steps.check_room(resolve_recipe("team/bot", precision="int4", **keys), tmp_path, tmp_path)

    with pytest.raises(OnnxmillError, match=r"Calibration needs .* --method rtn"):
        check()
    with pytest.raises(OnnxmillError, match="--method rtn with no --max-size"):
        check(method="rtn", max_size="3GB")
    check(method="rtn")
