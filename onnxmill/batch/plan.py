"""The first stage: start a job, or find that the output already holds it."""

import heapq
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby

from onnxmill.batch.blocks import write_blocks
from onnxmill.batch.folder import OUTPUTS, JobConflictError, JobFolder
from onnxmill.batch.job import Job, PinnedModel, Terms
from onnxmill.batch.lines import Answer, row_index
from onnxmill.batch.order import Order, Settings
from onnxmill.batch.parts import busy_seconds
from onnxmill.batch.pins import pin, unpin
from onnxmill.batch.requests import RequestMaker
from onnxmill.batch.source import InputFile, hash_input, list_input
from onnxmill.batch.summary import ERRORS, RESULTS, Summary
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.resources import parse_size
from onnxmill.store import open_storage
from onnxmill.store.cache import identify_model

logger = logging.getLogger(__name__)


def check_order(order: Order) -> None:
    """The mistakes that show without reading anything."""
    RequestMaker(order.settings)
    if order.memory:
        parse_size(order.memory)
    if lies_within(order.output, order.input):
        raise BadInputError(
            f"The output {order.output} is inside the input {order.input}, so answers would be "
            "read as prompts. Choose an --output outside it."
        )
    if open_storage(order.input).uri() in map(open_storage(order.output).uri, OUTPUTS):
        raise BadInputError(f"The job would write over {order.input}. Choose another --output.")


def lies_within(inner: str, outer: str) -> bool:
    inner, outer = (open_storage(uri).uri().rstrip("/") + "/" for uri in (inner, outer))
    return inner.startswith(outer)


def plan_job(order: Order, progress: Progress = silent) -> Job:
    """Safe to repeat at any moment: `job.json` is written last, and names the parts in force."""
    check_order(order)
    folder = JobFolder(order.output)
    files = list_input(order.input)
    old = _job_in(folder, order.overwrite)
    model = _model(order, old)
    progress("Reading the input", 0, 0)
    files, input_sha256 = hash_input(files)
    terms = Terms(
        input=open_storage(order.input).uri(),
        input_sha256=input_sha256,
        model=model,
        settings=order.settings,
        limit=order.limit,
        format=order.format,
        created=datetime.now(UTC),
        revision=old.revision + 1 if old else 0,
    )
    if old is None:
        job = _start(order, folder, files, terms, progress)
    else:
        job = _take_up(order, folder, files, terms, old, progress)
    if not folder.completion(job):
        if (summary := folder.summary()) and (summary.job != job.key or summary.reason):
            folder.remove_outputs()
        pin(job, order.store, folder.uri)
    return job


def _job_in(folder: JobFolder, overwrite: bool) -> Job | None:
    try:
        folder.summary()
        # Before the job is read: a run that is racing this one writes its job before these.
        present = [name for name in OUTPUTS if folder.storage.stat(name)]
        job = folder.job()
    except JobConflictError:
        if overwrite:
            return None
        raise
    if job is None and present and not overwrite:
        raise JobConflictError(
            f"{folder.uri} already has a {present[0]}, which no job there made. "
            "Choose another --output, or pass --overwrite to replace it."
        )
    return job


def _model(order: Order, old: Job | None) -> PinnedModel:
    if old and old.model.requested == order.model and old.model.in_store and not order.overwrite:
        return old.model  # even if its tag has moved
    name, version, ref = identify_model(order.model, order.store)
    return PinnedModel(requested=order.model, name=name, version=version, ref=ref)


def _start(
    order: Order, folder: JobFolder, files: list[InputFile], terms: Terms, progress: Progress
) -> Job:
    job = write_blocks(folder, files, terms, progress)
    if order.overwrite:
        folder.remove_outputs()
        folder.replace(job)
        return job
    first = folder.claim(job)
    if first.key != job.key:
        folder.remove_parts(job)
        raise _conflict(folder, _changes(first, job) or ["limit or format"])
    return first


def _take_up(
    order: Order,
    folder: JobFolder,
    files: list[InputFile],
    terms: Terms,
    old: Job,
    progress: Progress,
) -> Job:
    changes, summary = _changes(old, terms), folder.completion(old)
    # The same command must resume an interrupted job, even if it has --overwrite in it.
    if order.overwrite and (changes or summary):
        job = write_blocks(folder, files, terms, progress)
        folder.replace(job)
        folder.remove_outputs()
        folder.remove_parts(old)
        unpin(old, order.store, folder.uri)
        return job
    if changes:
        raise _conflict(folder, changes)

    intact = not summary or all(map(folder.storage.stat, summary.files))
    if intact and (terms.limit, terms.format) == (old.limit, old.format) and not order.retry_errors:
        if summary:
            logger.info("%s already holds every answer, so there is nothing to do.", folder.uri)
        else:
            done = folder.parts(old).ledger().done
            logger.info(
                "Resuming with %s: %d of %d rows are done.", old.model.label, done, old.rows
            )
        if old.model.ref != terms.model.ref:  # the same model, in a folder that was moved
            folder.replace(old := old.model_copy(update={"model": terms.model}))
        return old

    job = write_blocks(folder, files, terms.model_copy(update={"created": old.created}), progress)
    job = _carry_over(folder, old, summary, job, keep_errors=not order.retry_errors)
    folder.replace(job)
    folder.remove_parts(old)
    return job


def _changes(old: Job, new: Terms) -> list[str]:
    changes = []
    if old.input_sha256 != new.input_sha256:
        changes.append("the input's content or name")
    if old.model.version != new.model.version:
        changes.append(f"the model (was {old.model.label})")
    for name in Settings.model_fields:
        if (before := getattr(old.settings, name)) != getattr(new.settings, name):
            was = "not set" if before is None else repr(before)[:60]
            changes.append(f"--{name.replace('_', '-')} (was {was})")
    if new.limit is not None and new.limit < old.rows:
        changes.append(f"--limit (the job has {old.rows:,} rows, and can only grow)")
    return changes


def _conflict(folder: JobFolder, changes: list[str]) -> JobConflictError:
    return JobConflictError(
        f"{folder.uri} holds another job. What differs: {'; '.join(changes)}. "
        "Choose another --output, or pass --overwrite to discard that job."
    )


def _carry_over(
    folder: JobFolder, old: Job, summary: Summary | None, job: Job, keep_errors: bool
) -> Job:
    """Copy the old revision's answers into the new one's parts."""
    if summary:
        seconds, answers = summary.seconds, _merged_answers(folder, old)
    else:
        old_parts = folder.parts(old)
        ledger = old_parts.ledger()
        seconds = old.earlier_seconds + busy_seconds(ledger.timed_parts())
        answers = (
            answer
            for block in sorted(ledger.parts)
            for answer in old_parts.read_answers(ledger, block)
        )
    parts = folder.parts(job)
    kept = (answer for answer in answers if answer.ok or keep_errors)
    for block, group in groupby(kept, key=lambda answer: job.block_of(answer.row)):
        parts.write_answers(
            block, job.block_starts[block], list({a.row: a for a in group}.values())
        )
    return job.model_copy(update={"earlier_seconds": seconds})


def _merged_answers(folder: JobFolder, job: Job) -> Iterator[Answer]:
    def read(name: str) -> Iterator[Answer]:
        with folder.storage.open(name) as lines:
            for line in lines:
                try:
                    if not (row := row_index(line)) < job.rows or not line.endswith(b"}\n"):
                        raise ValueError
                except ValueError:
                    raise JobConflictError(
                        f"{folder.storage.uri(name)} was edited, so its answers cannot be kept. "
                        "Choose another --output, or pass --overwrite to start again."
                    ) from None
                yield Answer(row, name == RESULTS, line)

    yield from heapq.merge(*(read(name) for name in (RESULTS, ERRORS) if folder.storage.stat(name)))
