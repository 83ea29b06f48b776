"""Labels get the probabilities that the model gives them as whole answers, however they batch."""

import random
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from onnxmill.config.labels import split_labels
from onnxmill.engine.deltas import DeltaReader
from onnxmill.engine.model import Model
from onnxmill.engine.prompt import encode_prompts
from onnxmill.engine.request import RequestError, parse_request
from onnxmill.engine.runners.paged import PagedRunner
from tests.support.jobs import order_for, outcomes, run_job, write_rows
from tests.support.models import EOS, ROPE_SWITCH, tiny_model

# Some share a start, and some are the start of others.
LABELS = ["bug", "bug report", "bug fix", "billing", "b", "other", "ünïcode"]
PROMPTS = [random.Random(n).choices(range(20, 200), k=n) for n in (1, 2, 15, 16, 17, 40)]
# The labels then begin on either side of LongRoPE's switch, or cross it.
PROMPTS += [random.Random(n).choices(range(20, 200), k=ROPE_SWITCH + n) for n in (-3, 0, 1)]


@pytest.fixture(
    scope="module", params=["SmolLM2-135M-Instruct", "Phi-3-mini-128k-instruct", "LFM2-1.2B"]
)
def source(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("labels") / "source", request.param)


@pytest.fixture(scope="module")
def model(tiny_fp32):
    return Model(tiny_fp32, threads=1)


def scored_afresh(model, prompt):
    def score(label):
        tokens = [*prompt, *model.tokenizer.encode(label, False), EOS]
        return sum(
            log_softmax(model.logits(tokens[:end], last=1)[0])[tokens[end]]
            for end in range(len(prompt), len(tokens))
        )

    return softmax(np.array([score(label) for label in LABELS], float))


def test_probabilities_are_those_of_each_label_computed_afresh(fp32, kernels):
    model = Model(fp32, threads=1, kernels=kernels)
    answers = model.generate([{"prompt": prompt} for prompt in PROMPTS], labels=LABELS)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        expected = scored_afresh(model, prompt)
        assert list(answer.probabilities) == LABELS
        found = list(answer.probabilities.values())
        np.testing.assert_allclose(np.log(found), np.log(expected), atol=2e-3)
        assert answer.text == LABELS[expected.argmax()]
        assert answer.token_ids == [*model.tokenizer.encode(answer.text, False), EOS]
        assert answer.finish_reason == "stop"


def test_no_bit_depends_on_the_batch_or_its_room(int8, kernels):
    model = Model(int8, threads=1, kernels=kernels)
    bodies = [{"prompt": prompt, "labels": LABELS} for prompt in PROMPTS]
    alone, roomy = [model.generate(body)[0] for body in bodies], model.limits
    neighbours = [{"prompt": prompt, "max_tokens": 9} for prompt in PROMPTS[:3]]
    for room in ({}, *({"max_slots": n} for n in (1, 2, 3, 5)), {"cache_tokens": 2 * ROPE_SWITCH}):
        model.limits = replace(roomy, **room)
        assert model.generate([*neighbours, *bodies])[3:] == alone, room


@pytest.mark.parametrize("slots", [2, 96])
def test_the_prompt_is_computed_once(int8, slots, monkeypatch):
    calls, forward = [], PagedRunner.forward
    monkeypatch.setattr(PagedRunner, "forward", lambda *a: calls.append(a[1]) or forward(*a))
    model = Model(int8, threads=1, max_slots=slots)
    prompts = [random.Random(n).choices(range(20, 200), k=ROPE_SWITCH + 9) for n in range(4)]
    model.generate([{"prompt": prompt} for prompt in prompts], labels=LABELS)

    paths = [model.tokenizer.encode(label, False) for label in LABELS]
    computed = sum(len(chunk.tokens) for call in calls for chunk in call)
    assert computed - sum(map(len, prompts)) <= len(prompts) * sum(map(len, paths))


def test_a_lone_request_takes_a_call_for_each_token_of_its_longest_label(model, monkeypatch):
    calls, forward = [], PagedRunner.forward
    monkeypatch.setattr(PagedRunner, "forward", lambda *a: calls.append(a[1]) or forward(*a))
    model.generate("Which?", labels=LABELS)
    paths = [tuple(model.tokenizer.encode(label, False)) for label in LABELS]
    starts = {path[:end] for path in paths for end in range(1, len(path) + 1)}
    assert len(calls) == 1 + max(map(len, paths))
    assert sum(map(len, calls[1:])) == len(starts)


def test_a_cancelled_request_frees_the_rows_that_it_borrowed(model):
    with model.generation() as generation:
        generation.add("key", parse_request({"prompt": "Hi", "labels": LABELS}))
        assert generation.step() + generation.step() == []
        generation.cancel("key")
        assert not generation.busy


def test_the_alias_a_stream_and_a_low_limit_give_the_same_label(model):
    [answer] = model.generate("Which?", labels=LABELS)
    assert model.generate("Which?", guided_choice=LABELS, max_tokens=1) == [answer]
    assert "".join(model.stream("Which?", labels=LABELS)) == answer.text
    assert answer.body("1", "tiny", 0)["choices"][0]["probabilities"] == answer.probabilities


def test_each_prompt_of_a_stream_gets_its_probabilities(model):
    request = parse_request({"prompt": [[30], [31] * 400], "labels": LABELS})
    with model.generation() as generation:
        readers, deltas = list(map(DeltaReader, generation.add(None, request))), []
        while generation.busy:
            generation.step()
            deltas += filter(None, map(DeltaReader.read, readers))
    assert [delta.finished for delta in deltas] == model.generate(request)[0].choices


def test_labels_may_be_typed_on_several_lines():
    assert split_labels('bug\r\n\n"a, b", other\n') == ["bug", "a, b", "other"]


def test_a_job_takes_labels_as_they_are_typed(tiny_fp32, model, tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "Which?", "labels": "the row's own column"}])
    run_job(
        order_for(tmp_path / "in.jsonl", tiny_fp32, tmp_path / "out", labels='bug, "a, b",other')
    )
    [expected] = model.generate("Which?", labels=["bug", "a, b", "other"])
    [(_, [choice])] = outcomes(tmp_path / "out")
    assert choice["probabilities"] == expected.probabilities


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": ["one"]}, "2 to 256"),
        ({"labels": "a,b"}, "must be a list"),
        ({"labels": ["a", "b", "a"]}, "'a' twice"),
        ({"labels": ["a", " "]}, "1 to 256 characters"),
        ({"labels": ["a", 1]}, "must be text"),
        ({"labels": ["a", "<|im_end|>"]}, "no text to this model"),
        ({"labels": ["a", "b"], "n": 2}, "`n` cannot go with `labels`"),
        ({"labels": ["a", "b"], "response_format": {"type": "json_object"}}, "`response_format`"),
        ({"labels": ["a", "b c"], "stop": " "}, "part of a label"),
    ],
)
def test_bad_labels_are_refused(model, fields, message):
    with pytest.raises(RequestError, match=message):  # by what `onnxmill check` calls
        encode_prompts(parse_request("Which?", fields), model.tokenizer, model.spec)


def test_the_longest_label_must_fit_in_the_context(model):
    prompt = [30] * (model.spec.context_length - 3)
    assert model.generate({"prompt": prompt, "labels": ["a", "b"]}, max_tokens=99)[0].probabilities
    with pytest.raises(RequestError, match="context"):
        model.generate({"prompt": prompt, "labels": ["a", "xxxx"]})
