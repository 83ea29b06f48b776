"""What a choice has gained since the last step."""

from dataclasses import dataclass

from onnxmill.engine.choice_writer import ChoiceWriter
from onnxmill.engine.completion import Choice, Logprob


@dataclass(frozen=True)
class Delta:
    index: int
    first: bool
    text: str
    reasoning: str
    logprobs: list[Logprob] | None
    # In the last delta: the whole choice, with its finish reason, calls and probabilities.
    finished: Choice | None


class DeltaReader:
    def __init__(self, writer: ChoiceWriter) -> None:
        self._writer = writer
        self._characters = self._reasoned = self._entries = 0
        self._first, self._ended = True, False

    def read(self) -> Delta | None:
        if self._ended:
            return None
        writer = self._writer
        text = writer.visible_text()[self._characters :]
        reasoning = writer.visible_reasoning()[self._reasoned :]
        if not (text or reasoning or writer.finish_reason):
            return None
        finished = writer.choice() if writer.finish_reason else None
        logprobs = writer.visible_logprobs(self._entries)
        delta = Delta(writer.index, self._first, text, reasoning, logprobs, finished)
        self._characters += len(text)
        self._reasoned += len(reasoning)
        self._entries += len(logprobs or ())
        self._first, self._ended = False, finished is not None
        return delta
