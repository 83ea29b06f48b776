"""A job's output folder, which alone says how far the job has come."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from onnxmill.batch.job import FORMAT_VERSION, Job, Stored, Terms
from onnxmill.batch.parts import Parts
from onnxmill.batch.summary import ERRORS, RESULTS, Summary
from onnxmill.errors import BadInputError, OnnxmillError, refuse_newer
from onnxmill.store import MissingObjectError, open_storage

JOB = "job.json"
SUMMARY = "summary.json"
OUTPUTS = (RESULTS, ERRORS, "results.csv", "results.parquet", SUMMARY)

# The output may be a folder where the user has `parts` of their own.
_OUR_PART = re.compile(r"parts/[0-9a-f]{16}/(rows|answers)/[^/]+")
_OUR_OUTPUT = re.compile(r"results\.|errors\.|\.[0-9a-f]+\.onnxmill-partial")
_LONGEST_WRITE = timedelta(hours=1)

Kind = TypeVar("Kind", bound=Stored)


class JobConflictError(BadInputError):
    """The output holds something other than this job."""


class JobFolder:
    def __init__(self, uri: str) -> None:
        self.storage = open_storage(uri)
        self.uri = self.storage.uri().rstrip("/")

    def job(self) -> Job | None:
        return self._read(JOB, Job)

    def summary(self) -> Summary | None:
        return self._read(SUMMARY, Summary)

    def parts(self, job: Terms) -> Parts:
        return Parts(self.storage, job.key)

    def completion(self, job: Job) -> Summary | None:
        """The summary, if this run or any other has completed the job."""
        summary = self.summary()
        if summary and summary.job == job.key and summary.status == "completed":
            return summary
        current = self.job()
        if current is None or current.key != job.key:
            raise OnnxmillError(f"Another run has replaced or removed the job in {self.uri}.")
        return None

    def replace(self, job: Job) -> None:
        self.storage.write(JOB, _encoded(job))

    def conclude(self, summary: Summary) -> None:
        self.storage.write(SUMMARY, _encoded(summary))

    def claim(self, job: Job) -> Job:
        """Write the job, unless another run was first. Returns whichever is there now."""
        return job if self.storage.create(JOB, _encoded(job)) else self.job() or job

    def remove_outputs(self) -> None:
        # The summary goes last: while it is there, a later run knows that the others are stale.
        for name in OUTPUTS:
            self.storage.delete(name)

    def remove_parts(self, job: Terms | None = None) -> None:
        """Remove the parts of one job, or else of all."""
        entries = self.storage.list(f"parts/{job.key}/" if job else "parts/")
        keys = [entry.key for entry in entries if _OUR_PART.fullmatch(entry.key)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.storage.delete, keys))

    def abort_unfinished_writes(self) -> None:
        """Remove what killed runs were writing. A young write may be a live run's."""
        for upload in self.storage.unfinished_uploads():
            stale = upload.started and datetime.now(UTC) - upload.started > _LONGEST_WRITE
            if _OUR_PART.fullmatch(upload.key) or (stale and _OUR_OUTPUT.match(upload.key)):
                self.storage.abort(upload)

    def _read(self, name: str, kind: type[Kind]) -> Kind | None:
        try:
            # These have no checksum, so a byte flipped on the way shows only beside a second read.
            reads = [self.storage.read(name), self.storage.read(name)]
            stored = json.loads(reads[0] if reads[0] == reads[1] else self.storage.read(name))
            refuse_newer(stored, FORMAT_VERSION, self.storage.uri(name))
            if "format_version" not in stored:
                raise KeyError(name)
            return kind.model_validate(stored)
        except MissingObjectError:
            return None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise JobConflictError(
                f"{self.storage.uri(name)} is damaged, or is not onnxmill's. "
                "Choose another --output, or pass --overwrite to replace it."
            ) from None


def _encoded(stored: Stored) -> bytes:
    return stored.model_dump_json(indent=2).encode() + b"\n"
