"""The rows that the page shows. They are few and short, however large the input."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxmill.evaluation.answers import Answer
from onnxmill.evaluation.metrics import ExpectedFields, ExpectedLabel
from onnxmill.evaluation.task import Example
from onnxmill.prompts.rows import PromptRow
from onnxmill.prompts.template import as_text

MOST_ROWS = 200
_MOST_CHARACTERS = 600


@dataclass(frozen=True)
class ShownAnswer:
    text: str
    score: float
    note: str


@dataclass(frozen=True)
class ShownRow:
    id: str
    where: str
    prompt: str
    expected: str
    answers: list[ShownAnswer]


@dataclass
class Excerpt:
    rows: list[ShownRow] = field(default_factory=list)
    count: int = 0  # with those that are not shown


@dataclass
class Excerpts:
    disagreements: Excerpt = field(default_factory=Excerpt)
    shared_mistakes: Excerpt = field(default_factory=Excerpt)

    def add(self, example: Example, answers: Sequence[Answer], scores: Sequence[float]) -> None:
        if min(scores) == 1:
            return
        outcomes = {_outcome(example, answer) for answer in answers}
        agree = len(outcomes) == len(set(scores)) == 1
        excerpt = self.shared_mistakes if agree else self.disagreements
        excerpt.count += 1
        if len(excerpt.rows) < MOST_ROWS:
            row = example.row
            shown = [
                ShownAnswer(shortened(answer.error or answer.text), score, _note(example, answer))
                for answer, score in zip(answers, scores, strict=True)
            ]
            texts = (row.id, row.where, _prompt(row), as_text(example.cell))
            id, where, prompt, expected = map(shortened, texts)
            excerpt.rows.append(ShownRow(id, where, prompt, expected, shown))


def _outcome(example: Example, answer: Answer) -> object:
    """What two answers with one score can still differ in. Free text always would."""
    if isinstance(example.expected, ExpectedLabel):
        return answer.text
    return tuple(_wrong_fields(example, answer))


def _wrong_fields(example: Example, answer: Answer) -> list[str]:
    if not isinstance(example.expected, ExpectedFields):
        return []
    return [path for path, right in example.expected.fields(answer.text).items() if not right]


def _note(example: Example, answer: Answer) -> str:
    if answer.error is not None:
        return "error"
    if answer.cut_off:
        return "cut off"
    if answer.confidence is not None:
        return f"{answer.confidence:.0%} sure"
    if len(answer.attempts) > 1:
        return f"the first of {len(answer.attempts)} answers"
    wrong = ", ".join(_wrong_fields(example, answer))
    return shortened(f"wrong: {wrong}") if wrong else ""


def _prompt(row: PromptRow) -> str:
    if row.request is None:
        return ""
    turns = row.request.messages
    questions = [turn.content for turn in turns if turn.role == "user"]
    return as_text(next(reversed(questions or row.request.prompts), None))


def shortened(text: str) -> str:
    """The middle goes, since a question or a result tends to come last."""
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
