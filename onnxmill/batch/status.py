"""How far a job has come, from its folder alone."""

import time
from dataclasses import dataclass
from typing import Literal

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.parts import busy_seconds
from onnxmill.batch.runs import has_live_run
from onnxmill.config.runtime import KernelPath
from onnxmill.errors import BadInputError

_RATE_WINDOW_SECONDS = 300


@dataclass(frozen=True)
class Status:
    output: str
    state: Literal["planning", "running", "idle", "merging", "completed", "failed"]
    model: str | None = None
    rows: int = 0
    done: int = 0
    errors: int = 0
    rows_per_second: float | None = None
    seconds_left: float | None = None
    seconds_since_save: float | None = None
    reason: str | None = None
    kernels: KernelPath | None = None


def job_status(output: str) -> Status:
    folder = JobFolder(output)
    # First: a run that ends after this has left its summary by the time that is read.
    attended = has_live_run(folder.storage)
    job = folder.job()
    if job is None:
        if attended or next(folder.storage.list("parts"), None):
            return Status(folder.uri, "planning" if attended else "idle")
        raise BadInputError(f"There is no job in {folder.uri}. Give the --output of one.")
    ledger = folder.parts(job).ledger()
    known = (job.model.label, job.rows)
    if (summary := folder.summary()) and summary.job == job.key:
        done = summary.answered + summary.errors
        # A failed job keeps its summary while a later run goes on with it.
        if summary.status == "completed" or not (attended or ledger.done > done):
            rate = done / summary.seconds if summary.seconds else None
            counts = (*known, done, summary.errors)
            return Status(
                folder.uri,
                summary.status,
                *counts,
                rate,
                reason=summary.reason,
                kernels=job.kernels,
            )

    timed = ledger.timed_parts()
    last_save = max((part.until / 1000 for part in timed), default=job.created.timestamp())
    recent = [part for part in timed if part.until / 1000 > last_save - _RATE_WINDOW_SECONDS]
    seconds = busy_seconds(recent)
    rate = sum(part.mask.bit_count() for part in recent) / seconds if seconds else None
    quiet = max(0.0, time.time() - last_save)
    left = job.rows - ledger.done
    return Status(
        folder.uri,
        "idle" if not attended else "running" if left else "merging",
        *known,
        ledger.done,
        ledger.errors,
        rows_per_second=rate,
        seconds_left=left / rate if rate else None,
        seconds_since_save=quiet if timed else None,
        kernels=job.kernels,
    )
