"""A finished answer, and its form as an OpenAI response body."""

from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before bias, penalties and temperature."""

    token_id: int
    utf8: bytes  # may be part of a character
    logprob: float
    top: tuple["Logprob", ...] = ()
    text_offset: int = 0

    @property
    def token(self) -> str:
        try:
            return self.utf8.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.utf8)


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object

    def body(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Choice:
    index: int
    text: str
    # Everything that was generated, so also the end token or the stop string's tokens.
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = None
    probabilities: dict[str, float] | None = None  # by label, if the request has labels
    reasoning: str | None = None
    reasoning_tokens: int = 0  # They count among `token_ids`.
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, as OpenAI gives it and as a later request takes it back."""
        calls = [call.body() for call in self.tool_calls]
        content = None if calls and not self.text else self.text
        message = {"role": "assistant", "content": content, "refusal": None}
        return message | reasoning_body(self.reasoning) | ({"tool_calls": calls} if calls else {})


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # They count among `completion_tokens`.

    @classmethod
    def of(cls, prompt_tokens: int, choices: list[Choice]) -> Self:
        generated = sum(len(choice.token_ids) for choice in choices)
        return cls(prompt_tokens, generated, sum(choice.reasoning_tokens for choice in choices))

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def body(self) -> dict[str, Any]:
        details = {"completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens}}
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.total_tokens,
            **(details if self.reasoning_tokens else {}),
        }


@dataclass(frozen=True, slots=True)
class Completion:
    """All choices of one request. Its properties are those of the first."""

    choices: list[Choice]
    usage: Usage
    chat: bool

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def probabilities(self) -> dict[str, float] | None:
        return self.choices[0].probabilities

    @property
    def reasoning(self) -> str | None:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message

    def body(self, id: str, model: str, created: int) -> dict[str, Any]:
        """OpenAI's response. `id` gets the endpoint's prefix; `created` is in Unix seconds."""
        choices = [_choice_body(choice, self.chat) for choice in self.choices]
        return envelope(id, model, created, chat=self.chat) | {
            "choices": choices,
            "usage": self.usage.body(),
        }


def envelope(
    id: str, model: str, created: int, *, chat: bool, streamed: bool = False
) -> dict[str, Any]:
    """The fields that open a response, and each chunk of a stream."""
    chat_object = "chat.completion.chunk" if streamed else "chat.completion"
    return {
        "id": f"chatcmpl-{id}" if chat else f"cmpl-{id}",
        "object": chat_object if chat else "text_completion",
        "created": created,
        "model": model,
    }


def reasoning_body(reasoning: str | None) -> dict[str, str]:
    """Under vLLM's name, and under the one that it had before and other servers still have."""
    return {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}


def logprobs_body(entries: list[Logprob] | None, chat: bool) -> dict[str, Any] | None:
    if entries is None:
        return None
    if chat:
        content = [
            _chat_logprob(entry) | {"top_logprobs": [_chat_logprob(other) for other in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "text_offset": [entry.text_offset for entry in entries],
        "top_logprobs": [{e.token: e.logprob for e in (*entry.top, entry)} for entry in entries],
    }


def _choice_body(choice: Choice, chat: bool) -> dict[str, Any]:
    return {
        "index": choice.index,
        **({"message": choice.message} if chat else {"text": choice.text}),
        "logprobs": logprobs_body(choice.logprobs, chat),
        "finish_reason": choice.finish_reason,
        **({"probabilities": choice.probabilities} if choice.probabilities else {}),
    }


def _chat_logprob(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.utf8)}
