"""A finished answer, and its form as an OpenAI response body."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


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
class Choice:
    index: int
    text: str
    # Everything that was generated, so also the end token or the stop string's tokens.
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Completion:
    """All choices of one request. `text`, `token_ids` and `finish_reason` are the first's."""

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

    def body(self, id: str, model: str, created: int) -> dict[str, Any]:
        """OpenAI's response. `id` gets the endpoint's prefix; `created` is in Unix seconds."""
        render = _chat_choice if self.chat else _text_choice
        return {
            "id": f"chatcmpl-{id}" if self.chat else f"cmpl-{id}",
            "object": "chat.completion" if self.chat else "text_completion",
            "created": created,
            "model": model,
            "choices": [
                {"index": choice.index, **render(choice), "finish_reason": choice.finish_reason}
                for choice in self.choices
            ],
            "usage": {
                "prompt_tokens": self.usage.prompt_tokens,
                "completion_tokens": self.usage.completion_tokens,
                "total_tokens": self.usage.total_tokens,
            },
        }


def _chat_choice(choice: Choice) -> dict[str, Any]:
    message = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.logprobs is None:
        return {"message": message, "logprobs": None}
    content = [
        _chat_logprob(entry) | {"top_logprobs": [_chat_logprob(other) for other in entry.top]}
        for entry in choice.logprobs
    ]
    return {"message": message, "logprobs": {"content": content, "refusal": None}}


def _chat_logprob(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.utf8)}


def _text_choice(choice: Choice) -> dict[str, Any]:
    if choice.logprobs is None:
        return {"text": choice.text, "logprobs": None}
    logprobs = {
        "tokens": [entry.token for entry in choice.logprobs],
        "token_logprobs": [entry.logprob for entry in choice.logprobs],
        "text_offset": [entry.text_offset for entry in choice.logprobs],
        "top_logprobs": [
            {e.token: e.logprob for e in (*entry.top, entry)} for entry in choice.logprobs
        ],
    }
    return {"text": choice.text, "logprobs": logprobs}
