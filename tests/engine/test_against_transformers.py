"""At fp32 the engine writes what transformers writes."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from tests.support.models import build, tiny_model

QUESTIONS = [
    ("What is the capital of France?", 14),
    ("Hi", 5),
    ("Écris « bonjour » en japonais, puis ajoute un emoji 😀.", 12),
    ("Count from one to twenty, in words, with commas between them.", 9),
    ("Count from one to five.", 1),
]
SWITCH = 32
on_both_kernels = pytest.mark.parametrize("kernels", ["onnxmill", "stock"])


def reference_model(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def check_greedy_answers(source, artifact, kernels, **penalty):
    reference, tokenizer = reference_model(source), AutoTokenizer.from_pretrained(source)
    model = Model(artifact, threads=1, max_slots=2, chunk_size=16, kernels=kernels)
    requests, expected = [], []
    for question, limit in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        written = reference.generate(**inputs, max_new_tokens=limit, do_sample=False, **penalty)
        tokens = written[0, inputs["input_ids"].shape[1] :].tolist()
        requests.append({"messages": messages, "max_tokens": limit, "temperature": 0} | penalty)
        expected.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))

    alone = [model.generate(request)[0] for request in requests]
    assert [(answer.token_ids, answer.text) for answer in alone] == expected
    assert model.generate(requests) == alone
    return alone


@on_both_kernels
@pytest.mark.parametrize("penalty", [{}, {"repetition_penalty": 1.5}], ids=str)
def test_a_tiny_models_greedy_answers(tiny_source, tiny_fp32, kernels, penalty):
    check_greedy_answers(tiny_source, tiny_fp32, kernels, **penalty)


@pytest.mark.hub
def test_smollm2s_greedy_answers(tmp_path):
    wanted = ["*config.json", "tokenizer.json", "model.safetensors"]
    source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=wanted))
    build(source, tmp_path / "fp32", "fp32")
    paris, *_ = check_greedy_answers(source, tmp_path / "fp32", "onnxmill")
    assert "Paris" in paris.text
    assert paris.finish_reason == "stop"


@on_both_kernels
def test_each_step_across_the_longrope_switch_matches_an_uncached_pass(tmp_path, kernels):
    source = tiny_model(
        tmp_path / "source", "Phi-3-mini-128k-instruct", original_max_position_embeddings=SWITCH
    )
    build(source, tmp_path / "fp32", "fp32")
    model = Model(tmp_path / "fp32", threads=1, max_slots=3, kernels=kernels)
    reference = reference_model(source)
    assert model.spec.rope_switch == SWITCH

    # One text at several lengths, so that rows on both sides of the switch offer prefixes.
    text = random.Random(0).choices(range(20, 200), k=60)
    prompts = {n: text[:n] for n in (5, SWITCH - 4, 60, SWITCH, SWITCH + 1, SWITCH - 1, 12)}
    settings = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    requests = [(n, parse_request({"prompt": prompt} | settings)) for n, prompt in prompts.items()]
    seen = {}
    answers = dict(model.run(requests, observe=lambda n, i, row: seen.update({(n, i): row.copy()})))

    assert len(seen) == 8 * len(prompts)
    for (length, position), logits in seen.items():
        tokens = (prompts[length] + answers[length].token_ids)[: position + 1]
        with torch.no_grad():
            expected = reference(torch.tensor([tokens]), use_cache=False).logits[0, -1]
        np.testing.assert_allclose(logits, expected, atol=2e-3, err_msg=f"{length=} {position=}")
