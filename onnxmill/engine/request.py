"""What a caller asks for: an OpenAI request body or a plain prompt, checked and typed.

Nothing here needs a model. Limits that depend on one are checked when the request is run.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from onnxmill.errors import BadInputError

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"

PLAIN_MAX_TOKENS = 512
CHAT_MAX_TOKENS = 2048
COMPLETIONS_MAX_TOKENS = 16

MAX_N = 128
MAX_CHOICES = 1024
MAX_STOPS = 16
MAX_STOP_LENGTH = 1024
MAX_SCHEMA_BYTES = 256_000
MAX_SCHEMA_DEPTH = 64

# These cannot change an answer.
_BOOKKEEPING = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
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
    "num_beams": (1,),
    "stream": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class RequestError(BadInputError):
    """One request cannot be answered. `code` and `param` are those of an OpenAI error."""

    def __init__(self, message: str, code: str = "invalid_value", param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param

    def body(self) -> dict[str, Any]:
        error = {"message": str(self), "type": "invalid_request_error"}
        return {"error": error | {"param": self.param, "code": self.code}}


class Settings(BaseModel):
    """The fields that a body states just as we keep them, with OpenAI's ranges and defaults."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_N)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # 0 and -1 both mean no limit
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[
        Annotated[int, Field(ge=0, strict=False)], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict)
    ignore_eos: bool = False
    echo: bool = False


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    role: Literal["system", "user", "assistant"]
    content: str
    name: str | None = None


class Request(Settings):
    """A chat (`messages`) or a completion (`prompts`, each raw text or token ids)."""

    messages: tuple[Message, ...] = ()
    prompts: tuple[str | tuple[int, ...], ...] = ()
    # From a string or a simple row. Its one user turn is raw text to a model with no template.
    plain: bool = False
    stop: tuple[str, ...] = ()
    # How many alternatives to list beside each token's log-probability; None for no listing.
    logprobs: int | None = None
    # As JSON text, which keeps the order of its properties and can key a cache.
    json_schema: str | None = None

    @property
    def url(self) -> str:
        return CHAT_URL if self.messages else COMPLETIONS_URL

    @property
    def default_max_tokens(self) -> int:
        if self.plain:
            return PLAIN_MAX_TOKENS
        return CHAT_MAX_TOKENS if self.messages else COMPLETIONS_MAX_TOKENS

    def seeded(self, job_seed: int, row_id: str) -> Self:
        """This request with a seed: its own, or else one that follows from its job and its id."""
        if self.seed is not None:
            return self
        digest = hashlib.sha256(json.dumps([job_seed, row_id]).encode()).digest()
        return self.model_copy(update={"seed": int.from_bytes(digest[:8], signed=True)})

    def body(self) -> dict[str, Any]:
        """An OpenAI body for `url` that asks for the same."""
        body: dict[str, Any] = {}
        if self.messages:
            body["messages"] = [turn.model_dump(exclude_none=True) for turn in self.messages]
        else:
            prompts = [p if isinstance(p, str) else list(p) for p in self.prompts]
            body["prompt"] = prompts[0] if len(prompts) == 1 else prompts
        body |= self.model_dump(
            mode="json", include=set(Settings.model_fields), exclude_defaults=True
        )
        if self.plain:
            body.setdefault("max_tokens", PLAIN_MAX_TOKENS)
        if self.stop:
            body["stop"] = list(self.stop)
        if self.logprobs is not None and self.messages:
            body |= {"logprobs": True, "top_logprobs": self.logprobs}
        elif self.logprobs is not None:
            body["logprobs"] = self.logprobs
        if self.json_schema is not None:
            named = {"name": "answer", "schema": json.loads(self.json_schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body


def parse_request(
    source: str | Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    simple: bool = False,
    raw: bool = False,
    system: str | None = None,
) -> Request:
    """Check a string or a body, with `defaults` filling in the fields that it leaves out.

    A string, and a body marked `simple`, default to greedy decoding and 512 tokens, and their
    prompt is a user turn unless `raw`. Other bodies keep OpenAI's meanings. `system` opens
    every chat that has no system message. `url`, if given, must match the body.
    """
    if isinstance(source, str):
        source, simple = {"prompt": source}, True
    if not isinstance(source, Mapping):
        raise RequestError("A request must be a string or a JSON object.", "invalid_request")
    fields = ({"temperature": 0.0} if simple else {}) | _stated(defaults or {}) | _stated(source)
    _drop_inert(fields)

    messages, prompts = _input(fields, as_chat=simple and not raw)
    if system is not None and messages and messages[0].role != "system":
        messages = (Message(role="system", content=_text(system, "system")), *messages)
    elif system is not None and simple and prompts:
        raise RequestError("A raw prompt has no system message. Put it in the prompt.")
    derived = {
        "messages": messages,
        "prompts": prompts,
        "plain": simple,
        "stop": _stop(fields.pop("stop", [])),
        "logprobs": _logprobs(fields, chat=bool(messages)),
        "json_schema": _json_schema(fields.pop("response_format", {"type": "text"})),
    }
    if unknown := next((name for name in fields if name not in Settings.model_fields), None):
        raise RequestError(
            f"The field {_brief(unknown)} is unknown or not supported here. Remove it.",
            "unsupported_parameter",
            ascii(unknown)[1:-1][:100],
        )
    try:
        request = Request.model_validate(fields | derived)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        raise _invalid(name, f"is {_brief(fault['input'])}. {fault['msg']}") from None
    _check_combination(request, url)
    return request


def _invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"`{param}` {problem}.", param=param)


def _brief(value: object) -> str:
    shown = "a list or an object" if isinstance(value, list | Mapping) else repr(value)
    return shown if len(shown) <= 60 else shown[:57] + "..."


def _stated(body: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that are not null, with the length limit under one name."""
    fields = {name: value for name, value in body.items() if value is not None}
    if "max_completion_tokens" in fields:
        limit = fields.pop("max_completion_tokens")
        if fields.setdefault("max_tokens", limit) != limit:
            raise _invalid("max_tokens", "differs from `max_completion_tokens`. Give only one")
    return fields


def _drop_inert(fields: dict[str, Any]) -> None:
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


def _text(value: object, param: str) -> str:
    if not isinstance(value, str):
        raise _invalid(param, f"must be text, not {_brief(value)}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise _invalid(param, "holds half of a surrogate pair, which is not text") from None
    return value


def _input(
    fields: dict[str, Any], as_chat: bool
) -> tuple[tuple[Message, ...], tuple[str | tuple[int, ...], ...]]:
    messages, prompt = fields.pop("messages", None), fields.pop("prompt", None)
    if (messages is None) == (prompt is None):
        raise RequestError("Give either `messages` or `prompt`.", "invalid_request", "messages")
    if messages is not None:
        if not isinstance(messages, list) or not messages:
            raise _invalid("messages", "must be a list of at least one message")
        return tuple(_message(turn, f"messages[{i}]") for i, turn in enumerate(messages)), ()
    if as_chat:
        return (Message(role="user", content=_text(prompt, "prompt")),), ()
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return (), tuple(_prompt(one) for one in (prompt if several else [prompt]))


def _prompt(prompt: object) -> str | tuple[int, ...]:
    if isinstance(prompt, str):
        return _text(prompt, "prompt")
    if isinstance(prompt, list) and prompt and all(type(t) is int and t >= 0 for t in prompt):
        return tuple(prompt)
    raise _invalid("prompt", "must be text, a list of token ids, or a list of either")


def _message(turn: object, param: str) -> Message:
    if not isinstance(turn, Mapping):
        raise _invalid(param, "must be an object with `role` and `content`")
    stated = {key: value for key, value in turn.items() if value not in (None, [])}
    role, content = stated.pop("role", None), stated.pop("content", None)
    if not isinstance(role, str) or role not in _ROLES:
        raise _invalid(f"{param}.role", f"must be one of {', '.join(_ROLES)}, not {_brief(role)}")
    name = _text(stated.pop("name"), f"{param}.name") if "name" in stated else None
    if stated:
        raise _invalid(param, f"has {_brief(next(iter(stated)))}, which is not supported")
    param += ".content"
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise _invalid(param, "may hold only text parts: no images, audio or files")
        content = "\n".join(_text(part.get("text"), param) for part in content)
    elif content is None and role == "assistant":
        content = ""
    return Message(role=_ROLES[role], content=_text(content, param), name=name)


def _stop(stop: object) -> tuple[str, ...]:
    stops = tuple(_text(s, "stop") for s in (stop if isinstance(stop, list | tuple) else [stop]))
    if len(stops) > MAX_STOPS or not all(0 < len(s) <= MAX_STOP_LENGTH for s in stops):
        raise _invalid("stop", f"takes up to {MAX_STOPS} strings of 1-{MAX_STOP_LENGTH} characters")
    return stops


def _logprobs(fields: dict[str, Any], chat: bool) -> int | None:
    count = fields.pop("logprobs", None)
    param, most = "logprobs", 5
    if chat:
        if not isinstance(count, bool | None):
            raise _invalid("logprobs", "must be true or false in a chat. Count with `top_logprobs`")
        if not count and "top_logprobs" in fields:
            raise _invalid("top_logprobs", "needs `logprobs` to be true")
        param, most = "top_logprobs", 20
        count = fields.pop("top_logprobs", 0) if count else None
    if count is None or (type(count) is int and 0 <= count <= most):
        return count
    raise _invalid(param, f"must be a whole number from 0 to {most}")


def _json_schema(response_format: object) -> str | None:
    match response_format:
        case {"type": "text", **rest} if not rest:
            return None
        case {"type": "json_object", **rest} if not rest:
            return '{"type": "object"}'
        case {"type": "json_schema", "json_schema": {**named}}:
            if extra := named.keys() - {"name", "description", "schema", "strict"}:
                problem = f"has {_brief(min(extra, key=str))} beside `schema`. Put it inside"
                raise _invalid("response_format", problem)
            return _schema_text(named.get("schema", {}))
    raise _invalid(
        "response_format",
        'must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}',
    )


def _schema_text(schema: object) -> str:
    if not isinstance(schema, dict):
        raise _invalid("response_format", "needs a `schema` that is a JSON object")
    level: list[object] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        level = [child for node in level for child in _children(node)]
    if level:
        raise _invalid("response_format", f"has a schema nested over {MAX_SCHEMA_DEPTH} deep")
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError):
        raise _invalid("response_format", "has a schema that is not plain JSON") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise _invalid("response_format", f"has a schema of over {MAX_SCHEMA_BYTES:,} bytes")
    return text


def _children(node: object) -> Iterator[object]:
    if isinstance(node, dict | list):
        yield from node.values() if isinstance(node, dict) else node


def _check_combination(request: Request, url: str | None) -> None:
    if url is not None and url != request.url:
        raise RequestError(
            f"`url` is {_brief(url)}, but this body is for {request.url}. "
            f"We serve {CHAT_URL} with `messages` and {COMPLETIONS_URL} with `prompt`.",
            "invalid_url",
            "url",
        )
    if request.messages and request.echo:
        raise _invalid("echo", "needs a raw `prompt`, not a chat")
    if request.messages and request.max_tokens == 0:
        raise _invalid("max_tokens", "must be at least 1 in a chat")
    if request.n * len(request.prompts) > MAX_CHOICES:
        raise _invalid("prompt", f"times `n` asks for over {MAX_CHOICES:,} choices. Split it")
    if request.ignore_eos and request.json_schema is not None:
        raise _invalid("ignore_eos", "cannot go with `response_format`, which ends with the JSON")
