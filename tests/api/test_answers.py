"""The official client gets from the server what Python gets from the engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from onnxmill.engine.generation import Generation
from tests.api.helpers import CHAT, open_requests, post
from tests.support.prefect_server import wait_until

USAGE = {"stream": True, "stream_options": {"include_usage": True}}


def test_chat_completions_and_models(serve, model):
    client = serve()
    [listed] = client.models.list()
    assert client.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError, match=listed.id):
        client.models.retrieve("another/model")

    chat = CHAT | {"n": 2, "seed": 3, "logprobs": True, "top_logprobs": 2}
    text = {"model": listed.id, "prompt": ["a", "bc"], "temperature": 0, "logprobs": 1}
    calls = [
        (client.chat.completions, chat, {}, ChatCompletion),
        (client.completions, text, {}, Completion),
        (client.completions, text | {"logprobs": None}, {"num_beams": 3}, Completion),
    ]
    for route, body, extra, kind in calls:
        given = route.with_raw_response.create(**body, extra_body=extra).http_response.json()
        kind.model_validate(given, strict=True)
        assert given["model"].startswith(f"{listed.id}@")
        id = given["id"].partition("-")[2]
        assert given == model.generate(body | extra)[0].body(id, given["model"], given["created"])


@pytest.mark.parametrize("stops", [False, True])
def test_a_chat_stream_adds_up_to_the_whole_answer(serve, stops):
    create = serve().chat.completions.create
    body = CHAT | {"max_tokens": 40, "n": 3, "seed": 1, "logprobs": True, "top_logprobs": 2}
    whole = create(**body)
    if stops:
        body["stop"] = whole.choices[0].message.content[10:14]
        whole = create(**body)
        assert whole.choices[0].finish_reason == "stop"
    *chunks, last = create(**body, **USAGE)

    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert len(chunks) > 12
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert len(whole.choices) == 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.delta.role for part in parts] == ["assistant", *[None] * (len(parts) - 1)]
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        assert parts[-1].finish_reason
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        entries = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert entries == choice.logprobs.content


@pytest.mark.parametrize(
    "options",
    [{"echo": True, "logprobs": 1}, {"max_tokens": 0}, {"extra_body": {"num_beams": 2}}],
    ids=str,
)
def test_a_text_stream_adds_up_to_the_whole_answer(serve, options):
    create = serve().completions.create
    body = {"model": "m", "prompt": ["Oncé", "Twice"], "temperature": 0} | options
    chunks = list(create(**body, stream=True))
    first, second = create(**body).choices
    for choice in (first, second):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert parts[-1].finish_reason == choice.finish_reason
        if choice.logprobs:
            scores = [score for part in parts for score in part.logprobs.token_logprobs]
            assert scores == choice.logprobs.token_logprobs


def test_a_stream_begins_before_the_answer_ends(serve, steps):
    client = serve()
    steps.allow(10)
    with client.chat.completions.create(**CHAT | {"max_tokens": 50}, stream=True) as stream:
        assert next(stream).choices[0].delta.role == "assistant"
        assert next(stream).choices[0].delta.content
        steps.allow()


def test_32_requests_at_once_share_one_batch(serve, steps, model):
    client, extra = serve(), {"ignore_eos": True}
    bodies = [
        {"model": "m", "messages": [{"role": "user", "content": f"Say {n}" + "!" * n}], "seed": n}
        | {"max_tokens": 40 + n % 5}
        for n in range(32)
    ]

    def ask(body):
        streamed = body["seed"] % 2 == 1
        answer = client.chat.completions.create(**body, stream=streamed, extra_body=extra)
        if streamed:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content

    steps.allow(0)
    with ThreadPoolExecutor(32) as pool:
        texts = pool.map(ask, bodies)
        wait_until(lambda: open_requests(client) == 32, "all requests")
        steps.allow()
        texts = list(texts)
    assert steps.made < 4 * 44  # One after another, they would take over 32 × 40.
    assert texts == [model.generate(body | extra)[0].text for body in bodies]
    wait_until(lambda: open_requests(client) == 0, "the queue to empty")


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_the_engine_refuses_gets_400(serve, stream):
    client = serve()
    schema = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    refused = {
        "invalid_value": {"temperature": 9},
        "unsupported_parameter": {"extra_body": {"colour": "red"}},
        "context_length_exceeded": {"max_tokens": 5000},
        "invalid_json_schema": {"response_format": {"type": "json_schema", "json_schema": schema}},
    }
    for code, fields in refused.items():
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(**CHAT | fields, stream=stream)
        assert caught.value.code == code
    assert client.chat.completions.create(**CHAT).usage.completion_tokens


def test_a_failing_step_costs_only_its_batch(serve, monkeypatch):
    client, step, calls = serve(), Generation.step, []

    def fail_sometimes(generation):
        calls.append(1)
        if len(calls) in (1, 12):
            raise MemoryError("a private detail")
        return step(generation)

    monkeypatch.setattr(Generation, "step", fail_sometimes)
    with pytest.raises(openai.InternalServerError) as caught:
        client.chat.completions.create(**CHAT)
    assert "private" not in str(caught.value)

    broken = post(client, json=CHAT | {"max_tokens": 50, "ignore_eos": True, "stream": True})
    *_, error, done = (line.removeprefix("data: ") for line in broken.text.split("\n\n") if line)
    assert (broken.status_code, done) == (200, "[DONE]")
    assert json.loads(error)["error"]["code"] == "server_error"
    assert client.chat.completions.create(**CHAT).usage.completion_tokens
