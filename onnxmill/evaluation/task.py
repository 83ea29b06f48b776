"""A task: prompts, a column of expected answers, and the metric that compares them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxmill.config.evaluate import Metric
from onnxmill.config.job import JobSettings
from onnxmill.engine.request import Request
from onnxmill.errors import BadInputError
from onnxmill.evaluation.metrics import Expected, ExpectedFields, read_expected
from onnxmill.evaluation.texts import is_same
from onnxmill.prompts.files import InputFile
from onnxmill.prompts.readers.columns import column_key, quoted
from onnxmill.prompts.requests import RequestMaker
from onnxmill.prompts.rows import PromptRow, read_rows

_MISTAKES_SHOWN = 5


@dataclass(frozen=True)
class Example:
    row: PromptRow
    cell: Any
    expected: Expected | None  # None where the cell is empty. Such a row is left out of scores.


@dataclass(frozen=True)
class Task:
    files: Sequence[InputFile]
    column: str
    metric: Metric
    settings: JobSettings
    limit: int | None = None

    def examples(self) -> Iterator[Example]:
        """Every row, in a job's order. Mistakes in the expected cells are raised after the last."""
        self._check_settings()
        names: dict[str, None] = {}
        mistakes, mistaken, scored = list[str](), 0, 0
        for row in read_rows(self.files, self.settings, self.limit):
            if not scored:
                names |= dict.fromkeys(row.columns)
            try:
                example = self._example(row)
            except BadInputError as mistake:
                if (mistaken := mistaken + 1) <= _MISTAKES_SHOWN:
                    mistakes.append(f"  {row.where}: {mistake}")
                continue
            scored += example.expected is not None
            yield example
        if mistaken:
            rows = "1 row" if mistaken == 1 else f"{mistaken:,} rows"
            heading = f"The expected column {quoted([self.column])} cannot be used in {rows}:"
            raise BadInputError("\n".join([heading, *mistakes]))
        if not scored:
            raise self._nothing_expected(list(names))

    def _check_settings(self) -> None:
        if self.settings.labels and self.metric != "exact":
            raise BadInputError(f"Labels are scored by exact match. Drop the metric {self.metric}.")
        maker = RequestMaker(self.settings)
        sent = maker.wanted.keys if maker.chooses_columns else {"system", *maker.wanted.keys}
        if column_key(self.column) in sent:
            raise BadInputError(
                f"The expected column {quoted([self.column])} is a part of the prompt, so the "
                "model would be shown the answer. Take it out of the prompt, or expect another."
            )

    def _example(self, row: PromptRow) -> Example:
        key = column_key(self.column)
        cell, *twins = [v for name, v in row.columns.items() if column_key(name) == key] or [None]
        if twins:
            raise BadInputError("Two columns have that name. Rename the one that is not meant.")
        expected = read_expected(cell, self.metric, self.settings.labels or ())
        if expected and row.request:
            if row.request.echo:
                raise BadInputError("With echo, the prompt would be scored as the answer. Drop it.")
            expected = _after_last_turn(row.request, cell, expected)
        return Example(row, cell, expected)

    def _nothing_expected(self, names: list[str]) -> BadInputError:
        column = quoted([self.column])
        if column_key(self.column) in map(column_key, names):
            return BadInputError(f"The column {column} is empty. Fill in the expected answers.")
        return BadInputError(
            f"The input has no column {column} of expected answers. "
            f"Its columns are {quoted(names) or 'none'}."
        )


def _after_last_turn(request: Request, cell: Any, expected: Expected) -> Expected:
    """A chat that ends with the assistant's turn may give the answer away, or only begin it."""
    if not request.messages or request.messages[-1].role != "assistant":
        return expected
    said, continues = request.messages[-1].content, request.continue_final_message
    if is_same(said, cell) or (not continues and expected.score(said) == 1):
        raise BadInputError(
            "The chat ends with the expected answer, which the model would be shown. To leave "
            "that turn out, make `messages` the prompt column."
        )
    if continues and isinstance(expected, ExpectedFields):
        return replace(expected, prefilled=said)
    return expected
