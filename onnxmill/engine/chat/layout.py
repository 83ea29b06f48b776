"""What one request's turn may hold beside its answer, and how the model will write it."""

from dataclasses import dataclass

from onnxmill.engine.chat.call_forms import CallForm
from onnxmill.engine.chat.reasoning_forms import ReasoningForm


@dataclass(frozen=True)
class Layout:
    reasoning: ReasoningForm | None = None  # None if all that follows the prompt is the answer
    reasons: bool = False  # The prompt asks for reasoning. Some models reason unasked too.
    opened: bool = False  # The prompt ends inside the reasoning.
    calls: CallForm | None = None  # None if no tool is offered

    @property
    def is_plain(self) -> bool:
        return self.reasoning is None and self.calls is None

    @property
    def answer_opening(self) -> str:
        return self.reasoning.answer_opening if self.reasoning and self.reasons else ""
