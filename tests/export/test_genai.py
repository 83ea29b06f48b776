"""The real onnxruntime-genai loads an artifact and says what our engine says."""

import json

import numpy as np
import pytest

import onnxmill
from onnxmill.artifact import GENAI_CONFIG
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.source import tokenizer_files
from tests.export.running import random_rows, source_model
from tests.support.models import build, tiny_model
from tests.support.tokenizer_kinds import save_tokenizer

genai = pytest.importorskip("onnxruntime_genai")

NEW_TOKENS = 12


def genai_answers(artifact, prompts):
    """Greedy, on the shared cache that the artifact's config asks for."""
    model, longest = genai.Model(str(artifact)), max(map(len, prompts))
    pad = json.loads((artifact / GENAI_CONFIG).read_text())["model"]["pad_token_id"]
    settings = genai.GeneratorParams(model)
    total = longest + NEW_TOKENS
    settings.set_search_options(max_length=total, min_length=total, batch_size=len(prompts))
    generator = genai.Generator(model, settings)
    generator.append_tokens(np.array([p + [pad] * (longest - len(p)) for p in prompts], np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[longest:].tolist() for row in range(len(prompts))]


def engine_answers(artifact, prompts):
    model = onnxmill.load(artifact, threads=1)
    # `min_length` bars genai from ending, and this bars us.
    no_end = {str(token): -100 for token in model.spec.eos_token_ids}
    bodies = [{"prompt": prompt, "logit_bias": no_end} for prompt in prompts]
    return [list(c.token_ids) for c in model.generate(bodies, temperature=0, max_tokens=NEW_TOKENS)]


# Each family, with the kind of tokenizer that it really has.
FAMILIES = {
    "SmolLM2-135M-Instruct": "smollm2",
    "Llama-3.2-1B-Instruct": "llama3",
    "Mistral-7B-v0.1": "llama2",
    "Phi-3-mini-4k-instruct": "llama2",
    "Phi-3-small-8k-instruct": None,  # tiktoken, which its tiny model has already
    "Phi-4-mini-instruct": "o200k",
    "Qwen2.5-0.5B": "qwen",
    "Qwen3-4B": "qwen",
    "gemma-7b": "gemma",
    "gemma-2-2b-it": "gemma",
}
TEXTS = [
    "The target is assigned to the list.",
    "WE'RE sure it's 12345, or 2024...",
    "one line\nand\tanother (é, 日本, 🙂)",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_token_ids_and_answers_alone_and_in_a_padded_batch(tmp_path, name, monkeypatch):
    monkeypatch.setattr(tokenizer_files, "run_isolated", lambda job, *args: job(*args))
    source = source_model(tmp_path / "source", name)
    if FAMILIES[name]:
        save_tokenizer(source, FAMILIES[name], add_eos_token=name.startswith(("Llama", "Mis")))
    artifact = build(source, tmp_path / "out", "fp32")

    ours, theirs = Tokenizer(artifact), genai.Tokenizer(genai.Model(str(artifact)))
    theirs.update_options(add_special_tokens="true")  # the BOS, for the families that have one
    for text in TEXTS:
        assert theirs.encode(text).tolist() == ours.encode(text)
        assert theirs.decode(theirs.encode(text)) == text

    prompts = random_rows(35, 28)
    expected = engine_answers(artifact, prompts)
    assert genai_answers(artifact, prompts[:1]) == expected[:1]
    assert genai_answers(artifact, prompts) == expected


# One for each thing that it must find in the graph, or run.
@pytest.mark.parametrize(
    "name",
    [
        "SmolLM3-3B",
        "Ministral-3-3B-2512",
        "gemma-4-E2B-it",
        "gemma-4-26B-A4B",
        "gpt-oss-20b",
        "Qwen3.5-35B-A3B",
        "LFM2-1.2B",
    ],
)
def test_newer_families_answer_alone_and_in_a_padded_batch(tmp_path, name):
    artifact = build(tiny_model(tmp_path / "source", name), tmp_path / "out", "fp32")
    prompts = random_rows(45, 28, 2)
    expected = engine_answers(artifact, prompts)
    assert genai_answers(artifact, prompts[:1]) == expected[:1]
    assert genai_answers(artifact, prompts) == expected


def test_a_long_sparse_prompt_is_prefilled_in_chunks(tmp_path):
    artifact = build(source_model(tmp_path, "Phi-3-small-8k-instruct"), tmp_path / "out", "fp32")
    prompts = random_rows(700)
    assert json.loads((artifact / GENAI_CONFIG).read_text())["search"]["chunk_size"] < 700
    assert genai_answers(artifact, prompts) == engine_answers(artifact, prompts)


# genai rebuilds its cache at a length fixed by the model type, so these keep the real switch.
@pytest.mark.parametrize(
    ("name", "switch"), [("Phi-3-mini-128k-instruct", 4096), ("Phi-3-small-128k-instruct", 8192)]
)
def test_answers_across_the_long_rope_switch(tmp_path, name, switch):
    if switch == 4096:
        overrides = {"original_max_position_embeddings": switch}
    else:
        factors = {"short_factor": [1.0] * 8, "long_factor": np.geomspace(1.2, 32, 8).tolist()}
        overrides = {
            "rope_scaling": {"type": "su", "original_max_position_embeddings": switch, **factors},
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "hidden_size": 32,
        }
    source = source_model(tmp_path / "source", name, max_position_embeddings=131072, **overrides)
    artifact = build(source, tmp_path / "out", "fp32")
    assert json.loads((artifact / GENAI_CONFIG).read_text())["search"]["max_length"] == 4096
    prompts = random_rows(switch - 4)
    assert genai_answers(artifact, prompts) == engine_answers(artifact, prompts)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantized_logits_equal_the_stock_engines(tiny_source, tmp_path, precision):
    """On a CPU without VNNI this fails unless the config's session entry takes effect."""
    artifact, (prompt,) = build(tiny_source, tmp_path, precision), random_rows(20)
    model = genai.Model(str(artifact))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(prompt)
    expected = onnxmill.load(artifact, threads=1, kernels="stock").logits(prompt)
    np.testing.assert_allclose(generator.get_output("logits")[0], expected, atol=1e-4)
