"""What a job would make of an input, without answering it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from onnxmill.artifact import ModelSpec
from onnxmill.config.job import JobSettings
from onnxmill.engine.request import RequestError
from onnxmill.prompts.files import list_input
from onnxmill.prompts.rows import PromptRow, RowError, read_rows

_PLACES_SHOWN = 5
_MOST_GROUPS = 200
# What differs between rows that have one and the same thing wrong.
_PARTICULARS = re.compile(r"\d[\d,.]*|(?<!\w)'[^']*'")


class CountedRow(PromptRow):
    prompt_tokens: list[int]  # for each of its prompts


def check_rows(
    input: str, settings: JobSettings, limit: int | None, model: str | None, store: str | None
) -> Iterator[PromptRow]:
    rows = read_rows(list_input(input, settings.split), settings, limit)
    return rows if model is None else _counted(rows, model, store)


def _counted(rows: Iterator[PromptRow], model: str, store: str | None) -> Iterator[PromptRow]:
    from onnxmill.engine.prompt import encode_prompts
    from onnxmill.engine.tokens.tokenizer import Tokenizer
    from onnxmill.store.cache import open_model

    with open_model(model, store) as local:
        spec, tokenizer = ModelSpec.read(local.folder), Tokenizer(local.folder)
    for row in rows:
        try:
            prompts = encode_prompts(row.request, tokenizer, spec) if row.request else []
        except RequestError as error:
            prompts, row.request, row.fault = [], None, RowError.of(error)
        yield CountedRow(**dict(row), prompt_tokens=[len(prompt.tokens) for prompt in prompts])


def batch_line(row: PromptRow) -> str:
    assert row.request is not None
    line = {"custom_id": row.id, "method": "POST", "url": row.request.url}
    return json.dumps(line | {"body": row.request.body()})


@dataclass
class _ErrorGroup:
    message: str
    places: list[tuple[str, str]] = field(default_factory=list)
    count: int = 0
    identical: bool = True

    def describe(self) -> str:
        (file, place), *rest = self.places
        first = f"{file}, {place}"
        others = [at if name == file else f"{name}, {at}" for name, at in rest]
        if not others:
            return f"{first}: {self.message}"
        which = "this error" if self.identical else "an error like this"
        more = "; …" if self.count > len(self.places) else "."
        return (
            f"{first}: {self.message}\n"
            f"  {self.count:,} rows have {which}. The next: {'; '.join(others)}{more}"
        )


class ErrorTally:
    """Each error once, with its count and its first places."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], _ErrorGroup] = {}

    def add(self, row: PromptRow, fault: RowError) -> None:
        key = (fault.code, _PARTICULARS.sub("", fault.message))
        if key not in self._groups and len(self._groups) >= _MOST_GROUPS:
            key = (fault.code, "")
        group = self._groups.setdefault(key, _ErrorGroup(fault.message))
        group.count += 1
        group.identical &= fault.message == group.message
        if len(group.places) < _PLACES_SHOWN:
            group.places.append((row.file, row.place))

    def describe(self) -> list[str]:
        return [group.describe() for group in self._groups.values()]


@dataclass
class RowCounts:
    rows: int = 0
    good: int = 0
    bad: int = 0
    errors_by_kind: dict[str, int] = field(default_factory=dict)
    # These need a model.
    prompt_tokens: int | None = None
    longest_prompt: int | None = None
    too_long: int | None = None

    def add(self, row: PromptRow) -> None:
        self.rows += 1
        if row.fault:
            self.bad += 1
            self.errors_by_kind[row.fault.code] = self.errors_by_kind.get(row.fault.code, 0) + 1
        else:
            self.good += 1
        if isinstance(row, CountedRow):
            self.prompt_tokens = (self.prompt_tokens or 0) + sum(row.prompt_tokens)
            self.longest_prompt = max([self.longest_prompt or 0, *row.prompt_tokens])
            self.too_long = self.errors_by_kind.get("context_length_exceeded", 0)

    def describe(self) -> str:
        text = f"Rows: {self.rows:,}, of which {self.good:,} good and {self.bad:,} bad."
        if self.prompt_tokens is None:
            return text
        return (
            f"{text} Too long for the model: {self.too_long:,}. The good rows have "
            f"{self.prompt_tokens:,} prompt tokens, and the longest has {self.longest_prompt:,}."
        )
