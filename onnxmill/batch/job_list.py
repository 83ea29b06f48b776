"""Every job below a folder, such as an inbox's outbox or an evaluation's output."""

import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from onnxmill.batch.folder import JOB, SUMMARY
from onnxmill.batch.job import Job
from onnxmill.batch.status import NoJobError, Status, ended_status, job_status
from onnxmill.batch.summary import Summary
from onnxmill.errors import OnnxmillError, PassingFaultError
from onnxmill.store import AccessError, DamagedObjectError, Storage, open_storage
from onnxmill.store.documents import StoredDocument

_PARTS = "parts/"
_REJECTION = "error.json"
# What shows that a folder is a job's, also one that is being planned or was never planned.
_SIGN = re.compile(
    r"(?:(?P<folder>.*)/)?(?:(?P<file>job\.json|summary\.json)"
    r"|parts/(?:next|runs|[0-9a-f]{16}/rows)/[^/]+|(?<=[0-9a-f]{16}/)(?P<report>error\.json))",
    re.DOTALL,
)
_READERS = 16


class _RejectionReport(StoredDocument):
    error: str


def list_jobs(uri: str) -> dict[str, Status]:
    """By their folders, relative to `uri`. One that cannot be read says so in its own entry."""
    root = open_storage(uri)
    signs = defaultdict[str, set[str]](set)
    keys, closed = _walk(root)
    for sign in filter(None, map(_SIGN.fullmatch, keys)):
        signs[sign["folder"] or ""].add(sign["file"] or sign["report"] or _PARTS)
    with ThreadPoolExecutor(_READERS) as pool:
        found = pool.map(lambda name: (name, _status(root.child(name), signs[name])), signs)
        jobs = {name: status for name, status in found if status}
    return dict(sorted((jobs | closed).items()))


def _walk(root: Storage, prefix: str = "") -> tuple[list[str], dict[str, Status]]:
    """All keys, from one listing where that is allowed, and the folders that are closed to us."""
    with suppress(AccessError):
        return [entry.key for entry in root.list(prefix)], {}
    keys, closed = [entry.key for entry in root.list(prefix, recursive=False)], {}
    for name in root.folders(prefix):
        folder = f"{prefix}/{name}" if prefix else name
        try:
            more_keys, more_closed = _walk(root, folder)
        except AccessError as error:
            closed[folder] = Status(root.uri(folder), "unreadable", reason=str(error))
        else:
            keys += more_keys
            closed |= more_closed
    return keys, closed


def _status(folder: Storage, signs: set[str]) -> Status | None:
    """None for a folder that holds no job after all."""
    try:
        status = _settled(folder) if signs == {JOB, SUMMARY} else None
        with suppress(NoJobError):
            status = status or job_status(folder.uri())
        if _REJECTION in signs and (status is None or status.state == "idle"):
            return _rejected(folder, status)
    except PassingFaultError:
        raise  # The storage is away, and every other job would wait for it as long.
    except (OnnxmillError, OSError) as error:
        return Status(folder.uri(), "unreadable", reason=str(error))
    return status


def _settled(folder: Storage) -> Status | None:
    """Most jobs have ended and left no parts. Two requests tell of those, in place of seven."""
    damaged = DamagedObjectError()
    with suppress(DamagedObjectError):  # which `job_status` explains
        job = Job.decode(folder.read(JOB), folder.uri(JOB), damaged=damaged)
        summary = Summary.decode(folder.read(SUMMARY), folder.uri(SUMMARY), damaged=damaged)
        if summary.job == job.key:
            return ended_status(folder.uri(), job, summary)
    return None


def _rejected(folder: Storage, begun: Status | None) -> Status | None:
    report = _RejectionReport.read(folder, _REJECTION)
    if report is None:
        return begun
    return replace(begun or Status(folder.uri(), "idle"), state="rejected", reason=report.error)
