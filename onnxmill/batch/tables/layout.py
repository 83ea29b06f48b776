"""Which columns a table has, and what each takes from a row or from its answer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import from_json

from onnxmill.batch.job import ColumnType, Job
from onnxmill.batch.summary import RESULTS
from onnxmill.batch.tables.column_types import type_of_field, widened
from onnxmill.prompts.readers.columns import column_key
from onnxmill.prompts.rows import PromptRow

# Of a schema's fields, and of labels. Rows that each bring their own could add any number.
MOST_ADDED_COLUMNS = 1000


class Answer:
    """The body of a response. All but `texts` tell of its first choice."""

    def __init__(self, body: dict[str, Any], has_fields: bool) -> None:
        choices = body.get("choices", [])
        self.texts = [c["message"]["content"] if "message" in c else c["text"] for c in choices]
        first = choices[0] if choices else {}
        self.finish_reason = first.get("finish_reason")
        self.error = body.get("error", {}).get("message")
        self.reasoning = first.get("message", {}).get("reasoning_content") or None
        self.tool_calls = first.get("message", {}).get("tool_calls") or None
        self.probabilities: dict[str, float] = first.get("probabilities") or {}
        self.fields: dict[str, Any] = {}
        if has_fields and self.text(0):
            with suppress(ValueError):  # as where it was cut off
                value = from_json(self.texts[0], allow_inf_nan=False)
                self.fields = value if isinstance(value, dict) else {}

    def text(self, choice: int) -> str | None:
        return self.texts[choice] if choice < len(self.texts) else None

    @property
    def confidence(self) -> float | None:
        return self.probabilities.get(self.text(0) or "")


class AnswerSurvey:
    """What only the answers can tell of a table's columns."""

    def __init__(self, job: Job) -> None:
        self.fields = dict(job.answer_fields)
        self.labels: dict[str, None] = dict.fromkeys(job.settings.labels or ())
        self.has_reasoning = self.has_tool_calls = False

    def observe(self, body: dict[str, Any]) -> None:
        answer = Answer(body, bool(self.fields))
        self.has_reasoning |= answer.reasoning is not None
        self.has_tool_calls |= answer.tool_calls is not None
        if len(self.labels) <= MOST_ADDED_COLUMNS:
            self.labels |= dict.fromkeys(answer.probabilities)
        for name in self.fields.keys() & answer.fields.keys():
            self.fields[name] = widened(self.fields[name], type_of_field(answer.fields[name]))


class FinishedBlock(NamedTuple):
    # The rows that have an answer or an error, by their index in the block.
    rows: dict[int, tuple[PromptRow, dict[str, Any]]]
    # The block's part of `arrow_cells`, if the job has Arrow types.
    arrow_lines: list[bytes]


_Cell: TypeAlias = Callable[[Answer], Any]


@dataclass(frozen=True)
class _Added:
    name: str
    kind: ColumnType
    cell: _Cell


class Layout:
    def __init__(self, job: Job, survey: AnswerSurvey) -> None:
        self._own, self._has_fields = list(job.columns), bool(survey.fields)
        self._added = _added_columns(job, survey)
        taken = set(map(column_key, self._own))
        self._adds_id = job.settings.id_column is None and taken.isdisjoint({"id", "custom_id"})
        self.columns = dict(job.columns)
        for column in self._added:
            self.columns[_free_name(column.name, taken)] = column.kind
        if self._adds_id:
            self.columns[_free_name("custom_id", taken)] = "text"
        self.notes = [
            f"The table has columns for only the first {MOST_ADDED_COLUMNS:,} {what}. "
            f"{RESULTS} has them all."
            for what, found in (("fields", survey.fields), ("labels", survey.labels))
            if len(found) > MOST_ADDED_COLUMNS
        ]

    def cells(self, block: FinishedBlock) -> Iterator[list[Any]]:
        for row, body in block.rows.values():
            answer = Answer(body, self._has_fields)
            yield [
                *map(row.columns.get, self._own),
                *(column.cell(answer) for column in self._added),
                *([row.id] if self._adds_id else []),
            ]


def _added_columns(job: Job, survey: AnswerSurvey) -> list[_Added]:
    def probability(label: str, answer: Answer) -> float | None:
        return answer.probabilities.get(label)

    def field(name: str, answer: Answer) -> Any:
        return answer.fields.get(name)

    answers = [
        _Added(f"answer_{at + 1}" if at else "answer", "text", partial(Answer.text, choice=at))
        for at in range(job.most_choices)
    ]
    rest = []
    if survey.labels:
        rest.append(_Added("confidence", "float", lambda answer: answer.confidence))
    for label in islice(survey.labels, MOST_ADDED_COLUMNS):
        rest.append(_Added(f"probability_{label}", "float", partial(probability, label)))
    if survey.has_reasoning:
        rest.append(_Added("reasoning", "text", lambda answer: answer.reasoning))
    if survey.has_tool_calls:
        rest.append(_Added("tool_calls", "text", lambda answer: answer.tool_calls))
    rest.append(_Added("finish_reason", "text", lambda answer: answer.finish_reason))
    rest.append(_Added("error", "text", lambda answer: answer.error))
    ours = {"custom_id", *(column_key(column.name) for column in answers + rest)}
    fields = [
        _Added(f"json_{name}" if column_key(name) in ours else name, kind, partial(field, name))
        for name, kind in islice(survey.fields.items(), MOST_ADDED_COLUMNS)
    ]
    return answers + fields + rest


def _free_name(name: str, taken: set[str]) -> str:
    """An input may have an `answer` of its own, such as the expected one."""
    while column_key(name) in taken:
        name = f"model_{name}"
    taken.add(column_key(name))
    return name
