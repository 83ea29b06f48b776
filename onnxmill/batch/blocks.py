"""Reads the input once, and stores its rows in blocks that any worker can fetch."""

from collections.abc import Iterable, Iterator

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job, JobIdentity
from onnxmill.batch.lines import line_formatter
from onnxmill.batch.parts import BLOCK_BYTES, BLOCK_ROWS
from onnxmill.batch.survey import Survey
from onnxmill.batch.tables.arrow_cells import arrow_lines
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress
from onnxmill.prompts.files import BadFileError
from onnxmill.prompts.rows import PromptRow


def write_blocks(
    folder: JobFolder, rows: Iterable[PromptRow], identity: JobIdentity, progress: Progress
) -> Job:
    """The job that `identity` makes. It is not in force until the caller writes it."""
    parts, formatter, survey = folder.parts(identity), line_formatter(identity), Survey(identity)
    starts: list[int] = []
    count = unreadable = 0
    try:
        for block, entries in enumerate(_blocks(map(survey.observe, rows))):
            errors = [
                # From the line, as for any other row: JSON has no NaN.
                formatter.error(index, PromptRow.model_validate_json(line), row.fault)
                for index, (row, line) in enumerate(entries, start=count)
                if row.fault
            ]
            parts.write_rows(block, [line for _, line in entries])
            if survey.keeps_arrow:
                parts.write_arrow(block, list(arrow_lines([row for row, _ in entries])))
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
        earlier_seconds=0,
        **survey.findings(),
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
