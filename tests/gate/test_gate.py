"""The whole gate on tiny models: sound artifacts pass, and each planted fault is refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnxmill.artifact import ENGINE_GRAPH, GENAI_GRAPH, LOGITS_GRAPH, WEIGHTS
from onnxmill.config.gate import GateSettings
from onnxmill.engine.runners import fused
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import BadInputError
from onnxmill.gate import validation as gate
from onnxmill.gate.figures import OUR_KERNELS, worst_layers
from onnxmill.gate.prompts import filler
from onnxmill.gate.reference import reference_logits
from onnxmill.gate.reference.scoring import run_reference
from onnxmill.system.isolation import run_isolated
from tests.gate.editing import edit_tensor
from tests.support import models
from tests.support.missing_library import without_library
from tests.support.models import tiny_model
from tests.support.remote_model import patched_remote_model

GRAPHS = {ENGINE_GRAPH, OUR_KERNELS, GENAI_GRAPH, LOGITS_GRAPH}
QUICK = {"prompt_count": 4, "positions": 64}


@pytest.fixture
def judge(tmp_path, in_process):
    def validate(artifact, source, trust=False, **settings):
        settings = GateSettings(**QUICK | settings)
        return gate.validate(artifact, source, settings, tmp_path / "work", trust_remote_code=trust)

    return validate


@pytest.fixture
def build(tmp_path):
    def write(source, precision="fp32", provider="cpu"):
        return models.build(source, tmp_path / "artifact", precision, provider)

    return write


@pytest.fixture
def artifact(tiny_fp32, tmp_path):
    return shutil.copytree(tiny_fp32, tmp_path / "artifact")


@pytest.fixture
def source(tiny_source, tmp_path):
    return shutil.copytree(tiny_source, tmp_path / "source")


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def edit_graph(file, change):
    model = onnx.load(file, load_external_data=False)
    change(model.graph)
    file.write_bytes(model.SerializeToString())


def blamed(report):
    assert not report.passed
    return {graph for graph in GRAPHS if any(r.startswith(graph) for r in report.reasons)}


def assert_every_layer_is_right(report, within=1e-4):
    names = [layer.name for layer in report.layers]
    assert (names[:2], names[-1]) == (["embedding", "layer 0"], "head"), report.notes
    assert worst_layers(report.layers)[0].severity < within


def test_a_sound_artifact_passes_the_default_gate(tiny_fp32, tiny_source, tmp_path):
    activities = set()
    report = gate.validate(
        tiny_fp32,
        tiny_source,
        GateSettings(),
        tmp_path,
        progress=lambda what, *_: activities.add(what),
    )

    assert (report.reasons, report.loosened, report.run_on_target) == ([], [], True)
    assert (report.figures.prompts, report.figures.positions) == (32, 2048)
    assert set(report.graphs) == GRAPHS
    assert [figures.positions for figures in report.kernels.values()] == [2048, 2048]
    assert len(report.kinds) == 5
    assert_every_layer_is_right(report)
    assert report.endings.answers == 32
    assert report.sizes[WEIGHTS] == (tiny_fp32 / WEIGHTS).stat().st_size

    text = filler(Tokenizer(tiny_fp32), 512)
    [logits] = reference_logits(tiny_source, [text])
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    expected = np.exp(-np.log(chances[range(511), text[1:]]).mean())
    assert report.perplexity.artifact == pytest.approx(expected, rel=1e-4)
    assert report.perplexity.ratio == pytest.approx(1, abs=1e-4)
    assert "Running PyTorch" in activities
    assert list(tmp_path.iterdir()) == []


def swap_heads(folder):
    heads = json.loads((folder / "config.json").read_text())["num_attention_heads"]
    order = [1, 0, *range(2, heads)]
    name = "model.layers.1.self_attn.q_proj.weight"
    edit_tensor(folder, name, lambda weight: weight.unflatten(0, (heads, -1))[order].flatten(0, 1))


def change_rope_base(folder):
    edit_json(folder / "config.json", lambda config: config.update(rope_theta=10_000))


def damage_layer(folder):
    edit_tensor(folder, "model.layers.1.mlp.down_proj.weight", lambda weight: weight.roll(1, 1))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("fault", [swap_heads, change_rope_base, damage_layer])
def test_wrong_mathematics_is_refused(judge, build, source, tiny_source, fault, precision):
    fault(source)
    report = judge(build(source, precision), tiny_source)

    assert blamed(report) == GRAPHS
    assert report.figures.mean_kl > 2 * report.limits.max_kl
    assert "suspect a fault" in report.summary()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    ("tensor", "part"),
    [
        ("model.embed_tokens", "embedding"),
        ("model.layers.0.self_attn.o_proj", "layer 0"),
        ("model.layers.2.mlp.down_proj", "layer 2"),
        ("lm_head", "head"),
    ],
)
def test_only_the_damaged_part_is_blamed(judge, build, tmp_path, tensor, part, precision):
    source = tiny_model(tmp_path / "source", num_hidden_layers=4, tie_word_embeddings=False)
    damaged = shutil.copytree(source, tmp_path / "damaged")
    edit_tensor(damaged, f"{tensor}.weight", lambda weight: weight.roll(1, 1))

    report = judge(build(damaged, precision), source)

    assert [layer.name for layer in report.layers if layer.severity > 0.05] == [part]
    assert f"by their own error, are {part} (" in report.summary()


@pytest.mark.parametrize("name", ["gemma-2-2b-it", "Qwen3-4B", "Qwen2.5-7B", "Phi-4-mini-instruct"])
def test_layers_line_up_with_pytorchs(judge, build, tmp_path, name):
    source = tiny_model(tmp_path / "source", name)
    assert_every_layer_is_right(judge(build(source), source))


def test_a_layer_that_gives_nan_is_named(judge, build, source, tiny_source):
    artifact = build(source)
    graph = onnx.load(artifact / GENAI_GRAPH, load_external_data=False).graph
    tensor = next(t for t in graph.initializer if t.name.startswith("layers.0.down"))
    with (artifact / WEIGHTS).open("r+b") as weights:
        weights.seek(onnx.external_data_helper.ExternalDataInfo(tensor).offset)
        weights.write(b"\xff" * 4)

    report = judge(artifact, tiny_source)

    assert [layer.name for layer in report.layers if layer.error is None] == ["layer 0"]
    assert "are layer 0 (NaN or infinite)" in report.summary()


def test_int8_passes_and_a_tighter_limit_refuses_it(judge, tiny_int8, tiny_source):
    assert judge(tiny_int8, tiny_source).reasons == []
    assert "gate.max_kl = 1e-06" in judge(tiny_int8, tiny_source, max_kl=1e-6).summary()


def test_nan_logits_are_refused(artifact, tiny_source, tmp_path):
    size = (artifact / WEIGHTS).stat().st_size
    (artifact / WEIGHTS).write_bytes(b"\xff" * size)

    report = gate.validate(artifact, tiny_source, GateSettings(max_kl=1e9), tmp_path / "work")

    assert blamed(report) == {ENGINE_GRAPH}
    assert "NaN" in report.summary()
    report.write(tmp_path / "report")


def write_over_the_last_token(graph):
    """When decoding, put the new key and value one place too early. Prefill stays right."""
    nodes = [
        onnx.helper.make_node("Shape", ["input_ids"], ["fault.length"], start=1),
        onnx.helper.make_node("Constant", [], ["fault.one"], value_ints=[1]),
        onnx.helper.make_node("Equal", ["fault.length", "fault.one"], ["fault.decoding"]),
        onnx.helper.make_node("Cast", ["fault.decoding"], ["fault"], to=onnx.TensorProto.INT32),
    ]
    for index, node in enumerate(graph.node):
        if node.op_type == "GroupQueryAttention":
            nodes.append(onnx.helper.make_node("Sub", [node.input[5], "fault"], [f"fault{index}"]))
            node.input[5] = f"fault{index}"
    graph.node.extend(nodes)


@pytest.mark.parametrize("graph", [ENGINE_GRAPH, GENAI_GRAPH])
def test_a_broken_cache_update_is_refused(judge, artifact, tiny_source, graph):
    edit_graph(artifact / graph, write_over_the_last_token)
    report = judge(artifact, tiny_source)

    assert blamed(report) == {graph}
    assert report.graphs[graph].mean_kl > GateSettings().limits("int8").max_kl


def misread_the_logit_scale(monkeypatch):
    def read_back(*given, honest=fused.read_back):
        architecture, index = honest(*given)
        return replace(architecture, logit_scale=1.2), index

    monkeypatch.setattr(fused, "read_back", read_back)


def decode_one_place_early(monkeypatch):
    def run(self, cache, chunks, tables, honest=fused.FusedGraph.run):
        early = [c if c.is_prompt else c._replace(past=c.past - 1) for c in chunks]
        return honest(self, cache, early, tables)

    monkeypatch.setattr(fused.FusedGraph, "run", run)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("fault", [misread_the_logit_scale, decode_one_place_early])
def test_a_fault_in_our_kernels_alone_is_refused(
    judge, build, tiny_source, monkeypatch, fault, precision
):
    fault(monkeypatch)
    report = judge(build(tiny_source, precision), tiny_source)

    assert blamed(report) == {OUR_KERNELS}
    assert "suspect a fault in onnxmill's kernels" in report.summary()


def test_without_the_library_the_report_says_what_was_not_checked(judge, artifact, tiny_source):
    with without_library():
        report = judge(artifact, tiny_source)

    assert report.passed and list(report.kernels) == ["stock"]
    assert "kernels were not checked" in report.markdown()


def ignore_padding(graph):
    for node in graph.node:
        node.input[:] = ["fault" if name == "attention_mask" else name for name in node.input]
    graph.node.append(onnx.helper.make_node("Constant", [], ["fault.one"], value_int=1))
    graph.node.append(onnx.helper.make_node("Max", ["attention_mask", "fault.one"], ["fault"]))


def test_a_logits_graph_that_attends_to_padding_is_refused(judge, artifact, tiny_source):
    edit_graph(artifact / LOGITS_GRAPH, ignore_padding)
    report = judge(artifact, tiny_source)

    assert blamed(report) == {LOGITS_GRAPH}
    assert report.graphs[LOGITS_GRAPH].worst_prompt.endswith("padded left")


def test_a_graph_that_does_not_load_is_refused(judge, artifact, tiny_source, monkeypatch):
    def isolate_graphs(job, *args, **kwargs):
        return job(*args, **kwargs) if job is run_reference else run_isolated(job, *args, **kwargs)

    monkeypatch.setattr(gate, "run_isolated", isolate_graphs)
    (artifact / GENAI_GRAPH).write_bytes(b"not a graph")

    assert blamed(judge(artifact, tiny_source)) == {GENAI_GRAPH}


def swap_tokens(first, second):
    def change(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]

    return change


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tokenizer.json", swap_tokens("a", "b"), "texts get other token ids"),
        ("tokenizer.json", swap_tokens("ā", "Ă"), "2 tokens have another id"),
        ("tokenizer_config.json", lambda config: config.pop("chat_template"), "chats get other"),
        (
            "tokenizer_config.json",
            lambda config: config.update(chat_template=config["chat_template"] + " "),
            "chats get other",
        ),
    ],
)
def test_a_wrong_tokenizer_is_refused(judge, artifact, tiny_source, file, change, message):
    edit_json(artifact / file, change)
    report = judge(artifact, tiny_source)

    assert blamed(report) == set()
    assert message in report.summary()


def test_a_tokenizer_with_ids_beyond_the_model_is_refused(judge, artifact, tiny_source):
    edit_json(artifact / "tokenizer.json", lambda t: t["model"]["vocab"].update({".": 9999}))
    report = judge(artifact, tiny_source)

    assert blamed(report) == {ENGINE_GRAPH}
    assert "The tokenizer differs" in report.summary()
    assert "No limit accepts" in report.summary()


def test_only_the_probe_sees_a_window_that_is_ignored(judge, build, tmp_path):
    def mistral(window):
        sizes = {"sliding_window": window, "max_position_embeddings": 1024}
        return tiny_model(tmp_path / str(window), "Mistral-7B-v0.1", **sizes)

    source = mistral(300)
    assert judge(build(source), source).reasons == []
    shutil.rmtree(tmp_path / "artifact")
    artifact = build(mistral(None))
    edit_json(artifact / "onnxmill.json", lambda spec: spec.update(sliding_window=300))

    report = judge(artifact, source)

    assert blamed(report) == {ENGINE_GRAPH, OUR_KERNELS}
    assert report.figures.worst_prompt == "probe/sliding window"
    assert judge(artifact, source, max_length=256).passed


def test_an_answer_that_crosses_the_rope_switch(judge, build, tmp_path):
    source = tiny_model(tmp_path / "source", "Phi-3-mini-128k-instruct")
    artifact = build(source)
    report = judge(artifact, source)
    assert report.reasons == []
    assert report.kinds["probe"].positions == 32

    def stretch(config):
        config["rope_scaling"]["long_factor"] = config["rope_scaling"]["short_factor"]

    edit_json(source / "config.json", stretch)
    assert judge(artifact, source).kinds["probe"].mean_kl > 0.01


def test_remote_code_with_sparse_attention_and_masked_ids(build, tmp_path):
    source = patched_remote_model(tmp_path / "model", "128k")
    artifact, settings = build(source), GateSettings(**QUICK)
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        gate.validate(artifact, source, settings, tmp_path / "work")

    report = gate.validate(artifact, source, settings, tmp_path / "work", trust_remote_code=True)

    assert report.reasons == []
    assert len(report.notes) == 2
    assert_every_layer_is_right(report)


@pytest.mark.parametrize(
    ("name", "provider"),
    [("SmolLM2-135M-Instruct", "dml"), ("Phi-3-mini-128k-instruct", "cuda"), (None, "cuda")],
)
def test_gpu_artifacts_generate_on_the_cpu(judge, build, tmp_path, name, provider):
    source = tiny_model(tmp_path / "source", name) if name else patched_remote_model(tmp_path)
    report = judge(build(source, "fp16", provider), source, trust=name is None)

    assert report.reasons == []
    assert report.figures == report.graphs[GENAI_GRAPH]
    assert 0 < report.peak_activation < 65504
    assert "not run on target" in report.summary()
    assert report.perplexity.ratio == pytest.approx(1, abs=0.02)
    assert_every_layer_is_right(report, within=0.01)


def test_activations_beyond_fp16_are_refused(judge, build, source):
    for matrix in ("up_proj", "gate_proj"):
        edit_tensor(source, f"model.layers.1.mlp.{matrix}.weight", lambda weight: weight * 256)
    edit_tensor(source, "model.layers.1.mlp.down_proj.weight", lambda weight: weight / 256)

    assert "overflow on a GPU" in judge(build(source, "fp16", "cuda"), source).summary()


def test_own_prompts_replace_the_shipped_ones(judge, tiny_fp32, tiny_source, tmp_path):
    file = tmp_path / "checks.jsonl"
    file.write_text('{"prompt": "Hello"}\n' + json.dumps({"prompt": "long " * 500}) + "\n")

    report = judge(tiny_fp32, tiny_source, prompts=str(file), prompt_count=32, max_length=200)

    assert report.reasons == []
    assert list(report.kinds) == ["own"]
    assert "prompt_count is 2, below the default 32" in report.loosened


@pytest.mark.parametrize(
    "content",
    [
        "",
        '{"prompt": "fine"}\n{"prompt": 7}\n',
        '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": [999999]}}\n',
    ],
)
def test_bad_own_prompts_are_bad_input(judge, tiny_fp32, tiny_source, tmp_path, content):
    (tmp_path / "checks.jsonl").write_text(content)
    with pytest.raises(BadInputError):
        judge(tiny_fp32, tiny_source, prompts=str(tmp_path / "checks.jsonl"))
