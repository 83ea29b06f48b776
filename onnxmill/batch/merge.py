"""The last stage: the parts become results, errors and a summary, and are then removed."""

import json
import logging
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from onnxmill.batch import outputs
from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job
from onnxmill.batch.parts import Ledger, LostPartError, busy_seconds
from onnxmill.batch.summary import ERRORS, Summary, reason_to_fail
from onnxmill.batch.tables import open_table
from onnxmill.config.job import JobParameters
from onnxmill.errors import OnnxmillError, PassingFaultError
from onnxmill.progress import Progress, silent
from onnxmill.prompts.rows import PromptRow
from onnxmill.store.disk import explained
from onnxmill.store.work import work_folder

logger = logging.getLogger(__name__)


class JobFailedError(OnnxmillError):
    """Too many rows are errors. The work is kept, and the output has its summary."""


def merge_job(params: JobParameters, job: Job, progress: Progress = silent) -> Summary:
    """Safe to repeat: the summary is written last, and no part is removed before it."""
    folder = JobFolder(params.output)
    try:
        summary = folder.completed_summary(job) or _merge(
            folder, job, params.max_error_rate, progress
        )
    except LostPartError:
        if not (completed := folder.completed_summary(job)):
            raise
        summary = completed
    if summary.reason:
        if summary.answered + summary.errors == job.rows and not folder.is_replacement(job):
            job.model.unpin(params.store, folder.uri)
        raise JobFailedError(_explain(folder, job, summary))
    tidy_up(folder, job, params.store)
    return summary


def tidy_up(folder: JobFolder, job: Job, store: str | None) -> None:
    """The job is complete whatever happens here, and its next run tidies up again."""

    def remove_parts() -> None:
        if (current := folder.job()) and current.key == job.key:  # or they are a later job's
            folder.remove_parts()

    unpin = partial(job.unpin_models, store, folder.uri)
    for step in (unpin, remove_parts, folder.abort_unfinished_writes):
        try:
            step()
        except (OnnxmillError, OSError) as error:
            logger.warning("The job is complete, but some of its scraps remain. %s", error)
            if isinstance(error, PassingFaultError):
                return


def _merge(folder: JobFolder, job: Job, max_error_rate: float, progress: Progress) -> Summary:
    ledger = folder.parts(job).ledger()
    reason = reason_to_fail(job, ledger.done, ledger.errors, max_error_rate)
    if ledger.done < job.rows and not reason:
        raise LostPartError(
            f"{job.rows - ledger.done:,} rows in {folder.uri} have no answer yet. "
            "Run the same command again."
        )
    with work_folder(None) as work:
        paths = [work / name for name in outputs.files_of(job)]
        with explained(work):
            tally = _write_files(folder, job, ledger, paths, progress)
        if completed := folder.completed_summary(job):
            return completed
        summary = _summary(folder, job, ledger, tally, reason)
        if reason and folder.is_replacement(job):
            return summary  # What the folder holds is not given up for a failure.
        summary = summary.model_copy(
            update={"sha256": outputs.upload_results(folder, job, paths, work)}
        )
    folder.conclude(job, summary)
    return summary


def _summary(
    folder: JobFolder, job: Job, ledger: Ledger, tally: "_Tally", reason: str | None
) -> Summary:
    seconds = job.earlier_seconds + busy_seconds(ledger.timed_parts())
    return Summary(
        job=job.key,
        status="failed" if reason else "completed",
        reason=reason,
        input=job.input,
        output=folder.uri,
        files=outputs.files_of(job),
        model=job.model.name,
        model_version=job.model.version,
        kernels=job.kernels,
        rows=job.rows,
        answered=tally.answered,
        errors=tally.errors.total(),
        errors_by_kind=dict(tally.errors.most_common()),
        first_error=tally.first_error,
        cut_off_by_length=tally.cut_off,
        prompt_tokens=tally.prompt_tokens,
        completion_tokens=tally.completion_tokens,
        seconds=round(seconds, 3),
        tokens_per_second=round(tally.completion_tokens / seconds, 1) if seconds else 0,
        started=job.created,
        finished=datetime.now(UTC),
    )


@dataclass
class _Tally:
    answered: int = 0
    cut_off: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    first_error: str | None = None

    def add(self, body: dict[str, Any]) -> None:
        if error := body.get("error"):
            self.errors[error["code"]] += 1
            self.first_error = self.first_error or error["message"]
            return
        self.answered += 1
        self.cut_off += sum(choice["finish_reason"] == "length" for choice in body["choices"])
        self.prompt_tokens += body["usage"]["prompt_tokens"]
        self.completion_tokens += body["usage"]["completion_tokens"]


def _write_files(
    folder: JobFolder, job: Job, ledger: Ledger, paths: list[Path], progress: Progress
) -> _Tally:
    """One block is in memory at a time."""
    parts, tally = folder.parts(job), _Tally()
    with ExitStack() as stack:
        results, errors = (stack.enter_context(path.open("wb")) for path in paths[:2])
        write_rows = stack.enter_context(open_table(job, paths[2])) if paths[2:] else None
        for block in sorted(ledger.parts):
            bodies = {}
            for answer in parts.read_answers(ledger, block):
                (results if answer.ok else errors).write(answer.line)
                body = bodies[answer.row] = json.loads(answer.line)["response"]["body"]
                tally.add(body)
            rows = job.rows_of(block)
            if write_rows:
                lines = dict(zip(rows, parts.read_rows(block), strict=True))
                write_rows([(PromptRow.model_validate_json(lines[i]), bodies[i]) for i in bodies])
            progress("Merging rows", rows.stop, job.rows)
    return tally


def _explain(folder: JobFolder, job: Job, summary: Summary) -> str:
    go_on = ""
    if summary.errors < summary.rows:
        go_on = (
            " To go on anyway, run again with a higher --max-error-rate; finished rows are kept."
        )
    where = f"All are in {folder.storage.uri(ERRORS)}."
    if folder.is_replacement(job):
        where = f"In all: {summary.error_counts()}. The earlier job in {folder.uri} is untouched."
    return f"{summary.reason} The first: {summary.first_error} {where}{go_on}"
