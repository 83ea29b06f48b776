"""Beam search writes what transformers writes, however many slots its beams get."""

import random
from dataclasses import replace
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from onnxmill.batch.workers import resident
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from tests.support.jobs import order_for, outcomes, run_job, write_rows
from tests.support.models import EOS, build, tiny_model

SWITCH = 32
PROMPTS = [random.Random(n).choices(range(20, 200), k=n) for n in (1, 2, 9, 17, 40)]
# A random model seldom ends its text. With this, beams finish at many lengths.
EAGER_TO_END = {EOS: 4.0}


@pytest.fixture(scope="module", autouse=True)
def _one_torch_thread():
    """For so small a model, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def model(tiny_fp32):
    return Model(tiny_fp32, threads=1)


def reference_beams(source, prompt, max_tokens, num_beams, **options):
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    written = reference.generate(
        torch.tensor([prompt]),
        max_new_tokens=max_tokens,
        num_beams=num_beams,
        num_return_sequences=num_beams,
        do_sample=False,
        **options,
    )
    return [up_to(EOS, beam) for beam in written[:, len(prompt) :].tolist()]


def up_to(end, padded):
    return padded[: padded.index(end) + 1] if end in padded else padded


def beams_of(completion):
    return [choice.token_ids for choice in completion.choices]


def steps_and_answers(model, bodies):
    steps = []
    requests = enumerate(map(parse_request, bodies))
    answers = dict(model.run(requests, on_step=lambda: steps.append(1)))
    return len(steps), answers


@pytest.mark.parametrize(
    ("num_beams", "ours", "theirs"),
    [
        (2, {}, {}),
        (4, {"repetition_penalty": 1.4}, {"repetition_penalty": 1.4}),
        (5, {"logit_bias": EAGER_TO_END}, {"sequence_bias": [[[EOS], EAGER_TO_END[EOS]]]}),
    ],
)
def test_every_beam_is_transformers(tiny_source, model, num_beams, ours, theirs):
    settings = {"max_tokens": 14, "num_beams": num_beams} | ours
    answers = model.generate([{"prompt": prompt, "n": num_beams} for prompt in PROMPTS], **settings)
    expected = [reference_beams(tiny_source, one, 14, num_beams, **theirs) for one in PROMPTS]
    assert [beams_of(answer) for answer in answers] == expected
    if "logit_bias" in ours:
        assert len({len(beam) for beams in expected for beam in beams}) > 3

    # Several prompts in one request, and only the best beam of each.
    [best] = model.generate({"prompt": PROMPTS}, **settings)
    assert beams_of(best) == [beams[0] for beams in expected]
    for choice in best.choices:
        assert choice.text == model.tokenizer.decode(choice.token_ids)
        assert choice.finish_reason == ("stop" if choice.token_ids[-1] == EOS else "length")


@pytest.mark.parametrize("kernels", ["onnxmill", "stock"])
def test_slots_memory_and_neighbours_change_no_answer(tiny_int8, kernels):
    """At int8 a cache entry that was computed another way soon changes the text."""
    beams = {"num_beams": 4, "n": 4, "max_tokens": 24, "ignore_eos": True}
    others = [{"temperature": 0, "max_tokens": 5}, {"seed": 1, "max_tokens": 30}]
    bodies = [{"prompt": prompt} | kind for prompt in PROMPTS for kind in (beams, *others)]
    model = Model(tiny_int8, threads=1, kernels=kernels)
    alone, roomy = [model.generate(body)[0] for body in bodies], model.limits
    for short in ({"max_slots": 1}, {"max_slots": 3}, {"max_slots": 7}, {"cache_tokens": 192}):
        model.limits = replace(roomy, chunk_size=8, **short)
        assert model.generate(bodies) == alone, short


def test_beams_use_the_cache_and_share_steps_with_other_requests(model):
    settings = {"max_tokens": 40, "ignore_eos": True}
    bodies = [{"prompt": PROMPTS[3], "num_beams": beams} | settings for beams in (4, 1, 3)]
    steps, _ = steps_and_answers(model, bodies)
    # One step for each token, and at most one more for each row's prompt.
    assert 40 <= steps <= 1 + 40 + (4 + 1 + 3)


def test_beams_cross_the_longrope_switch(tmp_path):
    source = tiny_model(
        tmp_path / "source", "Phi-3-mini-128k-instruct", original_max_position_embeddings=SWITCH
    )
    prompts = [PROMPTS[-1][:length] for length in (SWITCH - 9, SWITCH - 4, SWITCH, SWITCH + 1)]
    bodies = [{"prompt": one, "num_beams": 3, "n": 3, "max_tokens": 11} for one in prompts]
    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    # A cache goes stale at the switch, so the reference computes each whole row anew.
    reference.prepare_inputs_for_generation = lambda input_ids, **_: {"input_ids": input_ids}
    options = {"max_new_tokens": 11, "num_beams": 3, "num_return_sequences": 3, "use_cache": False}
    expected = [
        reference.generate(torch.tensor([one]), **options)[:, len(one) :].tolist()
        for one in prompts
    ]
    artifact = build(source, tmp_path / "fp32", "fp32")
    for kernels, max_slots in product(("onnxmill", "stock"), (1, 2, 5, 12)):
        answers = Model(artifact, threads=1, max_slots=max_slots, kernels=kernels).generate(bodies)
        assert [beams_of(answer) for answer in answers] == expected, (kernels, max_slots)


def test_a_stop_string_finishes_a_beam_as_an_end_token_would(tiny_source, model):
    [mark] = model.tokenizer.encode("!")
    body = {"prompt": PROMPTS[2], "num_beams": 3, "n": 3, "max_tokens": 12, "stop": "!"}
    [answer] = model.generate(body, logit_bias={mark: 4.0})
    options = {"eos_token_id": [EOS, mark], "sequence_bias": [[[mark], 4.0]]}
    expected = reference_beams(tiny_source, PROMPTS[2], 12, 3, **options)
    assert beams_of(answer) == [up_to(mark, beam) for beam in expected]
    stopped = [choice for choice in answer.choices if choice.token_ids[-1] == mark]
    assert stopped
    for choice in stopped:
        assert choice.finish_reason == "stop"
        assert choice.text == model.tokenizer.decode(choice.token_ids[:-1])


def test_streams_echoes_and_the_shortest_answers(model):
    body = {"prompt": "Once", "num_beams": 3, "max_tokens": 6}
    [answer] = model.generate(body)
    assert list(model.stream(body)) == [answer.text]
    assert model.generate(body, echo=True)[0].text == "Once" + answer.text
    for max_tokens in (0, 1):
        short = body | {"max_tokens": max_tokens}
        assert model.generate(short) == model.generate(short | {"num_beams": 1, "temperature": 0})


def test_batch_rows_and_the_flag_ask_for_beams(tmp_path, tiny_fp32, model):
    rows = [{"id": str(beams), "prompt": "Hi", "num_beams": beams} for beams in (None, 1, 5)]
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    try:
        run_job(order_for(prompts, tiny_fp32, tmp_path / "out", num_beams=2, max_tokens=16))
    finally:
        resident.release()
    texts = [choices[0]["message"]["content"] for _, choices in outcomes(tmp_path / "out")]
    assert texts == [model.generate("Hi", num_beams=n, max_tokens=16)[0].text for n in (2, 1, 5)]
    assert len(set(texts)) > 1
