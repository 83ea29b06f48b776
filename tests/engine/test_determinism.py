"""A row's logits are the same bits, whatever else the engine is doing."""

import random
from dataclasses import replace
from itertools import product

import pytest

from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from tests.support.models import build, tiny_model

NO_SPINNING = {"session_config_entries": {"session.intra_op.allow_spinning": "0"}}
SETUPS = [
    {"threads": 1, "max_slots": 96, "chunk_size": 256},
    {"threads": 2, "max_slots": 3, "chunk_size": 2},
    {"threads": 3, "max_slots": 7, "chunk_size": 37},
    {"threads": 2, "max_slots": 1, "chunk_size": 600},
    # More threads than heads, which may tempt a kernel to split one head's keys.
    {"threads": 12, "max_slots": 1, "chunk_size": 600, "session_options": NO_SPINNING},
]


def mixed_requests(longest=1100):
    chance = random.Random(0)
    shared = chance.choices(range(20, 200), k=70)
    prompts = [chance.choices(range(20, 200), k=k) for k in (1, 2, 3, 9, 38, 257, longest)]
    prompts += [shared[:k] + [7] * extra for k in (1, 2, 33, 70) for extra in (0, 1, 5)]
    styles = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 20, "frequency_penalty": 1}]
    bodies = [
        {"prompt": prompt, "max_tokens": chance.randint(2, 14), "ignore_eos": True} | styles[i % 3]
        for i, prompt in enumerate(prompts)
    ]
    return [(key, parse_request(body).seeded(0, str(key))) for key, body in enumerate(bodies)]


def record(model, *batches):
    logits, answers = {}, {}

    def observe(key, position, row):
        logits[key, position] = row.tobytes()

    for batch in batches:
        answers.update(model.run(batch, observe=observe))
    return logits, answers


@pytest.fixture(
    scope="module",
    params=[*product(("int8", "int4"), ("int8", "float32")), ("fp32", "float32")],
    ids="-".join,
)
def artifact(request, tmp_path_factory):
    (precision, kv_cache), tmp_path = request.param, tmp_path_factory.mktemp("wide")
    # Wide enough that matrix products are split between threads and into blocks.
    source = tiny_model(tmp_path / "source", hidden_size=576, intermediate_size=768, head_dim=64)
    return build(source, tmp_path / precision, precision, kv_cache=kv_cache)


@pytest.mark.parametrize("kernels", ["onnxmill", "stock"])
def test_batch_order_chunking_and_threads_change_no_bit(artifact, kernels):
    assert_same_bits(artifact, kernels, mixed_requests(), SETUPS)


@pytest.mark.parametrize(
    ("name", "precision", "sizes"),
    [
        ("granite-3.1-1b-a400m-instruct", "int4", {}),
        # Heads as large as the real ones, whose products ONNX Runtime sums in several runs.
        ("gemma-4-E2B-it", "fp32", {"global_head_dim": 512}),
        ("Qwen3.5-35B-A3B", "int8", {"head_dim": 256}),
        ("LFM2-1.2B", "int4", {}),
    ],
)
def test_nor_do_they_with_experts_states_or_unlike_layers(tmp_path, name, precision, sizes):
    artifact = build(
        tiny_model(tmp_path / "source", name, **sizes), tmp_path / precision, precision
    )
    setups = [SETUPS[0], SETUPS[2] | {"session_options": NO_SPINNING}]
    for kernels in ("onnxmill", "stock"):
        assert_same_bits(artifact, kernels, mixed_requests(longest=130), setups)


def assert_same_bits(artifact, kernels, requests, setups):
    plain = Model(artifact, threads=1, kernels=kernels)
    plain.limits = replace(plain.limits, speculates=False)
    alone, answers_alone = record(plain, *([pair] for pair in requests))
    for seed, setup in enumerate(setups):
        random.Random(seed).shuffle(requests)
        logits, answers = record(Model(artifact, kernels=kernels, **setup), requests)
        assert [place for place in alone if logits[place] != alone[place]] == [], (kernels, setup)
        assert answers == answers_alone


def test_our_kernels_give_a_token_the_same_bits_prefilled_or_decoded(artifact):
    model, prompt = Model(artifact, threads=1, kernels="onnxmill"), [20, 21, 22]
    request = parse_request({"prompt": prompt, "max_tokens": 70, "seed": 0, "ignore_eos": True})
    decoded, answers = record(model, [(0, request)])
    prefilled = model.logits(prompt + answers[0].token_ids[:-1], last=70)
    assert [logits.tobytes() for logits in prefilled] == list(decoded.values())
