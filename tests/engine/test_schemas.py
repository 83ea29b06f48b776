"""Random answers to a schema never get stuck, and are valid by the schema as it was given."""

import datetime
import enum
import ipaddress
import json
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Discriminator, Field, Tag, TypeAdapter

from onnxmill.artifact import ModelSpec
from onnxmill.engine.prompt import encode_prompts
from onnxmill.engine.request import RequestError, parse_request
from onnxmill.engine.tokens.tokenizer import Tokenizer


class Day(enum.StrEnum):
    MON = "mon"
    TUE = "tue"
    WED = "wed"


class Disc(BaseModel):
    kind: Literal["disc"] = "disc"
    filled: bool


class Line(BaseModel):
    kind: Literal["line", "ray"] = "line"
    dashed: bool = False


class Group(BaseModel):
    kind: Literal["group"] = "group"
    parts: list[Annotated["Disc | Group", Field(discriminator="kind")]] = Field(max_length=2)


class RedPen(BaseModel):
    kind: Literal["pen"]
    ink: Literal[Day.MON]


class BluePen(BaseModel):
    kind: Literal["pen"]
    ink: Literal[Day.TUE]


class Cat(BaseModel):
    purrs: bool


class Dog(BaseModel):
    barks: bool


class Point(NamedTuple):
    x: int
    y: int = 0


class Tree(BaseModel):
    days: set[Day] = Field(deprecated=True)
    next: "Tree | None" = None


def tagged(union, tag="kind"):
    return Annotated[union, Field(discriminator=tag)]


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


def pet_kind(value):
    return "cat" if "purrs" in value else "dog"


# pydantic itself must accept each answer to these.
EXACT_TYPES = [
    tagged(Disc | Line),
    tagged(Disc | Line) | None,
    tagged(Disc | tagged(RedPen | BluePen, "ink")),
    Group,
    Annotated[Annotated[Cat, Tag("cat")] | Annotated[Dog, Tag("dog")], Discriminator(pet_kind)],
    dict[Day, bool],
    limited(dict[Literal["a", "b", "c"], bool], min_length=1, max_length=2),
    dict[pydantic.UUID4, bool],
    dict[datetime.date, bool],
    dict[limited(str, min_length=2, max_length=4), bool],
    dict[limited(str, pattern="^[a-c+]+$", min_length=2, max_length=5), bool],
    set[Day],
    limited(frozenset[Day], min_length=2),
    limited(set[limited(int, gt=0, le=30)], min_length=2, max_length=3),
    set[str],
    set[Literal[tuple(map(str, range(250)))]],
    set[tuple[bool, bool]],
    tuple[int, Day],
    tuple[()],
    Point,
    Tree,
    limited(int, multiple_of=5, ge=-20, lt=50),
    uuid.UUID,
    pydantic.UUID4,
    pydantic.SecretStr,
    pydantic.Base64Bytes,
    pydantic.IPvAnyAddress,
    pydantic.IPvAnyNetwork,
    ipaddress.IPv4Interface,
    ipaddress.IPv6Network,
    Path,
    bytes,
]
# These have rules that pydantic leaves out of the schema.
LOOSE_TYPES = [
    limited(Decimal, max_digits=5, decimal_places=2, gt=0),
    Fraction,
    tuple[datetime.datetime, datetime.date, datetime.time, datetime.timedelta],
    dict[int, Any],
    pydantic.HttpUrl,
    pydantic.PostgresDsn,
    pydantic.Json[list[int]],
    re.Pattern,
]
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
SCHEMAS = [
    {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!\.$)[0-9.]*$"}]},
    {"type": "string", "pattern": DECIMAL},
    {"oneOf": [{"type": "number"}, {"type": "integer"}, {"type": "boolean"}]},
    {"const": "<|im_end|>"},
    {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 50}},
        "patternProperties": {"^n$": {"multipleOf": 5}},
        "required": ["n"],
        "additionalProperties": False,
    },
]


@pytest.fixture(scope="module")
def language(tiny_fp32):
    return Tokenizer(tiny_fp32), ModelSpec.read(tiny_fp32)


def random_answers(language, schema, count=12):
    tokenizer, spec = language
    # Without a taste for closing what it opens, a random writer would never finish.
    closers = [tokenizer.token_bytes(t) in (b'"', b"}", b"]", b",") for t in range(spec.vocab_size)]
    random = np.random.default_rng(0)
    for _ in range(count):
        constraint, tokens = tokenizer.grammars(spec).constraint(json.dumps(schema)), []
        while not constraint.complete and not set(tokens[-1:]) & set(spec.eos_token_ids):
            weights = constraint.allowed() * np.where(closers, 30 if len(tokens) % 9 else 1, 1)
            tokens.append(int(random.choice(len(weights), p=weights / weights.sum())))
            constraint.advance(tokens[-1])
        yield tokenizer.decode(tokens)


@pytest.mark.parametrize("kind", EXACT_TYPES + LOOSE_TYPES, ids=lambda kind: str(kind)[:60])
def test_what_pydantic_writes_is_answered(language, kind):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    for answer in random_answers(language, schema):
        jsonschema.Draft202012Validator(schema).validate(json.loads(answer))
        if kind in EXACT_TYPES:
            adapter.validate_json(answer)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_other_shapes_are_answered(language, schema):
    for answer in random_answers(language, schema):
        jsonschema.Draft202012Validator(schema).validate(json.loads(answer))


def test_narrowing_keeps_the_choices(language):
    def answers(kind):
        return list(map(json.loads, random_answers(language, TypeAdapter(kind).json_schema(), 60)))

    assert {shape["kind"] for shape in answers(tagged(Disc | Line))} == {"disc", "line", "ray"}
    assert {len(days) for days in answers(set[Day])} == {0, 1, 2, 3}
    assert {day for days in answers(dict[Day, bool]) for day in days} == set(Day)


def test_a_tag_with_a_default_is_stated_beside_a_required_one(language):
    adapter = TypeAdapter(tagged(Line | RedPen))
    for answer in random_answers(language, adapter.json_schema()):
        adapter.validate_json(answer)


def test_a_schema_that_needs_no_narrowing_keeps_every_member(language):
    def holding(**properties):
        closed = {"type": "object", "additionalProperties": False}
        return closed | {"properties": properties, "required": list(properties)}

    by_type = [{"type": "null"}, holding(a={"type": "boolean"}), holding(a={"type": "null"})]
    pen = TypeAdapter(tagged(RedPen | BluePen, "ink")).json_schema()
    schema = {"$defs": pen.pop("$defs"), **holding(discriminator={"oneOf": by_type}, pen=pen)}
    assert any('{"a": null}' in answer for answer in random_answers(language, schema, 60))


def test_keys_that_no_text_can_be_get_a_warning(language, caplog):
    schema = TypeAdapter(dict[enum.IntEnum("Stars", "ONE TWO"), bool]).json_schema()
    assert set(random_answers(language, schema)) == {"{}"}
    assert "stays empty" in caplog.text


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"properties": {"a": {"not": {}}}}, "`not` at #/properties/a is not supported"),
        ({"anyOf": [{"type": "string", "pattern": "(?=a)"}, {"type": "null"}]}, "lookaround"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "could fit at once"),
        ({"items": {"type": "string"}, "uniqueItems": True, "minItems": 2}, "Use a plain list"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "no value can satisfy it"),
        ({"type": "number", "minimum": -1e308, "maximum": 1e308}, "too large to spell out"),
        ({"$ref": "#/$defs/none"}, "names no part of it"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"items": {"properties": {str(i): {} for i in range(500)}}}, "optional keys"),
        ({"type": "sonnet"}, "not valid JSON Schema"),
        ({"properties": 1}, "wrong kind"),
    ],
)
def test_what_cannot_be_answered_is_found_without_weights(language, schema, reason):
    asked = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    with pytest.raises(RequestError, match=re.escape(reason)) as caught:
        encode_prompts(parse_request("Hi", {"response_format": asked}), *language)
    assert caught.value.code == "invalid_json_schema"
