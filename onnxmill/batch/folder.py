"""A job's output folder, which alone says how far the job has come.

`job.json` describes the results beside it. A job that is to replace them waits in `parts/next/`
until its own are ready, so that a run which fails takes nothing away.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from onnxmill.batch.job import Job, JobIdentity
from onnxmill.batch.parts import Parts
from onnxmill.batch.summary import ERRORS, RESULTS, Summary
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.store import MissingObjectError, open_storage
from onnxmill.system.versioned import Versioned

JOB = "job.json"
SUMMARY = "summary.json"
ANSWER_FILES = (RESULTS, ERRORS, "results.csv", "results.parquet", "results.xlsx")

_NEXT = "parts/next"
# The output may be a folder where the user has `parts` of their own.
_OUR_PART = re.compile(
    r"parts/([0-9a-f]{16}/(rows|answers)/[^/]+|next/\d+-[0-9a-f]{16}\.json"
    r"|runs/[0-9a-f]{16}\.json|written/[a-z.]+\.[0-9a-f]{64}\.[0-9a-f]{16})"
)
_OUR_PARTIAL_FILE = re.compile(r"(parts/.*/)?\.[0-9a-f]+\.onnxmill-partial")
_LONGEST_WRITE = timedelta(hours=1)

Kind = TypeVar("Kind", bound=Versioned)


class JobConflictError(BadInputError):
    """The output holds something other than this job."""


class JobFolder:
    def __init__(self, uri: str) -> None:
        self.storage = open_storage(uri)
        self.uri = self.storage.uri().rstrip("/")

    def job(self) -> Job | None:
        """The job that was planned last."""
        keys = [entry.key for entry in self.storage.list(_NEXT) if _OUR_PART.fullmatch(entry.key)]
        # In this order: a job is written to `job.json` before it leaves `parts/next/`.
        found = [*(self._read(key, Job) for key in keys), self.job_of_results()]
        latest = max(filter(None, found), key=lambda job: job.revision, default=None)
        return latest or self._read(JOB, Job)  # which raises if that file is not ours

    def job_of_results(self) -> Job | None:
        """The job in `job.json`, if that file is ours."""
        with suppress(JobConflictError):
            return self._read(JOB, Job)
        return None

    def is_replacement(self, job: Job) -> bool:
        settled = self.job_of_results()
        return settled is None or settled.key != job.key

    def summary(self) -> Summary | None:
        """What `summary.json` says, if that file is ours."""
        with suppress(JobConflictError):
            return self._read(SUMMARY, Summary)
        return None

    def parts(self, job: JobIdentity) -> Parts:
        return Parts(self.storage, job.key)

    def completed_summary(self, job: Job) -> Summary | None:
        """The summary, if this run or any other has completed the job."""
        summary = self.summary()
        if summary and summary.job == job.key and summary.status == "completed":
            return summary
        current = self.job()
        if current is None or current.key != job.key:
            raise OnnxmillError(f"Another run has replaced or removed the job in {self.uri}.")
        return None

    def claim(self, job: Job) -> Job:
        """Make this the current job, unless another run did so first. Returns the current job."""
        if self.storage.stat(JOB) and (job.revision or not self.job_of_results()):
            self.storage.create(_next_key(job), job.encode())
        else:
            self.storage.create(JOB, job.encode())
        first = self.job() or job
        if first.key != job.key:
            # Our claim would otherwise become current, with no parts, if the winner were withdrawn.
            self.storage.delete(_next_key(job))
        return first

    def amend(self, job: Job) -> None:
        """Write the current job again, with a change that leaves its key as it is."""
        self.storage.write(_next_key(job) if self.is_replacement(job) else JOB, job.encode())

    def withdraw(self, job: Job) -> None:
        """Undo `claim`. The job before it, if any, is current again."""
        self.storage.delete(_next_key(job) if self.is_replacement(job) else JOB)
        self.remove_parts(job)

    def conclude(self, job: Job, summary: Summary) -> None:
        if self.is_replacement(job):
            self.storage.write(JOB, job.encode())
        self.storage.write(SUMMARY, summary.encode())

    def remove_parts(self, job: JobIdentity | None = None) -> None:
        """Remove the parts of one job, or else of all."""
        entries = self.storage.list(f"parts/{job.key}/" if job else "parts/")
        keys = [entry.key for entry in entries if _OUR_PART.fullmatch(entry.key)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.storage.delete, keys))

    def abort_unfinished_writes(self) -> None:
        """Remove what killed runs were writing. A young write may be a live run's."""
        for upload in self.storage.unfinished_uploads():
            stale = upload.started and datetime.now(UTC) - upload.started > _LONGEST_WRITE
            ours = upload.key in ANSWER_FILES or _OUR_PARTIAL_FILE.fullmatch(upload.key)
            if _OUR_PART.fullmatch(upload.key) or (stale and ours):
                self.storage.abort(upload)

    def _read(self, name: str, kind: type[Kind]) -> Kind | None:
        foreign = JobConflictError(
            f"{self.storage.uri(name)} is damaged, or is not onnxmill's. "
            "Move it, choose another --output, or pass --overwrite."
        )
        try:
            # These have no checksum, so a byte flipped on the way shows only beside a second read.
            first, second = self.storage.read(name), self.storage.read(name)
            data = first if first == second else self.storage.read(name)
        except MissingObjectError:
            return None
        stored = kind.decode(data, self.storage.uri(name), damaged=foreign)
        if "format_version" not in stored.model_fields_set:
            raise foreign
        return stored


def _next_key(job: Job) -> str:
    return f"{_NEXT}/{job.revision}-{job.key}.json"
