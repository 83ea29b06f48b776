"""What a choice has gained since the last step, and its form in OpenAI's stream."""

from dataclasses import dataclass
from typing import Any

from onnxmill.engine.choice_writer import ChoiceWriter
from onnxmill.engine.completion import FinishReason, Logprob, logprobs_body


@dataclass(frozen=True)
class Delta:
    index: int
    first: bool
    text: str
    logprobs: list[Logprob] | None
    finish_reason: FinishReason | None

    def bodies(self, chat: bool) -> list[dict[str, Any]]:
        """Each is the `choices[0]` of one chunk. A chat's role and its end have their own."""
        plain = {"index": self.index, "logprobs": None, "finish_reason": None}
        scored = plain | {"logprobs": logprobs_body(self.logprobs, chat)}
        if not chat:
            return [scored | {"text": self.text, "finish_reason": self.finish_reason}]
        bodies: list[dict[str, Any]] = []
        if self.first:
            bodies.append(plain | {"delta": {"role": "assistant", "content": ""}})
        if self.text or self.logprobs:
            bodies.append(scored | {"delta": {"content": self.text}})
        if self.finish_reason:
            bodies.append(plain | {"delta": {}, "finish_reason": self.finish_reason})
        return bodies


class DeltaReader:
    def __init__(self, writer: ChoiceWriter) -> None:
        self._writer = writer
        self._characters = self._entries = 0
        self._first, self._ended = True, False

    def read(self) -> Delta | None:
        if self._ended:
            return None
        writer = self._writer
        text = writer.visible_text()[self._characters :]
        if not (text or writer.finish_reason):
            return None
        logprobs = writer.visible_logprobs(self._entries)
        delta = Delta(writer.index, self._first, text, logprobs, writer.finish_reason)
        self._characters += len(text)
        self._entries += len(logprobs or ())
        self._first, self._ended = False, writer.finish_reason is not None
        return delta
