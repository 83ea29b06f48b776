"""Tool calls are read from each family's form, and held to their schemas when one is required."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.engine.request import RequestError, parse_request
from onnxmill.engine.tool_fields import function_choice
from tests.chat.speaker import QUESTION, TOOLS, WEATHER, held_to

ARGUMENTS = {"city": "7", "days": 2}
JSON = json.dumps(ARGUMENTS)
FIRST, SECOND = f'{{"name": "weather", "arguments": {JSON}}}', '{"name": "clock", "arguments": {}}'
HERMES = f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"
THOUGHT = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
BOTH = [("weather", ARGUMENTS), ("clock", {})]
WRITTEN = [
    ("qwen3", f"<think>\nHm\n</think>\n\n{HERMES}", BOTH),
    ("smollm3", HERMES, BOTH),
    (
        "qwen3.5",
        "Hm\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
        BOTH,
    ),
    ("granite", f"<|tool_call|>[{FIRST}, {SECOND}]", BOTH),
    ("mistral", f"[TOOL_CALLS] [{FIRST}, {SECOND}]", BOTH),
    ("ministral", f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]clock[ARGS]{{}}", BOTH),
    ("phi", f"<|tool_call|>[{FIRST}, {SECOND}]<|/tool_call|>", BOTH),
    ("phi", f"functools[{FIRST}]", BOTH[:1]),
    ("llama", f'{{"name": "weather", "parameters": {JSON}}}', BOTH[:1]),
    ("llama", f"<|python_tag|>{FIRST}; {SECOND}", BOTH),
    (
        "gemma",
        '<|tool_call>call:weather{city:<|"|>7<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:clock{}<tool_call|>",
        BOTH,
    ),
    (
        "harmony",
        f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        BOTH[:1],
    ),
    ("harmony", f"{THOUGHT} to=functions.clock<|channel|>commentary json<|message|>{{}}", BOTH[1:]),
]
WITH_TOOLS = sorted({family for family, *_ in WRITTEN})


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


@pytest.mark.parametrize(("family", "text", "expected"), WRITTEN)
def test_calls_are_read(speaker, family, text, expected):
    said = speaker(family).say(text, tools=TOOLS)
    assert (calls_of(said), said.finish_reason) == (expected, "tool_calls")
    assert said.message["content"] is None
    assert len({call.id for call in said.tool_calls}) == len(expected)
    assert speaker(family).say(text, tools=TOOLS).tool_calls == said.tool_calls
    one = speaker(family).say(text, tools=TOOLS, parallel_tool_calls=False)
    assert calls_of(one) == expected[:1]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_required_call_fits_its_schema_whatever_the_model_wants(speaker, family):
    said = speaker(family).say("No.", tools=TOOLS, tool_choice=function_choice("weather"))
    [(name, arguments)] = calls_of(said)
    assert (name, said.text, said.finish_reason) == ("weather", "", "tool_calls")
    jsonschema.validate(arguments, WEATHER)
    assert calls_of(speaker(family).say("No.", tools=TOOLS, tool_choice="required"))


def test_the_model_chooses_which_required_calls_to_make(speaker):
    fields = {"tools": TOOLS, "tool_choice": "required", "thinking": False}
    assert calls_of(speaker("qwen3").say(HERMES, **fields)) == BOTH
    assert calls_of(speaker("qwen3").say(HERMES, **fields, parallel_tool_calls=False)) == BOTH[:1]


@pytest.mark.parametrize(
    ("family", "opening"),
    [
        ("smollm3", "<tool_call>"),
        ("granite", "<|tool_call|>"),
        ("granite", "<tool_call>"),  # as Granite 3.1 really writes it, in several tokens
        ("llama", "<|python_tag|>"),
    ],
)
def test_a_strict_tool_is_held_once_the_model_calls_it(speaker, family, opening):
    strict = [{"name": "weather", "parameters": WEATHER, "strict": True}]
    said = speaker(family).say(f"Look. {opening}nonsense", tools=strict)
    assert said.text == "Look. "
    jsonschema.validate(calls_of(said)[0][1], WEATHER)
    assert speaker(family).say("No need.", tools=strict).text == "No need."


@pytest.mark.parametrize(
    ("family", "answer", "call"),
    [
        ("qwen3", "<think>Hm</think>\n\nJSON", f"<think>Hm</think>\n\n{HERMES}"),
        ("llama", "JSON", f'{{"name": "weather", "parameters": {JSON}}}'),
        ("harmony", f"{THOUGHT}<|channel|>final<|message|>JSON", WRITTEN[-2][1]),
    ],
)
def test_beside_a_response_format_a_turn_is_calls_or_json(speaker, family, answer, call):
    fields = {"tools": TOOLS} | held_to({"type": "object"})
    answer = answer.replace("JSON", named := '{"name": "Bern", "size": 1}')
    assert speaker(family).say(answer, **fields).text == named
    assert calls_of(speaker(family).say(call, **fields))[0] == BOTH[0]


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "clock", "arguments": [1]}\n</tool_call>',
        '<tool_call>\n{"name": "clock", "arguments": {"a": NaN}}\n</tool_call>',
        'Écoute: <tool_call>\n{"name": "clock", "argu',
        "<tool_call>" + "[" * 50,
    ],
)
def test_what_only_looks_like_a_call_comes_back_as_text(speaker, text):
    said = speaker("smollm3").say(text, tools=TOOLS, logprobs=True)
    assert (said.text, said.tool_calls, said.finish_reason) == (text, (), "stop")


def test_text_around_calls_is_kept_and_a_stop_string_spares_them(speaker):
    said = speaker("smollm3").say(f"Één. {HERMES}Done, now", tools=TOOLS, stop=",")
    assert (said.text, calls_of(said)) == ("Één. Done", BOTH)


@pytest.mark.parametrize("family", ["smollm3", "gemma", "qwen3.5"])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*'a é"{}[],:\\\n1', "null", "<b>"])).map("".join))
def test_any_text_survives_as_an_argument(speaker, family, city):
    text = {
        "smollm3": "<tool_call>" + json.dumps({"name": "weather", "arguments": {"city": city}}),
        "gemma": f'<|tool_call>call:weather{{city:<|"|>{city}<|"|>}}<tool_call|>',
        "qwen3.5": f"<tool_call><function=weather><parameter=city>\n{city}\n</parameter>"
        "</function>",
    }[family]
    said = speaker(family).say(text, tools=TOOLS, thinking=False)
    assert calls_of(said) == [("weather", {"city": city})]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_call_and_its_result_go_back_to_the_model(speaker, family):
    model = speaker(family)
    said = model.say("", tools=TOOLS, tool_choice=function_choice("weather"))
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Sleet"}
    body = {"messages": [*QUESTION, said.message, result], "tools": TOOLS}
    offer, _, rest = model.spelled(model.prompt(**body)).partition("user\nHi")
    assert "clock" in offer
    assert rest.index("weather") < rest.index("Sleet")
    request = parse_request(body | {"tool_choice": function_choice("clock")})
    assert parse_request(request.body()) == request
    assert type(request).model_validate_json(request.model_dump_json()) == request


def test_with_the_choice_none_no_tool_is_offered(speaker):
    for model in (speaker("qwen3"), speaker("plain")):
        assert model.prompt(tools=TOOLS, tool_choice="none") == model.prompt()


@pytest.mark.parametrize(
    ("family", "fields", "advice"),
    [
        ("plain", {"tools": TOOLS}, "has no place for tools"),
        ("plain", {"messages": [{"role": "tool", "content": "a"}]}, "has no place for tools"),
        ("unknown calls", {"tools": TOOLS}, "that we cannot read"),
        (
            "qwen3",
            {"tools": [{"name": "odd", "parameters": {"not": {}}}], "tool_choice": "required"},
            "schema of odd cannot be enforced",
        ),
    ],
)
def test_tools_that_cannot_work_are_refused(speaker, family, fields, advice):
    with pytest.raises(RequestError, match=advice) as caught:
        speaker(family).prompt(**fields)
    assert caught.value.param == "tools"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": "weather"}, "tools"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"name": "a b"}]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "tools"),
        ({"tools": [{"name": "a", "description": "\ud83d"}]}, "tools"),
        ({"tools": TOOLS, "labels": ["a", "b"]}, "tools"),
        ({"tools": TOOLS, "num_beams": 2}, "tools"),
        ({"tools": TOOLS, "messages": None, "prompt": "Hi"}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": function_choice("news")}, "tool_choice"),
        ({"messages": [{"role": "user", "content": "a", "tool_call_id": "1"}]}, "messages[0]"),
    ],
)
def test_a_bad_field_is_named(fields, param):
    with pytest.raises(RequestError) as caught:
        parse_request({"messages": QUESTION} | fields)
    assert caught.value.param == param
