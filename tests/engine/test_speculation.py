"""Guessed tokens save calls, and change nothing that a caller can see."""

import random
from dataclasses import replace

import pytest

from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from tests.support.models import EOS, build, tiny_model

LOOP = [40, 41, 42, 43, 44]
# A random model repeats nothing. Kept to a few tokens, it often does, and often does not.
FEW_TOKENS = dict.fromkeys(LOOP[:3], 30)
FLAGS = {"type": "array", "items": {"type": "boolean"}, "minItems": 12, "maxItems": 20}


@pytest.fixture(scope="module")
def model(tiny_int8):
    return Model(tiny_int8, threads=1, kernels="onnxmill")


def record(model, bodies, speculates):
    """The number of calls, and all that a caller sees."""
    model.limits = replace(model.limits, speculates=speculates)
    calls, seen = [], {key: [] for key in range(len(bodies))}
    outcomes = model.run(
        enumerate(map(parse_request, bodies)),
        on_step=lambda: calls.append(1),
        observe=lambda key, position, logits: seen[key].append((position, logits.tobytes())),
    )
    answers = dict(outcomes)
    return len(calls), (answers, {key: sorted(places) for key, places in seen.items()})


def calls_saved(model, *batches):
    saved = 0
    for bodies in batches:
        (plain, expected), (calls, seen) = (record(model, bodies, on) for on in (False, True))
        assert seen == expected
        saved += plain - calls
    return saved


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.9},
        {"top_k": 2, "n": 2},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.05, "presence_penalty": 0.5},
        {"temperature": 0, "logprobs": 3, "echo": True},
        {"logit_bias": FEW_TOKENS | {EOS: 27}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": FLAGS}}},
    ],
    ids=["greedy", "sampled", "choices", "penalties", "logprobs", "end token", "schema"],
)
def test_no_answer_or_logit_changes(model, fields):
    common = {"max_tokens": 70, "logit_bias": FEW_TOKENS} | fields
    bodies = [{"prompt": LOOP * (1 + seed), "seed": seed} | common for seed in range(4)]
    assert calls_saved(model, *([body] for body in bodies), bodies[:2]) > 0


def test_an_answer_ends_within_a_draft_where_it_would_have(model):
    body = {"prompt": [40] * 30, "temperature": 0, "logit_bias": {40: 100}, "max_tokens": 50}
    letter, context = model.tokenizer.decode([40]), model.spec.context_length
    endings = [{"max_tokens": n} for n in range(1, 13)]
    endings += [{"stop": letter * n} for n in range(1, 13)]
    endings += [{"prompt": [40] * (context - 7), "max_tokens": 7}]
    assert calls_saved(model, *([body | ending] for ending in endings)) > 80


def test_a_stream_has_the_same_text_in_fewer_pieces(model):
    body = {"prompt": LOOP, "temperature": 0, "logit_bias": FEW_TOKENS, "max_tokens": 80}
    streams = []
    for speculates in (False, True):
        model.limits = replace(model.limits, speculates=speculates)
        streams.append(list(model.stream(body)))
    assert "".join(streams[0]) == "".join(streams[1])
    assert len(streams[0]) > len(streams[1])


def test_a_draft_stops_at_the_longrope_switch(tmp_path):
    source = tiny_model(
        tmp_path / "source", "Phi-3-mini-128k-instruct", original_max_position_embeddings=32
    )
    model = Model(build(source, tmp_path / "fp32", "fp32"), threads=1, kernels="onnxmill")
    body = {"temperature": 0, "logit_bias": {40: 100}, "max_tokens": 25}
    assert calls_saved(model, *([body | {"prompt": [40] * n}] for n in range(20, 34))) > 200


def test_beams_large_batches_and_the_stock_kernels_go_a_token_at_a_time(model, tiny_int8):
    body = {"prompt": [40] * 30, "temperature": 0, "logit_bias": {40: 100}, "max_tokens": 20}
    assert calls_saved(model, [body]) > 0
    assert calls_saved(model, [body | {"num_beams": 2}]) == 0
    crowd = [body | {"prompt": random.Random(n).choices(LOOP, k=5)} for n in range(12)]
    assert calls_saved(model, crowd) == 0
    assert calls_saved(Model(tiny_int8, threads=1, kernels="stock"), [body]) == 0
