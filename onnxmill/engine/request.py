"""What a caller asks for: an OpenAI request body or a plain prompt, checked and typed.

Nothing here needs a model. Limits that depend on one are checked when the request is run.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import ValidationError

from onnxmill.config.chat import CHAT_SWITCHES, Effort
from onnxmill.config.sampling import SamplingFields
from onnxmill.engine.chat_fields import check_chat_fields, take_chat_fields
from onnxmill.engine.label_fields import check_beside_labels, take_labels
from onnxmill.engine.request_fields import (
    Message,
    drop_inert,
    read_json_schema,
    read_stop,
    read_text,
    stated_fields,
    take_input,
    take_logprobs,
)
from onnxmill.engine.tool_fields import argument_schemas, function_choice
from onnxmill.errors import RequestError, brief, invalid

__all__ = ["CHAT_URL", "COMPLETIONS_URL", "Message", "Request", "RequestError", "parse_request"]

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"

PLAIN_MAX_TOKENS = 512
CHAT_MAX_TOKENS = 2048
COMPLETIONS_MAX_TOKENS = 16

MAX_CHOICES = 1024

# The gate's stored fingerprints hash a request's repr, which had these fields. Never add to them.
_ALWAYS_SHOWN = {
    *("model", "max_tokens", "n", "num_beams", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "ignore_eos"),
    *("echo", "messages", "prompts", "plain", "stop", "logprobs", "json_schema"),
}


class Request(SamplingFields):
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
    # The answer is the likeliest of these.
    labels: tuple[str, ...] = ()

    # These mean what `ChatSettings` says. The two that hold JSON are text.
    thinking: bool | None = None
    reasoning_effort: Effort | None = None
    separate_reasoning: bool = True
    chat_template_kwargs: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    tools: str | None = None
    parallel_tool_calls: bool = True
    # What `tool_choice` asked for.
    requires_call: bool = False
    named_function: str | None = None

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        shown = _ALWAYS_SHOWN.union(self.model_dump(exclude_defaults=True))
        return ((name, value) for name, value in super().__repr_args__() if name in shown)

    @property
    def url(self) -> str:
        return CHAT_URL if self.messages else COMPLETIONS_URL

    @property
    def default_max_tokens(self) -> int:
        if self.plain:
            return PLAIN_MAX_TOKENS
        return CHAT_MAX_TOKENS if self.messages else COMPLETIONS_MAX_TOKENS

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """The schema of each tool's arguments, by its name."""
        return argument_schemas(self.tools) if self.tools else {}

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(t.tool_calls or t.role == "tool" for t in self.messages)

    @property
    def holds_answer(self) -> bool:
        """Whether the answer must take a given form, from its first token on."""
        return bool(self.json_schema is not None or self.labels or self.requires_call)

    @property
    def needs_template(self) -> bool:
        """False for the lone turn of a simple row, which a base model reads as raw text."""
        steered = self.thinking or self.reasoning_effort or self.chat_template_kwargs or self.tools
        return bool(steered) or not self.plain or [t.role for t in self.messages] != ["user"]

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
            body["messages"] = [t.model_dump(mode="json", exclude_none=True) for t in self.messages]
            body |= self._chat_fields()
        else:
            prompts = [p if isinstance(p, str) else list(p) for p in self.prompts]
            body["prompt"] = prompts[0] if len(prompts) == 1 else prompts
        body |= self.model_dump(
            mode="json", include=set(SamplingFields.model_fields), exclude_defaults=True
        )
        if self.plain:
            body.setdefault("max_tokens", PLAIN_MAX_TOKENS)
        if self.stop:
            body["stop"] = list(self.stop)
        if self.labels:
            body["labels"] = list(self.labels)
        if self.logprobs is not None and self.messages:
            body |= {"logprobs": True, "top_logprobs": self.logprobs}
        elif self.logprobs is not None:
            body["logprobs"] = self.logprobs
        if self.json_schema is not None:
            named = {"name": "answer", "schema": json.loads(self.json_schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body

    def _chat_fields(self) -> dict[str, Any]:
        fields = self.model_dump(
            include={*CHAT_SWITCHES, "reasoning_effort"}, exclude_defaults=True
        )
        for name in ("chat_template_kwargs", "tools"):
            if text := getattr(self, name):
                fields[name] = json.loads(text)
        if self.requires_call:
            named = self.named_function
            fields["tool_choice"] = function_choice(named) if named else "required"
        return fields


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
    if url not in (None, CHAT_URL, COMPLETIONS_URL):
        raise _wrong_url(f"`url` is {brief(url)}, a route that is not served.")
    if isinstance(source, str):
        source, simple = {"prompt": source}, True
    if not isinstance(source, Mapping):
        raise RequestError("A request must be a string or a JSON object.", "invalid_request")
    fields = stated_fields(defaults or {}) | stated_fields(source)
    if simple or fields.get("num_beams", 1) != 1:
        fields.setdefault("temperature", 0.0)
    drop_inert(fields)

    messages, prompts = take_input(fields, as_chat=simple and not raw)
    if system is not None and messages and messages[0].role != "system":
        messages = (Message(role="system", content=read_text(system, "system")), *messages)
    elif system is not None and simple and prompts:
        raise RequestError("A raw prompt has no system message. Put it in the prompt.")
    derived = {
        "labels": take_labels(fields),
        "messages": messages,
        "prompts": prompts,
        "plain": simple,
        "stop": read_stop(fields.pop("stop", [])),
        "logprobs": take_logprobs(fields, chat=bool(messages)),
        "json_schema": read_json_schema(fields.pop("response_format", {"type": "text"})),
        **take_chat_fields(fields, chat=bool(messages)),
    }
    if unknown := next((name for name in fields if name not in SamplingFields.model_fields), None):
        raise RequestError(
            f"The field {brief(unknown)} is unknown or not supported here. Remove it.",
            "unsupported_parameter",
            ascii(unknown)[1:-1][:100],
        )
    try:
        request = Request.model_validate(fields | derived)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        raise invalid(name, f"is {brief(fault['input'])}. {fault['msg']}") from None
    _check_combination(request, url)
    return request


def _wrong_url(problem: str) -> RequestError:
    served = f"We serve {CHAT_URL} with `messages` and {COMPLETIONS_URL} with `prompt`."
    return RequestError(f"{problem} {served}", "invalid_url", "url")


def _check_combination(request: Request, url: str | None) -> None:
    if url is not None and url != request.url:
        raise _wrong_url(f"`url` is {brief(url)}, but this body is for {request.url}.")
    if request.messages and request.echo:
        raise invalid("echo", "needs a raw `prompt`, not a chat")
    if request.messages and request.max_tokens == 0:
        raise invalid("max_tokens", "must be at least 1 in a chat")
    for name, count in (("n", request.n), ("num_beams", request.num_beams)):
        if count * len(request.prompts) > MAX_CHOICES:
            problem = f"times `{name}` asks for over {MAX_CHOICES:,} choices. Split it"
            raise invalid("prompt", problem)
    if request.ignore_eos and request.json_schema is not None:
        raise invalid("ignore_eos", "cannot go with `response_format`, which ends with the JSON")
    check_chat_fields(dict(request))
    if request.labels:
        check_beside_labels(dict(request))
    if request.num_beams > 1:
        _check_beam_search(request)


def _check_beam_search(request: Request) -> None:
    if request.n > request.num_beams:
        raise invalid("n", "cannot exceed `num_beams`, since each choice is one of the beams")
    asked = {
        "temperature": request.temperature > 0,
        "frequency_penalty": request.frequency_penalty != 0,
        "presence_penalty": request.presence_penalty != 0,
        "logprobs": request.logprobs is not None,
        "response_format": request.json_schema is not None,
    }
    if name := next((name for name in asked if asked[name]), None):
        message = f"`{name}` cannot go with `num_beams`. Remove one of them."
        raise RequestError(message, "unsupported_parameter", name)
