"""Reads the input once, and stores its rows in blocks that any worker can fetch."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import ColumnType, Job, JobIdentity
from onnxmill.batch.lines import line_formatter
from onnxmill.batch.parts import BLOCK_BYTES, BLOCK_ROWS
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress
from onnxmill.prompts.files import BadFileError, InputFile
from onnxmill.prompts.readers.columns import quoted
from onnxmill.prompts.rows import PromptRow, read_rows

MAX_COLUMNS = 2000

logger = logging.getLogger(__name__)


def write_blocks(
    folder: JobFolder, files: list[InputFile], identity: JobIdentity, progress: Progress
) -> Job:
    """The job that `identity` makes. It is not in force until the caller writes it."""
    parts, formatter, survey = folder.parts(identity), line_formatter(identity), _Survey(identity)
    starts: list[int] = []
    count = unreadable = 0
    try:
        rows = map(survey.observe, read_rows(files, identity.settings, identity.limit))
        for block, entries in enumerate(_blocks(rows)):
            errors = [
                formatter.error(index, row, row.fault)
                for index, (row, _) in enumerate(entries, start=count)
                if row.fault
            ]
            parts.write_rows(block, [line for _, line in entries])
            parts.write_answers(block, count, errors)
            starts.append(count)
            count += len(entries)
            unreadable += len(errors)
            progress("Reading rows", count, 0)
    except BadInputError:
        folder.remove_parts(identity)
        raise
    if not count:
        raise BadFileError(f"{identity.input} has no rows. Check that it is the file you meant.")
    return Job(
        **dict(identity),
        rows=count,
        unreadable=unreadable,
        block_starts=starts,
        columns=survey.columns,
        most_choices=survey.most_choices,
        earlier_seconds=0,
    )


def _blocks(rows: Iterable[PromptRow]) -> Iterator[list[tuple[PromptRow, bytes]]]:
    block: list[tuple[PromptRow, bytes]] = []
    size = 0
    for row in rows:
        line = row.model_dump_json(exclude_defaults=True).encode() + b"\n"
        block.append((row, line))
        size += len(line)
        if len(block) == BLOCK_ROWS or size >= BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


class _Survey:
    """What a table of the results needs to know before its first row is written."""

    def __init__(self, identity: JobIdentity) -> None:
        self._identity = identity
        self._warned = False
        self.columns: dict[str, ColumnType] = {}
        self.most_choices = 1

    def observe(self, row: PromptRow) -> PromptRow:
        if request := row.request:
            self.most_choices = max(self.most_choices, request.n * (len(request.prompts) or 1))
            if request.model and not self._warned:
                self._check_model(request.model)
        if self._identity.format == "jsonl":
            row.columns = {}
        for name, cell in row.columns.items():
            self.columns[name] = _widened(self.columns.get(name, "empty"), _type_of(cell))
        if len(self.columns) > MAX_COLUMNS:
            raise BadFileError(
                f"By {row.where} there are over {MAX_COLUMNS:,} columns. Use --format jsonl."
            )
        return row

    def _check_model(self, named: str) -> None:
        model = self._identity.model
        if named not in (model.requested, model.name, model.label):
            self._warned = True
            logger.warning(
                "Rows ask for the model %s, but --model decides: %s.", quoted([named]), model.label
            )


def _type_of(cell: Any) -> ColumnType:
    match cell:
        case None:
            return "empty"
        case bool():
            return "bool"
        case int() if abs(cell) < 2**63:
            return "int"
        case float():
            return "float"
    return "text"


def _widened(one: ColumnType, other: ColumnType) -> ColumnType:
    if other in (one, "empty"):
        return one
    if one == "empty":
        return other
    return "float" if {one, other} == {"int", "float"} else "text"
