"""The sampling options. Each is a request's field, and a job's flag and flow parameter."""

import json
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

_TokenId = Annotated[int, Field(ge=0, strict=True)]
_TokenKey = Annotated[int, Field(ge=0, strict=False)]  # JSON's keys are text.


class SamplingFields(BaseModel):
    """The fields that a body states just as we keep them, with OpenAI's ranges and defaults."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0, description="The most tokens in an answer.")
    n: int = Field(1, ge=1, le=128, description="Answers per row.")
    num_beams: int = Field(1, ge=1, le=32, description="Beam search with this many beams.")
    temperature: float = Field(1.0, ge=0, le=2, description="0 is greedy.")
    top_p: float = Field(1.0, ge=0, le=1, description="Sample from this much of the probability.")
    top_k: int = Field(0, ge=-1, description="Sample from this many tokens; 0 or -1 for all.")
    min_p: float = Field(0.0, ge=0, le=1, description="Drop tokens this far below the likeliest.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    frequency_penalty: float = Field(0.0, ge=-2, le=2, description="For each use of a token.")
    presence_penalty: float = Field(0.0, ge=-2, le=2, description="For any use of a token.")
    repetition_penalty: float = Field(1.0, ge=0.01, le=100, description="1 is none.")
    logit_bias: dict[_TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, description='JSON by token id: {"42": -100}.'
    )
    ignore_eos: bool = Field(False, description="Go on past the model's end token.")
    echo: bool = Field(False, description="Repeat each raw prompt before its answer.")
    stop_token_ids: tuple[_TokenId, ...] = Field(
        (), max_length=256, strict=False, description="Tokens that end an answer. Repeatable."
    )
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of answers.")
    parse_special_tokens: bool = Field(
        False, description="Read the chat template's own tokens out of messages and cells."
    )


def or_one(item: Any) -> BeforeValidator:
    """Lets a single item stand for a list."""
    return BeforeValidator(
        lambda given: [given] if isinstance(given, str | int) else given, list[item] | item | None
    )


def or_object(value: Any) -> BeforeValidator:
    """Lets an object stand for its JSON text."""
    return BeforeValidator(_as_json_text, str | dict[str, value] | None)


def or_list(item: Any) -> BeforeValidator:
    """Lets a list stand for its JSON text."""
    return BeforeValidator(_as_json_text, str | list[item] | None)


def _as_json_text(given: object) -> object:
    return json.dumps(given, default=str) if isinstance(given, dict | list) else given


def as_row_default(name: str) -> tuple[Any, Any]:
    """A field as a job takes it: optional, and in a flag's form. The request checks its limits."""
    field, kind = SamplingFields.model_fields[name], get_type_hints(SamplingFields)[name]
    if kind is bool:
        return kind, Field(field.default, description=field.description)
    if get_origin(kind) is tuple:
        item = get_args(kind)[0]
        kind = Annotated[list[item] | None, or_one(item)]  # type: ignore[valid-type]
    elif get_origin(kind) is dict:
        kind = Annotated[str | None, or_object(get_args(kind)[1])]
    else:
        kind |= None
    ends = [getattr(r, end) for r in field.metadata for end in ("ge", "le") if hasattr(r, end)]
    span = " From {} to {}.".format(*ends) if len(ends) == 2 else ""
    return kind, Field(None, description=f"{field.description}{span}")
