"""What a model made of a row, from an OpenAI response body."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from onnxmill.engine.completion import Completion
from onnxmill.errors import RequestError
from onnxmill.evaluation.metrics import Expected


@dataclass(frozen=True)
class Attempt:
    text: str
    cut_off: bool = False


@dataclass(frozen=True)
class Answer:
    attempts: tuple[Attempt, ...] = ()  # more than one with `n`
    error: str | None = None
    confidence: float | None = None  # the probability of the label

    @classmethod
    def of_body(cls, body: dict[str, Any]) -> Self:
        """Reasoning and tool calls are no part of the answer."""
        if error := body.get("error"):
            return cls(error=error["message"])
        choices = body["choices"]
        attempts = tuple(
            Attempt(
                (choice["message"].get("content") if "message" in choice else choice["text"]) or "",
                cut_off=choice["finish_reason"] == "length",
            )
            for choice in choices
        )
        probabilities = choices[0].get("probabilities") or {}
        return cls(attempts, confidence=probabilities.get(attempts[0].text))

    @classmethod
    def of_outcome(cls, outcome: Completion | RequestError) -> Self:
        if isinstance(outcome, RequestError):
            return cls(error=str(outcome))
        return cls.of_body(outcome.body("", "", 0))

    @property
    def text(self) -> str:
        return self.attempts[0].text if self.attempts else ""

    @property
    def cut_off(self) -> bool:
        return any(attempt.cut_off for attempt in self.attempts)

    def score(self, expected: Expected) -> float:
        """The mean of its attempts, each as it stands. An error is wrong."""
        return fmean([expected.score(attempt.text) for attempt in self.attempts] or [0])
