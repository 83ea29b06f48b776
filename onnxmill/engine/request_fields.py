"""The fields of an OpenAI body that come in several shapes, each read into one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel

from onnxmill.engine.json_fields import json_text
from onnxmill.engine.request_scalars import as_meant
from onnxmill.engine.tool_fields import EarlierCall, read_earlier_calls
from onnxmill.errors import RequestError, brief, invalid
from onnxmill.system.versioned import Frozen

MAX_STOPS = 16
MAX_STOP_LENGTH = 1024

# These cannot change an answer.
_BOOKKEEPING = frozenset(
    {
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "stream_options",
        "user",
    }
)
# Features that we lack, each with the values that do not ask for it.
_SWITCHED_OFF: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "stream": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
}
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
# A turn may carry any notes of its owner's, but without one of these it would mean something else.
_UNSUPPORTED_IN_TURN = (
    *("function_call", "function_calls", "tools", "functions"),
    *("audio", "image", "images", "videos", "files", "attachments", "prefix", "partial"),
)
_ROLE_WITH = {"tool_calls": "assistant", "tool_call_id": "tool"}
# What a reply with no content may hold. Any other key may be its content, under another name.
_IN_EMPTY_REPLY = frozenset({"role", "name", "reasoning", "reasoning_content", "weight", "id"})


class Message(Frozen):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    tool_calls: tuple[EarlierCall, ...] | None = None
    tool_call_id: str | None = None
    # Kept only beside calls, where templates give the model its train of thought back.
    reasoning_content: str | None = None

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """The gate's stored fingerprints hash this, so the later fields show only when set."""
        shown = super().__repr_args__()
        return ((name, value) for name, value in shown if value is not None or name == "name")

    def for_template(self) -> dict[str, Any]:
        turn = self.model_dump(mode="json", exclude_none=True)
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        if self.reasoning_content and not self.content:  # gpt-oss's name, and it takes only one
            turn["thinking"] = self.reasoning_content
        return turn


def stated_fields(body: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are not null, as meant, with the length limit under one name."""
    fields = {name: as_meant(name, value) for name, value in body.items() if value is not None}
    if "max_completion_tokens" in fields:
        limit = fields.pop("max_completion_tokens")
        if fields.setdefault("max_tokens", limit) != limit:
            raise invalid("max_tokens", "differs from `max_completion_tokens`. Give only one")
    return fields


def drop_inert(fields: dict[str, Any]) -> None:
    if fields.get("best_of") == fields.get("n"):
        fields.pop("best_of", None)
    for name in _BOOKKEEPING.intersection(fields):
        del fields[name]
    for name, off in _SWITCHED_OFF.items():
        if name in fields and fields.pop(name) not in off:
            raise RequestError(
                f"`{name}` is not supported. Remove it, or set it to {json.dumps(off[0])}.",
                "unsupported_parameter",
                name,
            )


def read_text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise invalid(param, f"must be text, not {brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise invalid(param, "holds half of a surrogate pair, which is not text") from None
    return value


def take_input(
    fields: dict[str, Any], as_chat: bool
) -> tuple[tuple[Message, ...], tuple[str | tuple[int, ...], ...]]:
    messages, prompt = fields.pop("messages", None), fields.pop("prompt", None)
    if (messages is None) == (prompt is None):
        raise RequestError("Give either `messages` or `prompt`.", "invalid_request", "messages")
    if messages is not None:
        if not isinstance(messages, list) or not messages:
            raise invalid("messages", "must be a list of at least one message")
        return tuple(_message(turn, f"messages[{i}]") for i, turn in enumerate(messages)), ()
    if as_chat:
        return (Message(role="user", content=read_text(prompt, "prompt")),), ()
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return (), tuple(_prompt(one) for one in (prompt if several else [prompt]))


def _prompt(prompt: object) -> str | tuple[int, ...]:
    if isinstance(prompt, str):
        return read_text(prompt, "prompt")
    if isinstance(prompt, list) and prompt and all(type(t) is int and t >= 0 for t in prompt):
        return tuple(prompt)
    raise invalid("prompt", "must be text, a list of token ids, or a list of either")


def _message(turn: object, param: str) -> Message:
    if isinstance(turn, BaseModel):  # such as the `openai` client's reply
        turn = dict(turn)
    if not isinstance(turn, Mapping):
        raise invalid(param, "must be an object with `role` and `content`")
    stated = {key: value for key, value in turn.items() if value not in (None, [])}
    role, content = stated.get("role"), stated.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{param}.role", f"must be one of {', '.join(_ROLES)}, not {brief(role)}")
    texts = {
        key: read_text(stated[key], f"{param}.{key}")
        for key in ("name", "tool_call_id")
        if key in stated and (key == "name" or role == "tool")
    }
    if key := next((key for key in _UNSUPPORTED_IN_TURN if stated.get(key)), None):
        raise invalid(param, f"has `{key}`, which is not supported. Put what it says in `content`")
    if key := next((k for k in _ROLE_WITH if stated.get(k) and role != _ROLE_WITH[k]), None):
        raise invalid(param, f"has `{key}`, so its role must be {_ROLE_WITH[key]}")
    calls = read_earlier_calls(stated["tool_calls"], param) if stated.get("tool_calls") else None
    if calls:
        content = content or ""
        if reasoning := stated.get("reasoning_content") or stated.get("reasoning"):
            texts["reasoning_content"] = read_text(reasoning, f"{param}.reasoning_content")
    elif role == "assistant" and not content and stated.get("refusal"):
        content = stated["refusal"]
    elif role == "assistant" and content is None:
        if others := [key for key in stated if key not in _IN_EMPTY_REPLY and stated[key]]:
            raise invalid(param, f"has {brief(others[0])} but no `content`. Put its text there")
        content = ""
    content = _content(content, f"{param}.content")
    return Message(role=_ROLES[role], content=content, tool_calls=calls, **texts)


def _content(content: object, param: str) -> str:
    if not isinstance(content, list):
        return read_text(content, param)
    if not all(isinstance(p, Mapping) and p.get("type") in ("text", "refusal") for p in content):
        raise invalid(param, "may hold only text parts: no images, audio or files")
    return "\n".join(read_text(part.get(part["type"]), param) for part in content)


def read_stop(stop: object) -> tuple[str, ...]:
    listed = stop if isinstance(stop, list | tuple) else [stop]
    stops = tuple(read_text(one, "stop") for one in listed)
    if len(stops) > MAX_STOPS or not all(0 < len(s) <= MAX_STOP_LENGTH for s in stops):
        raise invalid("stop", f"takes up to {MAX_STOPS} strings of 1-{MAX_STOP_LENGTH} characters")
    return stops


def take_logprobs(fields: dict[str, Any], chat: bool) -> int | None:
    count = fields.pop("logprobs", None)
    param, most = "logprobs", 5
    if chat:
        if not isinstance(count, bool | None):
            raise invalid("logprobs", "must be true or false in a chat. Count with `top_logprobs`")
        if not count and "top_logprobs" in fields:
            raise invalid("top_logprobs", "needs `logprobs` to be true")
        param, most = "top_logprobs", 20
        count = fields.pop("top_logprobs", 0) if count else None
    if count is None or (type(count) is int and 0 <= count <= most):
        return count
    raise invalid(param, f"must be a whole number from 0 to {most}")


def read_json_schema(response_format: object) -> str | None:
    match response_format:
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return '{"type": "object"}'
        case {"type": "json_schema", "json_schema": {**named}}:
            if extra := named.keys() - {"name", "description", "schema", "strict"}:
                problem = f"has {brief(min(extra, key=str))} beside `schema`. Put it inside"
                raise invalid("response_format", problem)
            return _schema_text(named.get("schema", {}))
    raise invalid(
        "response_format",
        'must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}',
    )


def _schema_text(schema: object) -> str:
    if not isinstance(schema, dict):
        raise invalid("response_format", "needs a `schema` that is a JSON object")
    return json_text(schema, "response_format", "a schema")
