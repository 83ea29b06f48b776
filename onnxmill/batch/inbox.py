"""A watched prefix: each new or changed file is answered once, into `OUTBOX/KEY/HASH/`."""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from pydantic import Field

from onnxmill.batch.folder import JobConflictError, JobFolder
from onnxmill.batch.job import FORMAT_VERSION, Job
from onnxmill.batch.merge import JobFailedError, merge_job
from onnxmill.batch.order import Handling, Order, Settings
from onnxmill.batch.pins import unpin
from onnxmill.batch.plan import lies_within, plan_job
from onnxmill.batch.requests import RequestMaker
from onnxmill.batch.shards import Stop, remaining_shards
from onnxmill.batch.sharing import require_shared
from onnxmill.batch.source import BadFileError, InputFile, hash_input, is_hidden
from onnxmill.config_file import beside, model_beside, read_keys, validated
from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.progress import Progress, silent
from onnxmill.resources import parse_size
from onnxmill.schedule import Schedule
from onnxmill.store import Entry, MissingObjectError, ObjectChangedError, open_storage
from onnxmill.store.cache import identify_model

# How long a file may keep the engine before we look for smaller ones that have come since.
TURN_SECONDS = 60.0
REPORT = "error.json"

Outcome: TypeAlias = Literal["answered", "already answered", "bad", "postponed"]
# Runs a planned job's shards, until they are done or it is told to stop.
AnswerRows: TypeAlias = Callable[[Order, Job, Stop], None]

logger = logging.getLogger(__name__)


class Inbox(Handling):
    inbox: str = Field(min_length=1, description="The folder or s3:// prefix to watch.")
    outbox: str = Field(min_length=1, description="Where answers go, in KEY/HASH/.")
    defaults: Settings = Field(Settings(), description="For what a row leaves out.")

    def check(self) -> None:
        RequestMaker(self.defaults)
        if self.memory is not None:
            parse_size(self.memory)
        require_shared(self, inbox=self.inbox, outbox=self.outbox)
        if lies_within(self.outbox, self.inbox):
            raise BadInputError(
                f"The outbox {self.outbox} is inside its inbox {self.inbox}, so answers would be "
                "read as prompts. Put them side by side."
            )


class InboxConfig(Inbox):
    """An inbox's YAML file."""

    name: str
    schedule: Schedule | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        config = validated(cls, {"name": path.stem} | read_keys(path), path)
        places = {name: getattr(config, name) for name in ("inbox", "outbox", "store")}
        absolute = {name: beside(path, place) for name, place in places.items() if place}
        config = config.model_copy(update=absolute | {"model": model_beside(path, config.model)})
        try:
            config.check()
        except BadInputError as error:
            raise BadInputError(f"{path}: {error}") from None
        return config

    def parameters(self) -> dict[str, Any]:
        """For the inbox flow."""
        return self.model_dump(mode="json", exclude={"name", "schedule"}, exclude_defaults=True)


def empty_inbox(inbox: Inbox, answer: AnswerRows, progress: Progress = silent) -> dict[str, int]:
    """Handle every waiting file, smallest first, and count how each ended."""
    inbox.check()
    queue, outcomes = _Queue(inbox), Counter[str]()
    failures = []
    if queue:
        identify_model(inbox.model, inbox.store)  # one clear error, not one for each file
    while entry := queue.take():
        try:
            outcome = _handle(inbox, entry, answer, queue.turn_is_over, progress)
        except PassingFaultError:
            raise
        except (OnnxmillError, OSError) as error:
            # Not the file's fault, so it gets no report, and the next run tries it again.
            logger.warning("%s is left for the next run: %s", entry.key, error)
            failures.append(f"{entry.key}: {error}")
            continue
        if outcome == "postponed":
            queue.put_back(entry)
        else:
            outcomes[outcome] += 1
    if failures:
        raise OnnxmillError(f"Files left for the next run: {len(failures):,}. {failures[0]}")
    return dict(outcomes)


def _handle(
    inbox: Inbox, entry: Entry, answer: AnswerRows, stop: Stop, progress: Progress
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
    if not (folder.summary() or folder.storage.stat(REPORT)):
        order = Order(
            input=files.uri(entry.key),
            output=folder.uri,
            **inbox.model_dump(include=set(Handling.model_fields)),
            **dict(inbox.defaults),
        )
        try:
            job = _plan(order, progress)
            if changed():
                return "postponed"  # what was planned may not be what the folder is named for
            answer(order, job, stop)
            if remaining_shards(order, job):
                return "postponed"
            summary = merge_job(order, job, progress)
            logger.info("%s: %d rows answered in %s", entry.key, summary.answered, folder.uri)
            outcome = "answered"
        except (BadFileError, JobFailedError) as error:
            if changed():
                return "postponed"
            _report(order, folder, error)
            outcome = "bad"
    elif (finished := folder.job()) and folder.completion(finished):
        # The run that completed it may have died before it removed the parts.
        unpin(finished, inbox.store, folder.uri)
        folder.remove_parts()
    folder.storage.write(_seen_name(entry), b"")
    return outcome


def _plan(order: Order, progress: Progress) -> Job:
    try:
        return plan_job(order, progress)
    except JobConflictError:
        logger.warning("The inbox has changed since %s was begun. It starts again.", order.input)
        return plan_job(order.model_copy(update={"overwrite": True}), progress)


def _report(order: Order, folder: JobFolder, error: OnnxmillError) -> None:
    report = {"format_version": FORMAT_VERSION, "input": order.input, "error": str(error)}
    text = json.dumps(report, indent=2, ensure_ascii=False) + "\n"
    folder.storage.write(REPORT, text.encode(errors="replace"))
    if job := folder.job():
        unpin(job, order.store, folder.uri)
    logger.warning("%s It waits until it changes. See %s", error, folder.storage.uri(REPORT))


def _seen_name(entry: Entry) -> str:
    """A marker beside the answers, so that two listings tell what is new, with nothing read."""
    return f".seen-{hashlib.sha256(entry.stamp.encode()).hexdigest()[:16]}"


class _Queue:
    """The files that wait. It is listed again after each turn, and holds nothing of its own."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._taken: set[tuple[str, str]] = set()
        self._waiting: list[Entry] = []
        self._current: Entry | None = None
        self._giving_way = False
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
        seen = set()
        for entry in open_storage(self._inbox.outbox).list():
            *folder, name = entry.key.rsplit("/", 2)
            if folder and name.startswith(".seen-"):
                seen.add((folder[0], name))
        waiting = [
            entry
            for entry in open_storage(self._inbox.inbox).list()
            if not is_hidden(entry.key)
            and (entry.key, _seen_name(entry)) not in seen
            and (entry.key, entry.stamp) not in self._taken
        ]
        self._waiting = sorted(waiting, key=lambda entry: entry.size, reverse=True)
        # A long listing is repeated less often, so that it never takes much of the time.
        now = time.monotonic()
        self._turn_ends = now + max(TURN_SECONDS, 20 * (now - began))
