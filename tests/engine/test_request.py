import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from onnxmill.engine.request import (
    CHAT_URL,
    COMPLETIONS_URL,
    Request,
    RequestError,
    parse_request,
)

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TEXT = {"prompt": "Hi"}


def with_schema(schema):
    named = {"name": "x", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else True


def test_each_kind_of_request_has_its_own_defaults():
    requests = [parse_request(source) for source in ("Hi", CHAT, TEXT)]
    assert [(r.url, r.temperature, r.default_max_tokens) for r in requests] == [
        (CHAT_URL, 0, 512),
        (CHAT_URL, 1, 2048),
        (COMPLETIONS_URL, 1, 16),
    ]
    assert parse_request("Hi", raw=True).prompts == ("Hi",)
    assert parse_request(TEXT, simple=True) == parse_request("Hi")


def test_defaults_fill_in_only_what_is_missing_or_null():
    body = CHAT | {"max_completion_tokens": 3, "temperature": None}
    request = parse_request(body, {"max_tokens": 9, "temperature": 0.5, "top_p": None})
    assert (request.max_tokens, request.temperature, request.top_p) == (3, 0.5, 1)


def test_a_system_message_is_added_only_where_there_is_none():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    own = parse_request({"messages": [{"role": "developer", "content": parts}]}, system="x")
    assert own.body()["messages"] == [{"role": "system", "content": "a\nb"}]
    assert [turn.content for turn in parse_request("Hi", system="x").messages] == ["x", "Hi"]
    with pytest.raises(RequestError, match="no system message"):
        parse_request("Hi", raw=True, system="x")


def test_bookkeeping_and_features_that_are_off_are_accepted():
    inert = {"user": "u", "metadata": {"a": 1}, "stream": False, "num_beams": 1, "tools": []}
    assert parse_request(CHAT | inert) == parse_request(CHAT)
    assert parse_request(TEXT | {"n": 3, "best_of": 3}).n == 3


def test_of_openais_fields_only_those_that_would_change_the_answer_are_unknown():
    def is_unknown(name):
        try:
            parse_request(CHAT | {name: {}})
        except RequestError as error:
            return "unknown" in str(error)
        return False

    unknown = set(filter(is_unknown, CompletionCreateParamsBase.__annotations__))
    assert unknown == {"audio", "moderation", "web_search_options"}


def test_numbers_and_booleans_are_read_as_meant():
    stated = {n: v for n, v in parse_request(TEXT) if n not in ("plain", "requires_call")}
    scalars = {n: v for n, v in stated.items() if isinstance(v, int | float)}
    assert parse_request(TEXT | {n: str(v) for n, v in scalars.items()}) == parse_request(TEXT)
    typed = {"max_tokens": 40, "seed": -(2**62) - 1, "logprobs": True, "top_logprobs": 2}
    typed |= {"stop_token_ids": [7], "logit_bias": {"3": -1.5}, "ignore_eos": True}
    loose = {"max_tokens": " 40", "seed": str(-(2**62) - 1), "logprobs": "TRUE"}
    loose |= {"top_logprobs": "2.0", "max_completion_tokens": 40.0, "num_beams": "1"}
    loose |= {"stop_token_ids": "7", "logit_bias": {"3": "-1.5"}, "ignore_eos": 1}
    assert parse_request(CHAT | loose | {"stream": "false"}) == parse_request(CHAT | typed)


@pytest.mark.parametrize(
    "turn",
    [
        {"content": "No.", "reasoning_content": "Hm.", "parsed": {"a": 1}, "weight": 0, "id": 7},
        {"content": "No.", "annotations": [{"type": "url"}], "tool_calls": [], "prefix": False},
        {"content": None, "refusal": "No."},
        {"content": [{"type": "refusal", "refusal": "No."}]},
        ChatCompletionMessage(role="assistant", content="No."),
    ],
)
def test_an_earlier_reply_can_be_sent_back_as_it_is(turn):
    turn = turn | {"role": "assistant"} if isinstance(turn, dict) else turn
    body = parse_request({"messages": [turn]}).body()
    assert body == {"messages": [{"role": "assistant", "content": "No."}]}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "messages"),
        (CHAT | TEXT, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0]"),
        ({"prompt": "\ud83d"}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, -1]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        (CHAT | {"temprature": 0}, "temprature"),
        (CHAT | {"plain": True}, "plain"),
        (CHAT | {"temperature": 2.1}, "temperature"),
        (CHAT | {"temperature": float("nan")}, "temperature"),
        (CHAT | {"temperature": "0,5"}, "temperature"),
        (CHAT | {"temperature": "nan"}, "temperature"),
        (CHAT | {"max_tokens": "1.000"}, "max_tokens"),
        (CHAT | {"max_tokens": "1,000"}, "max_tokens"),
        (CHAT | {"max_tokens": 40.5}, "max_tokens"),
        (CHAT | {"seed": 1e17}, "seed"),
        (CHAT | {"ignore_eos": "maybe"}, "ignore_eos"),
        (CHAT | {"stop_token_ids": [-1]}, "stop_token_ids"),
        (CHAT | {"stop_token_ids": ["<|im_end|>"]}, "stop_token_ids"),
        (CHAT | {"reasoning_effort": "huge"}, "reasoning_effort"),
        ({"messages": [{"role": "assistant", "content": "a", "audio": {"id": 1}}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": "a", "images": ["b"]}]}, "messages[0]"),
        ({"messages": [{"role": "assistant", "text": "Pear."}]}, "messages[0]"),
        (CHAT | {"max_tokens": 0}, "max_tokens"),
        (CHAT | {"max_tokens": True}, "max_tokens"),
        (CHAT | {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (CHAT | {"n": 129}, "n"),
        (CHAT | {"seed": 2**63}, "seed"),
        (CHAT | {"stop": ""}, "stop"),
        (CHAT | {"logit_bias": {"a": 1}}, "logit_bias"),
        (CHAT | {"logit_bias": {"1": 101}}, "logit_bias"),
        (CHAT | {"logprobs": 2}, "logprobs"),
        (CHAT | {"top_logprobs": 2}, "top_logprobs"),
        (CHAT | {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (TEXT | {"logprobs": True}, "logprobs"),
        (TEXT | {"logprobs": 6}, "logprobs"),
        (CHAT | {"echo": True}, "echo"),
        (CHAT | {"num_beams": 33}, "num_beams"),
        (CHAT | {"num_beams": 2, "n": 3}, "n"),
        (CHAT | {"num_beams": 2, "temperature": 0.5}, "temperature"),
        (CHAT | {"num_beams": 2, "presence_penalty": 1}, "presence_penalty"),
        (CHAT | {"num_beams": 2, "logprobs": True}, "logprobs"),
        (CHAT | {"num_beams": 2, "response_format": {"type": "json_object"}}, "response_format"),
        ({"prompt": ["a"] * 33, "num_beams": 32}, "prompt"),
        (CHAT | {"stream": True}, "stream"),
        (CHAT | {"tools": [{"type": "function"}]}, "tools"),
        (TEXT | {"best_of": 2}, "best_of"),
        (TEXT | {"suffix": "x"}, "suffix"),
        (CHAT | {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT | with_schema(nested(65)), "response_format"),
        (CHAT | with_schema({"enum": ["x" * 300_000]}), "response_format"),
        (CHAT | with_schema({}) | {"ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_field_is_named(body, param):
    with pytest.raises(RequestError) as caught:
        parse_request(body)
    assert caught.value.param == param
    assert param in str(caught.value)


def test_a_schema_at_the_depth_limit_is_accepted():
    assert json.loads(parse_request(CHAT | with_schema(nested(64))).json_schema) == nested(64)


def test_the_url_must_match_the_body():
    assert parse_request(CHAT, url=CHAT_URL).url == CHAT_URL
    with pytest.raises(RequestError, match="this body is for"):
        parse_request(CHAT, url=COMPLETIONS_URL)
    with pytest.raises(RequestError, match="'/v1/responses', a route that is not served"):
        parse_request({"input": "Hi", "stream": True}, url="/v1/responses")


def test_an_unseeded_row_takes_its_seed_from_the_job_and_its_id():
    request = parse_request(CHAT)
    assert len({request.seeded(job, id).seed for job in (0, 1) for id in ("a", "b", "a")}) == 4
    assert parse_request(CHAT | {"seed": 0}).seeded(1, "a").seed == 0


def test_requests_and_errors_can_cross_processes():
    request = parse_request(CHAT | {"logit_bias": {"3": 1}})
    error = RequestError("no", "some_code", "n")
    assert pickle.loads(pickle.dumps(request)) == request
    assert pickle.loads(pickle.dumps(error)).body() == error.body()


words = st.sampled_from(["role", "user", "content", "type", "text", "json_object", "1", "\ud83d"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)
names = [*Request.model_fields, "prompt", "top_logprobs", "response_format", "best_of", "\ud83d"]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from([CHAT, TEXT]), st.dictionaries(st.sampled_from(names), values, max_size=2))
def test_any_body_is_refused_cleanly_or_survives_a_round_trip(base, fields):
    try:
        request = parse_request(base | fields)
    except RequestError as error:
        sent = json.dumps(error.body(), ensure_ascii=False).encode()
        assert json.loads(sent)["error"]["type"] == "invalid_request_error"
    else:
        line = json.dumps(request.body(), ensure_ascii=False).encode()
        assert parse_request(json.loads(line), url=request.url) == request


def test_an_unused_field_leaves_what_stored_fingerprints_hash_as_it_was():
    request = parse_request(TEXT)
    assert request.body() == TEXT
    assert repr(request) == (
        "Request(model=None, max_tokens=None, n=1, num_beams=1, temperature=1.0, top_p=1.0, "
        "top_k=0, min_p=0.0, seed=None, frequency_penalty=0.0, presence_penalty=0.0, "
        "repetition_penalty=1.0, logit_bias={}, ignore_eos=False, echo=False, messages=(), "
        "prompts=('Hi',), plain=False, stop=(), logprobs=None, json_schema=None)"
    )
    used = {"stop_token_ids": [3], "skip_special_tokens": False, "parse_special_tokens": True}
    for name, value in used.items():
        request = parse_request(TEXT | {name: value})
        assert name in repr(request)
        assert request.body() == TEXT | {name: value}
        assert Request.model_validate_json(request.model_dump_json()) == request
