"""The source model's answers, against the engine's at fp32 and against transformers itself."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from onnxmill.config.recipe import resolve_recipe
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.errors import BadInputError, RequestError
from onnxmill.evaluation import isolated_answers, pytorch
from onnxmill.evaluation.pytorch import answer_in_pytorch
from onnxmill.exporting import stages
from onnxmill.exporting.published_source import fetch_published_source
from onnxmill.gate.reference import decoding
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.store.manifest import Manifest
from tests.support.adapters import staged, trained
from tests.support.models import build, tiny_model
from tests.support.remote_model import patched_remote_model, tiny_remote_model

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
# They start alike, and lie on both sides of the sliding window and of LongRoPE's switch.
PROMPTS = [[5, 6, 7, 8, *range(20 + extra, 20 + 2 * extra)] for extra in (1, 18, 40, 60)]
REQUESTS = [parse_request({"prompt": prompt, **GREEDY}) for prompt in PROMPTS]
LABELLED = [
    parse_request({"prompt": prompt, "labels": ["no", "not", "nothing at all", "yes"]})
    for prompt in PROMPTS[1:3]
]


@pytest.fixture(autouse=True)
def in_process(monkeypatch):
    monkeypatch.setattr(isolated_answers, "run_isolated", lambda job, *args, **kw: job(*args, **kw))


def assert_as_the_engine(artifact, source, requests, **options):
    theirs = answer_in_pytorch(artifact, source, requests, **options)
    for one, ours in zip(theirs, Model(artifact).generate(requests), strict=True):
        assert (one.text, one.token_ids, one.usage) == (ours.text, ours.token_ids, ours.usage)
        assert (one.probabilities or {}) == pytest.approx(ours.probabilities or {}, rel=0.01)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("Phi-3-mini-128k-instruct", marks=pytest.mark.compat),
        pytest.param("Mixtral-8x7B-v0.1", marks=pytest.mark.compat),
        pytest.param("LFM2-1.2B", marks=pytest.mark.compat),
        "gemma-4-E2B-it",
        "Qwen3.5-35B-A3B",
    ],
)
def test_a_family_answers_as_its_fp32_artifact(tmp_path, name):
    source = tiny_model(tmp_path / "source", name)
    assert_as_the_engine(build(source, tmp_path / "fp32", "fp32"), source, REQUESTS + LABELLED)


def test_remote_code_answers_only_if_it_is_trusted(tmp_path):
    source = patched_remote_model(tmp_path)
    artifact = build(source, tmp_path / "fp32", "fp32")

    assert_as_the_engine(artifact, source, REQUESTS[:2] + LABELLED[:1], trust_remote_code=True)
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        answer_in_pytorch(artifact, source, REQUESTS)


def test_every_kind_of_request_is_answered_as_the_engine_would(tiny_source, tiny_fp32):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    held = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    kinds = [
        {"temperature": 0, "stop": ["e", "t"]},
        {"temperature": 0, "response_format": held},
        {"seed": 3, "n": 2},
        {"num_beams": 3, "temperature": 0},
    ]
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 10}
    assert_as_the_engine(tiny_fp32, tiny_source, [parse_request(chat | kind) for kind in kinds])


@pytest.mark.compat
@pytest.mark.parametrize("whole", [False, True])
def test_the_answers_are_the_sources_and_not_the_artifacts(tiny_fp32, tmp_path, monkeypatch, whole):
    monkeypatch.setattr(decoding, "runs_layerwise", lambda folder: not whole)
    other = tiny_model(tmp_path, seed=1)
    model = AutoModelForCausalLM.from_pretrained(other, dtype=torch.float32)

    for prompt, answer in zip(PROMPTS, answer_in_pytorch(tiny_fp32, other, REQUESTS), strict=True):
        logits = model(torch.tensor([prompt + answer.token_ids])).logits[0]
        assert logits[len(prompt) - 1 : -1].argmax(1).tolist() == answer.token_ids


def test_a_bad_request_costs_only_itself(tiny_source, tiny_fp32):
    bad = parse_request({"prompt": [5], "max_tokens": 10**6})
    error, answer = answer_in_pytorch(tiny_fp32, tiny_source, [bad, REQUESTS[0]])

    assert isinstance(error, RequestError)
    assert (error.code, len(answer.token_ids)) == ("context_length_exceeded", 8)


@pytest.mark.parametrize(("share", "reads"), [(0.5, 1), (0, 1 + GREEDY["max_tokens"])])
def test_a_weight_without_room_is_read_once_a_step_for_all_rows(
    tiny_source, tiny_fp32, monkeypatch, share, reads
):
    names, read = [], WeightFiles.read
    monkeypatch.setattr(WeightFiles, "read", lambda *call: names.append(call[1]) or read(*call))
    monkeypatch.setattr(pytorch, "_WEIGHTS_SHARE", share)

    assert_as_the_engine(tiny_fp32, tiny_source, REQUESTS)
    assert names.count("model.layers.1.mlp.down_proj.weight") == reads


def manifest_of(source, tmp_path, **keys):
    recipe = resolve_recipe(str(source), name="bot", precision="fp32", **keys)
    run = stages.ExportRun(recipe, str(tmp_path / "store"), tmp_path / "export")
    provenance = stages.inspect(run, force=False).plan.provenance
    return Manifest.model_construct(name="bot", version="0123", provenance=provenance)


def test_a_published_adapter_comes_back_on_its_base_and_patched(tiny_source, tmp_path):
    trained(tiny_source, tmp_path / "adapter")
    edit = {"file": "tokenizer_config.json", "text": "assistant", "new": "robot"}
    patches = [{"name": "robot", "edits": [edit]}]
    manifest = manifest_of(tmp_path / "adapter", tmp_path, base=str(tiny_source), patches=patches)

    folder, trusted = fetch_published_source(manifest, tmp_path / "again")

    merged = staged(tmp_path / "adapter", tiny_source, tmp_path / "merged")
    assert not trusted
    assert "robot" in (folder / "tokenizer_config.json").read_text()
    assert_as_the_engine(build(merged, tmp_path / "fp32", "fp32"), folder, REQUESTS[:2])


def test_published_remote_code_is_trusted_only_as_its_recipe_did(tmp_path):
    manifest = manifest_of(tiny_remote_model(tmp_path / "model"), tmp_path, trust_remote_code=True)
    folder, trusted = fetch_published_source(manifest, tmp_path / "again")
    assert trusted
    assert (folder / "cpu_stand_ins.py").exists()

    manifest.provenance.recipe["trust_remote_code"] = False
    with pytest.raises(BadInputError, match="Read that code"):
        fetch_published_source(manifest, tmp_path / "untrusted")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(shutil.rmtree, "There is no folder"), (lambda at: tiny_model(at, seed=1), "is at revision")],
)
def test_a_source_that_is_gone_or_changed_is_refused(tmp_path, change, cause):
    manifest = manifest_of(tiny_model(tmp_path / "model"), tmp_path)
    change(tmp_path / "model")

    with pytest.raises(BadInputError, match=f"bot@0123 was made from .*Put them back.*{cause}"):
        fetch_published_source(manifest, tmp_path / "again")
