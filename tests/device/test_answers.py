"""The device runner writes what PyTorch writes, and moves little to do so."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import onnxmill
from onnxmill.artifact import WEIGHTS, ModelSpec
from onnxmill.engine.devices.sessions import DeviceSession
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.engine.runners.device_graph import DeviceGraph
from onnxmill.graph.read_back import read_back
from tests.device.batches import GREEDY, assert_greedy, mixed_requests, slack
from tests.device.conftest import on_device
from tests.export.running import mean_kl
from tests.support import models

FAMILIES = (
    *("SmolLM2-135M-Instruct", "gemma-7b", "Phi-3-mini-128k-instruct", "Phi-4-mini-instruct"),
    *("Mistral-7B-v0.1", "Qwen2.5-0.5B", "Qwen3-4B", "gemma-3-1b-it", "SmolLM3-3B"),
    *("Olmo-3.1-32B-Instruct", "granite-3.3-8b-instruct"),
)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def pytorch(source):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0, -1])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_mixed_batch_gets_pytorchs_greedy_tokens(build, exact, tmp_path, name):
    source, requests = models.tiny_model(tmp_path / "source", name), mixed_requests()
    # Fewer slots than rows, so that rows join a running batch, in slots that others have used.
    answers = on_device(build(source, exact), max_slots=6, chunk_size=64).generate(requests)
    assert_greedy(requests, answers, pytorch(source), slack(exact))


@pytest.mark.parametrize("name", FAMILIES[:3])
def test_int4_is_the_cpus_int4_but_for_float16(build, tmp_path, name):
    artifact = build(models.tiny_model(tmp_path / "source", name), "int4")
    texts = [(one["prompt"] + [9, 8, 7], len(one["prompt"])) for one in mixed_requests()]

    def followed(model):
        steps = [(number, logits.copy()) for number, logits in model.follow(texts)]
        return [np.stack([logits for _, logits in sorted(steps, key=lambda step: step[0])])]

    assert mean_kl(followed(Model(artifact, provider="cpu")), followed(on_device(artifact))) < 1e-3


def test_queries_that_grow_with_their_position(build, exact, tmp_path):
    source = models.tiny_model(tmp_path / "source", "Ministral-3-3B-2512")
    stock = Model(models.build(source, tmp_path / "cpu", "fp32"), kernels="stock")
    tokens = list(range(3, 3 + 2 * stock.spec.query_period + 5))
    assert mean_kl([stock.logits(tokens)], [on_device(build(source, exact)).logits(tokens)]) < 1e-3


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.9, "top_p": 0.9, "seed": 1, "n": 2},
        {"temperature": 0, "repetition_penalty": 1.4},
        {"num_beams": 3},
        {"labels": ["yes", "no", "not at all"]},
        {"temperature": 0, "response_format": {"type": "json_object"}},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_requests_that_read_logits_get_the_cpus_answers(artifact, exact, tiny_fp32, fields):
    if exact != "fp32":
        pytest.skip("fp16 may tip a close choice")
    plain = {"prompt": "Only the best token.", "max_tokens": 12, "temperature": 0}
    chats = ([{"role": "user", "content": text}] for text in ("Hi", "Tell me a story."))
    requests = [plain, *({"messages": chat, "max_tokens": 12} | fields for chat in chats)]

    def texts(model):
        return [[one.text for one in done.choices] for done in model.generate(requests)]

    assert texts(on_device(artifact, max_slots=4)) == texts(Model(tiny_fp32))


@pytest.fixture
def traffic(monkeypatch):
    """For each call on the device: its tokens, and the bytes that go there and come back."""
    calls, run = [], DeviceSession.run

    def counted(session, inputs, kept, fetched=()):
        outputs = run(session, inputs, kept, fetched)
        arrays = [one for one in (*inputs.values(), *outputs.values()) if type(one) is np.ndarray]
        calls.append((len(inputs.get("input_ids", ())), sum(one.nbytes for one in arrays)))
        return outputs

    monkeypatch.setattr(DeviceSession, "run", counted)
    return calls


def test_a_step_moves_only_the_logits_that_are_read(artifact, traffic):
    model = on_device(artifact, max_slots=4)
    row_of_logits = 4 * model.spec.vocab_size
    greedy = [{"prompt": [5 + n] * 9, "max_tokens": 6} | GREEDY for n in range(4)]
    for sampled in (0, 1):
        greedy[0] |= {"temperature": sampled}
        model.generate(greedy)
        steps = traffic[-5:]  # all of the decoding, so the cache is never copied meanwhile
        assert {tokens for tokens, _ in steps} == {4}
        assert {moved // row_of_logits for _, moved in steps} == {sampled}


def test_prompts_share_a_call_or_a_prefix(artifact, traffic):
    model = on_device(artifact, max_slots=4)
    model.generate([{"prompt": [7] * 20 + [8 + n] * n, "max_tokens": 1} for n in range(4)])
    assert max(tokens for tokens, _ in traffic) == 4 * 20 + 6

    traffic.clear()
    prompts = ([9] * 100 + [10 + n] * 5 for n in range(9))
    model.generate([{"prompt": one, "max_tokens": 3, "ignore_eos": True} for one in prompts])
    prefilled = sum(tokens for tokens, _ in traffic) - 9 * 2
    assert prefilled == (100 + 9 * 5 if model.capabilities.shares_prefixes else 9 * 105)


def test_attention_that_takes_only_whole_prompts_gets_no_others(artifact, monkeypatch):
    model, prefill, pasts = Model(artifact, provider="cpu", chunk_size=16), DeviceGraph.prefill, []
    expected = model.generate(mixed_requests())

    def noted(graph, cache, chunks, slots):
        pasts.extend(chunk.past for chunk in chunks)
        return prefill(graph, cache, chunks, slots)

    monkeypatch.setattr(DeviceGraph, "prefill", noted)
    model.graph.shares_prefixes = False
    assert model.generate(mixed_requests()) == expected
    assert set(pasts) == {0}


def test_a_row_that_overflows_costs_only_itself(build, tmp_path):
    source = models.tiny_model(tmp_path / "source", "Mistral-7B-Instruct-v0.3")
    artifact, requests = build(source, "fp16"), mixed_requests()[:8]
    usual = (answer.token_ids for answer in on_device(artifact).generate(requests))
    poison = min(set(range(250, 300)).difference(*usual))
    table = read_back(artifact, ModelSpec.read(artifact))[1].matrices["embedding"].values
    np.memmap(artifact / WEIGHTS, np.float16, "r+", table.offset, table.shape)[poison] = math.inf
    spoiled = {"prompt": [4, poison, 5, 6, 7], "max_tokens": 5} | GREEDY
    batch = enumerate(map(parse_request, [*requests, spoiled]))

    *answers, error = (one for _, one in sorted(on_device(artifact, max_slots=5).run(batch)))

    assert error.code == "non_finite_logits"
    assert "overflow fp16" in str(error)
    assert_greedy(requests, answers, pytorch(source), slack("fp16"))


def test_an_artifact_for_the_cpu_runs_on_webgpu(provider, tiny_source, tmp_path):
    if provider != "webgpu":
        pytest.skip("its attention has no float32")
    artifact, tokens = models.build(tiny_source, tmp_path, "int4", kv_cache="int8"), range(3, 60)
    model = onnxmill.load(artifact, provider="webgpu")
    assert model.device.provider == "webgpu"
    assert mean_kl([onnxmill.load(artifact).logits(tokens)], [model.logits(tokens)]) < 0.01


@pytest.mark.parametrize(
    ("format", "name"), [(1, "cuda-fp16"), (1, "dml-int4"), (1, "cuda-sparse"), (3, "webgpu-int4")]
)
def test_stored_gpu_artifacts_give_the_logits_that_they_gave(provider, format, name):
    stored = FIXTURES / f"format-{format}-gpu"
    expected = np.load(stored / "logits.npz")[name]
    model = onnxmill.load(stored / name, provider="cpu" if "sparse" in name else provider)
    assert mean_kl([expected], [model.logits(range(3, 103), len(expected))]) < 0.002
