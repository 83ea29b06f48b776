"""Models with a state answer as they do alone, and as if each text were computed afresh."""

import random
from dataclasses import replace

import numpy as np
import pytest

from onnxmill.batch.plan import plan_job
from onnxmill.batch.shards import run_shard
from onnxmill.batch.status import job_status
from onnxmill.batch.workers import resident
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.engine.runners.stateful import StatefulRunner
from tests.engine.test_determinism import record
from tests.support.jobs import order_for, outcomes, run_job, write_rows
from tests.support.models import tiny_model

SYSTEM = random.Random(0).choices(range(20, 200), k=300)


@pytest.fixture(scope="module", params=["Qwen3.5-27B", "LFM2-1.2B"])
def source(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("states") / "source", request.param)


@pytest.fixture
def prefilled(monkeypatch):
    lengths, forward = [], StatefulRunner.forward

    def counted(runner, chunks):
        lengths.extend(len(chunk.tokens) for chunk in chunks if chunk.is_prompt)
        return forward(runner, chunks)

    monkeypatch.setattr(StatefulRunner, "forward", counted)
    return lengths


def test_a_shared_prefix_is_computed_once_and_changes_no_bit(int8, kernels, prefilled):
    model = Model(int8, threads=1, kernels=kernels)
    bodies = [{"prompt": SYSTEM + [5 + i] * 20, "max_tokens": 4, "seed": i} for i in range(5)]
    requests, roomy = list(enumerate(map(parse_request, bodies))), model.limits
    alone = record(model, *([pair] for pair in requests))
    for setup in ({}, {"max_slots": 2, "chunk_size": 37}):
        model.limits = replace(roomy, **setup)
        prefilled.clear()
        assert record(model, requests) == alone
        assert sum(prefilled) == 288 + 5 * 32

    # One after another, as over HTTP: the second finds where they part, and the third starts there.
    model.limits, computed = roomy, []
    with model.generation() as generation:
        for key, request in requests[:3]:
            prefilled.clear()
            generation.add(key, request)
            while not (finished := generation.step()):
                pass
            assert finished == [(key, alone[1][key])]
            computed.append(sum(prefilled))
    assert computed == [320, 320 - 256, 320 - 288]


def test_slots_and_neighbours_change_no_beam_choice_or_prompt_score(int8, kernels):
    kinds = [
        {"num_beams": 3, "n": 3, "max_tokens": 8, "ignore_eos": True},
        {"n": 3, "seed": 1, "max_tokens": 6},
        {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": 2},
    ]
    bodies = [{"prompt": SYSTEM[:length]} | kind for length in (1, 9, 70) for kind in kinds]
    model = Model(int8, threads=1, kernels=kernels)
    roomy, model.limits = model.limits, replace(model.limits, snapshots=0)
    alone = [model.generate(body)[0] for body in bodies]
    for short in ({}, {"max_slots": 1}, {"max_slots": 2}, {"max_slots": 7, "chunk_size": 8}):
        model.limits = replace(roomy, **short)
        assert model.generate(bodies) == alone, short


def test_beams_are_those_of_texts_that_are_computed_afresh(fp32, kernels):
    model, prompt, beams = Model(fp32, threads=1, kernels=kernels), SYSTEM[:40], [(0.0, [])]
    for _ in range(8):
        children = []
        for cost, tokens in beams:
            [logits] = model.logits(prompt + tokens, last=1)
            costs = cost + np.logaddexp.reduce(logits) - logits
            children += [(own, [*tokens, token]) for token, own in enumerate(costs)]
        beams = sorted(children)[:3]
    [answer] = model.generate({"prompt": prompt}, num_beams=3, n=3, max_tokens=8, ignore_eos=True)
    assert [choice.token_ids for choice in answer.choices] == [tokens for _, tokens in beams]


@pytest.mark.parametrize("source", ["Qwen3.5-27B"], indirect=True)
def test_a_job_that_is_resumed_gives_the_answers_of_rows_alone(int8, kernels, tmp_path):
    texts = [f"{'Answer in a few words. ' * 4}Say {index}." for index in range(12)]
    rows = [{"id": str(i), "prompt": text, "seed": i} for i, text in enumerate(texts)]
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    order = order_for(prompts, int8, tmp_path / "out", kernels=kernels)
    try:
        plan_job(order)
        run_shard(order, range(5))
        assert job_status(order.output).done == 5
        run_job(order)
    finally:
        resident.release()
    model = Model(int8, threads=1, kernels=kernels)
    alone = [model.generate(text, seed=i, max_tokens=6)[0].text for i, text in enumerate(texts)]
    assert [choices[0]["message"]["content"] for _, choices in outcomes(order.output)] == alone
