import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers

from onnxmill.config.gate import GateSettings
from onnxmill.config.gate_task import GateTask
from onnxmill.config.optimum import OptimumSettings
from onnxmill.config.recipe import resolve_recipe
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.errors import UnsupportedModelError
from onnxmill.evaluation import isolated_answers
from onnxmill.evaluation.gate_scores import with_task_scores
from onnxmill.evaluation.gate_tasks import read_task
from onnxmill.exporting.optimum import steps
from onnxmill.gate.report import Report
from onnxmill.gate.validation import validate
from onnxmill.progress import silent
from tests.support.fine_tunes import VALUE_HEAD, WRAPPINGS, head_alone, resave
from tests.support.jobs import write_rows
from tests.support.manual import blocks_left_to
from tests.support.models import tiny_model
from tests.support.patching import apply_patches

pytestmark = [
    pytest.mark.compat,
    pytest.mark.skipif(find_spec("optimum") is None, reason="needs the optimum extra"),
]

QUICK_GATE = GateSettings(prompt_count=4, positions=32)
# Uneven, on both sides of the widths that the runner pads to, and two with a shared start.
PROMPTS = [list(range(5 + shift, 5 + shift + n)) for shift, n in enumerate([2, 29, 70, 12, 60])]
PROMPTS.append([*PROMPTS[2][:50], 9, 8])


def export(source, out, precision="fp32", **settings):
    patched = apply_patches(source, out.with_suffix(".patched")).folder
    recipe = resolve_recipe("team/bot", exporter="optimum", precision=precision)
    recipe = recipe.model_copy(update={"optimum": OptimumSettings(**settings)})
    traced = steps.export(recipe, patched, out.parent, silent)
    steps.quantize(recipe, traced, [], out, out.with_suffix(".checkpoints"), silent)
    return patched


def generate(artifact, **limits):
    """For each prompt, its greedy tokens and the logits that they were chosen from."""
    body = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    requests = [parse_request({"prompt": prompt, **body}, {}) for prompt in PROMPTS]
    seen = [[] for _ in PROMPTS]
    outcomes = Model(artifact, threads=1, **limits).run(
        enumerate(requests), observe=lambda key, _, logits: seen[key].append(logits.copy())
    )
    answers = dict(outcomes)
    return [(list(answers[key].token_ids), np.stack(rows)) for key, rows in enumerate(seen)]


def assert_like_pytorch(source, artifact):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    answers = generate(artifact, max_slots=4, chunk_size=16)
    for prompt, (tokens, logits) in zip(PROMPTS, answers, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """An architecture that onnxmill does not build: Gemm, learned positions, a tied head."""
    folder = tiny_model(tmp_path_factory.mktemp("gpt2"))  # for its tokenizer
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 80, "vocab_size": 320}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.2, use_cache=False, bos_token_id=None, eos_token_id=None
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def test_a_sliding_window_survives_padding_chunks_and_shared_prefixes(tmp_path):
    source = tiny_model(tmp_path / "source", "Mistral-7B-v0.1")
    patched = export(source, tmp_path / "out")
    assert Model(tmp_path / "out").spec.sliding_window == 24
    assert_like_pytorch(patched, tmp_path / "out")


def test_a_task_is_answered_as_pytorch_answers_it(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr(isolated_answers, "run_isolated", lambda job, *args, **kw: job(*args, **kw))
    patched, texts = export(gpt2, tmp_path / "out"), ["Sort one", "Sort two more", "Sort 3"]
    keys = {"labels": ["no", "not", "yes"], "raw": True}
    answers = Model(tmp_path / "out").generate(texts, **keys)
    rows = [{"prompt": text, "label": one.text} for text, one in zip(texts, answers, strict=True)]
    file = write_rows(tmp_path / "a.jsonl", rows)
    tasks = [read_task(GateTask(prompts=file, expected="label", max_drop=0, **keys))]
    report = Report(
        model_type="gpt2", precision="fp32", provider="cpu", limits=QUICK_GATE.limits("fp32")
    )

    [result] = with_task_scores(report, tasks, tmp_path / "out", patched, False, silent).tasks
    assert (result.score, result.pytorch_score) == (1, 1)


def test_int8_logits_do_not_depend_on_a_rows_neighbours(gpt2, tmp_path):
    export(gpt2, tmp_path / "out", "int8")
    alone, together = generate(tmp_path / "out", max_slots=1), generate(tmp_path / "out")
    for (_, expected), (_, logits) in zip(alone, together, strict=True):
        np.testing.assert_array_equal(logits, expected)


def test_ort_quantizer_runs_single_rows_and_its_refusal_says_what_to_do(gpt2, tmp_path):
    out = tmp_path / "out"
    patched = export(gpt2, out, "int8", quantizer="avx2", exclude_nodes=["*/mlp/c_fc/*"])
    assert Model(out).limits.max_slots == 1
    graph = (out / "optimum.onnx").read_bytes()
    assert b"attn.c_attn.weight_quantized" in graph
    assert b"mlp.c_fc.weight_quantized" not in graph

    report = validate(out, patched, QUICK_GATE.model_copy(update={"max_kl": 1e-4}), tmp_path)
    assert not report.passed
    assert 1e-4 < report.figures.mean_kl < 0.5
    assert "optimum.exclude_nodes" in report.summary()
    assert "gate.max_kl" in report.summary()


@pytest.mark.parametrize("rename", [WRAPPINGS["stacked"], head_alone])
def test_a_trainers_names_and_value_head(gpt2, tmp_path, rename, caplog):
    source = shutil.copytree(gpt2, tmp_path / "source")
    resave(source, rename, VALUE_HEAD, shards=2)
    patched = export(source, tmp_path / "out")
    assert "v_head.summary.weight" in caplog.text
    assert_like_pytorch(gpt2, tmp_path / "out")
    assert validate(tmp_path / "out", patched, QUICK_GATE, tmp_path).passed


def test_an_architecture_that_optimum_lacks_is_refused(tmp_path):
    folder = tiny_model(tmp_path / "source")
    config = transformers.OpenAIGPTConfig(n_layer=1, n_embd=16, n_head=2, vocab_size=320)
    transformers.OpenAIGPTLMHeadModel(config).save_pretrained(folder)
    with pytest.raises(UnsupportedModelError, match="optimum cannot export"):
        export(folder, tmp_path / "out")


@pytest.mark.thorough
@pytest.mark.hub
@pytest.mark.usefixtures("prefect_api")
@pytest.mark.parametrize(
    ("source", "precision"),
    [
        ("distilbert/distilgpt2", "fp32"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "int8"),
    ],
)
def test_a_real_model_goes_through_the_gate_to_answers(tmp_path, source, precision):
    # The recipe agrees with the block's flags, or the export would get a tag of its own.
    recipe = {"source": source, "name": "distilgpt2", "exporter": "optimum", "precision": precision}
    recipe["gate"] = {"prompt_count": 8, "positions": 128}
    (tmp_path / "real.yaml").write_text(json.dumps(recipe))
    row = {"prompt": "The capital of the United States is", "max_tokens": 16}
    write_rows(tmp_path / "examples/prompts.jsonl", [row])

    [block] = blocks_left_to(__file__, "optimum.md")
    block = block.using({"distilbert/distilgpt2": "./real.yaml", "fp32": precision})
    block.run(tmp_path, {"ONNXMILL_STORE": str(tmp_path / "store")})

    body = json.loads((tmp_path / "answers/results.jsonl").read_text())["response"]["body"]
    assert ("Washington" if "Smol" in source else "the ") in json.dumps(body["choices"])
