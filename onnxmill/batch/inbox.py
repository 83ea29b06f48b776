"""A watched prefix: each new or changed file is answered once, into `OUTBOX/KEY/HASH/`."""

import hashlib
import json
import logging
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias

from onnxmill.batch.folder import JobConflictError, JobFolder
from onnxmill.batch.inbox_config import Inbox
from onnxmill.batch.job import Job
from onnxmill.batch.merge import JobFailedError, merge_job, tidy_up
from onnxmill.batch.plan import plan_job
from onnxmill.batch.runs import working_on
from onnxmill.batch.shards import ShouldStop, remaining_shards
from onnxmill.batch.summary import reason_to_fail
from onnxmill.config.job import JobParameters, JobRunOptions
from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.progress import Progress, silent
from onnxmill.prompts.datasets.saved import bookkeeping
from onnxmill.prompts.files import BadFileError, InputFile, hash_input
from onnxmill.prompts.folders import visible_files
from onnxmill.prompts.readers.columns import quoted
from onnxmill.store import Entry, MissingObjectError, ObjectChangedError, open_storage
from onnxmill.store.cache import identify_model
from onnxmill.system.versioned import Versioned

# How long a file may keep the engine before we look for smaller ones that have come since.
TURN_SECONDS = 60.0
REPORT = "error.json"
_REJECTED = ".rejected-"
_KINDS_SHOWN = 10

Outcome: TypeAlias = Literal["answered", "already answered", "postponed"]
# Runs a planned job's shards, until they are done or it is told to stop.
AnswerRows: TypeAlias = Callable[[JobParameters, Job, ShouldStop], None]

logger = logging.getLogger(__name__)


class _Rejection(Versioned):
    input: str
    error: str


class RejectedFilesError(BadInputError):
    """Some files cannot be answered as they are. All the others were."""


def answer_inbox(inbox: Inbox, answer: AnswerRows, progress: Progress = silent) -> dict[str, int]:
    """Handle every waiting file, smallest first, and count how each ended.

    If any is left unanswered, the error that says so comes once the others are done.
    """
    inbox.check()
    queue, outcomes = _Queue(inbox), Counter[str]()
    rejected, failed = _FilesByError(), _FilesByError()
    if queue:
        identify_model(inbox.model, inbox.store)  # one clear error, not one for each file
    if queue.still_rejected:
        logger.warning(
            "Files rejected earlier, which wait for a change in them or in the settings: %d.",
            queue.still_rejected,
        )
    while entry := queue.take():
        try:
            outcome = _answer_file(inbox, entry, answer, queue.turn_is_over, progress)
        except PassingFaultError:
            raise
        except (BadFileError, JobFailedError) as error:
            rejected.add(entry.key, error)
        except (OnnxmillError, OSError) as error:
            failed.add(entry.key, error)  # Not the file's fault, so it gets no report.
        else:
            if outcome == "postponed":
                queue.put_back(entry)
            else:
                outcomes[outcome] += 1
    lines = [f"Files answered: {outcomes['answered']:,}."]
    lines += failed.lines("Files left for the next run")
    lines += rejected.lines(f"Files rejected, until they or the settings change (see {REPORT})")
    if lines[1:]:
        raise (OnnxmillError if failed.files else RejectedFilesError)("\n".join(lines))
    return dict(outcomes)


class _FilesByError:
    """Files by what is wrong with them, so that one fault in 400 files is told once."""

    def __init__(self) -> None:
        self.files: dict[str, list[str]] = defaultdict(list)
        self._first_words: dict[str, str] = {}

    def add(self, key: str, error: Exception) -> None:
        kind = re.sub(r"[0-9a-f]{16}|\d+", "", str(error).replace(key, ""))
        if kind not in self.files:
            self._first_words[kind] = str(error)
            logger.warning("%s: %s", key, error)
        self.files[kind].append(key)

    def lines(self, heading: str) -> list[str]:
        kinds = sorted(self.files.items(), key=lambda pair: -len(pair[1]))
        shown = [
            f"  {len(keys):,}, {quoted(keys, most=3)}: {self._first_words[kind]}"
            for kind, keys in kinds[:_KINDS_SHOWN]
        ]
        return [f"{heading}: {sum(len(keys) for _, keys in kinds):,}.", *shown] if kinds else []


def _answer_file(
    inbox: Inbox, entry: Entry, answer: AnswerRows, stop: ShouldStop, progress: Progress
) -> Outcome:
    files, outbox = open_storage(inbox.inbox), open_storage(inbox.outbox)

    def changed() -> bool:
        now = files.stat(entry.key)
        return now is None or now.stamp != entry.stamp

    try:
        (file,), _ = hash_input([InputFile(files, entry.key)])
    except (MissingObjectError, ObjectChangedError):
        return "postponed"
    assert file.sha256 is not None
    folder = JobFolder(outbox.uri(f"{entry.key}/{file.sha256[:16]}"))
    outcome: Outcome = "already answered"
    earlier, job = folder.summary(), folder.job()
    if earlier and earlier.status == "completed":
        if job and job.key == earlier.job:  # Its run may have died before it removed the parts.
            tidy_up(folder, job, inbox.store)
    else:
        params = JobParameters(
            input=files.uri(entry.key),
            output=folder.uri,
            # New settings, such as more memory, may cure the rows that made it fail.
            retry_errors=job is not None and _is_failing(folder, job, inbox.max_error_rate),
            **inbox.model_dump(include=set(JobRunOptions.model_fields)),
            **dict(inbox.defaults),
        )
        try:
            job = _plan(params, progress)
            if changed():
                return "postponed"  # what was planned may not be what the folder is named for
            with working_on(params, job):
                answer(params, job, stop)
                if remaining_shards(params, job):
                    return "postponed"
                summary = merge_job(params, job, progress)
        except (BadFileError, JobFailedError) as error:
            if changed():
                return "postponed"
            _report(params, folder, error)
            folder.storage.write(_rejected_name(entry, inbox), b"")
            raise
        logger.info("%s: %d rows answered in %s", entry.key, summary.answered, folder.uri)
        outcome = "answered"
    folder.storage.write(_seen_name(entry), b"")
    for stale in folder.storage.list(recursive=False):
        if stale.key == REPORT or stale.key.startswith(_REJECTED):
            with suppress(OnnxmillError):  # The file is answered, and the next run tries again.
                folder.storage.delete(stale.key)
    return outcome


def _is_failing(folder: JobFolder, job: Job, max_error_rate: float) -> bool:
    """The summary cannot tell, since a job that fails to replace another writes none."""
    ledger = folder.parts(job).ledger()
    return reason_to_fail(job, ledger.done, ledger.errors, max_error_rate) is not None


def _plan(params: JobParameters, progress: Progress) -> Job:
    try:
        return plan_job(params, progress)
    except JobConflictError:
        logger.warning("The inbox or its model has changed, so %s starts again.", params.input)
        return plan_job(params.model_copy(update={"overwrite": True}), progress)


def _report(params: JobParameters, folder: JobFolder, error: OnnxmillError) -> None:
    # A file's name may hold bytes that are not text.
    input, cause = (text.encode(errors="replace").decode() for text in (params.input, str(error)))
    folder.storage.write(REPORT, _Rejection(input=input, error=cause).encode())
    if job := folder.job():
        job.unpin_models(params.store, folder.uri)


def _seen_name(entry: Entry) -> str:
    """A marker beside the answers, so that two listings tell what is new, with nothing read."""
    return f".seen-{hashlib.sha256(entry.stamp.encode()).hexdigest()[:16]}"


def _rejected_name(entry: Entry, inbox: Inbox) -> str:
    """The marker of a file that was rejected under these settings."""
    tried = entry.stamp + json.dumps(inbox.model_dump(exclude_defaults=True), sort_keys=True)
    return _REJECTED + hashlib.sha256(tried.encode()).hexdigest()[:16]


def _markers(outbox: str) -> set[tuple[str, str]]:
    """(file, marker) pairs. A rejection counts only beside a report, and `.seen-` only without."""
    paths = [entry.key.rsplit("/", 2) for entry in open_storage(outbox).list()]
    paths = [path for path in paths if len(path) == 3]
    # Release 0.2.0 marked rejected files as seen, whatever the settings.
    reported = {(key, digest) for key, digest, name in paths if name == REPORT}
    return {
        (key, name)
        for key, digest, name in paths
        if name.startswith(_REJECTED) == ((key, digest) in reported) and name.startswith(".")
    }


class _Queue:
    """The files that wait. It is listed again after each turn, and holds nothing of its own."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._taken: set[tuple[str, str]] = set()
        self._waiting: list[Entry] = []
        self._current: Entry | None = None
        self._giving_way = False
        self.still_rejected = 0
        self._list()

    def __len__(self) -> int:
        return len(self._waiting)

    def take(self) -> Entry | None:
        if not self._waiting or time.monotonic() > self._turn_ends:
            self._list()
        self._current = self._waiting.pop() if self._waiting else None
        if self._current:
            self._taken.add((self._current.key, self._current.stamp))
        self._giving_way = False
        return self._current

    def put_back(self, entry: Entry) -> None:
        self._taken.remove((entry.key, entry.stamp))
        self._waiting.clear()

    def turn_is_over(self) -> bool:
        if not self._giving_way and time.monotonic() > self._turn_ends:
            self._list()
            # Giving way costs the rows in flight, so it is only for a much smaller file.
            self._giving_way = bool(
                self._current and self._waiting and 2 * self._waiting[-1].size < self._current.size
            )
        return self._giving_way

    def _list(self) -> None:
        began = time.monotonic()
        markers = _markers(self._inbox.outbox)
        entries = visible_files(open_storage(self._inbox.inbox))[0]
        no_rows = bookkeeping([entry.key for entry in entries])
        unanswered = [
            entry
            for entry in entries
            if entry.key not in no_rows
            and (entry.key, _seen_name(entry)) not in markers
            and (entry.key, entry.stamp) not in self._taken
        ]
        waiting = [
            entry
            for entry in unanswered
            if (entry.key, _rejected_name(entry, self._inbox)) not in markers
        ]
        self.still_rejected = len(unanswered) - len(waiting)
        self._waiting = sorted(waiting, key=lambda entry: entry.size, reverse=True)
        # A long listing is repeated less often, so that it never takes much of the time.
        now = time.monotonic()
        self._turn_ends = now + max(TURN_SECONDS, 20 * (now - began))
