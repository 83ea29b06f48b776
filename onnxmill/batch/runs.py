"""A run of a job: how it shows that it is alive, and what it leaves behind if it ends early.

Each run keeps an object in `parts/runs/` fresh while it lives.
"""

import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import psutil
from pydantic import ValidationError

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.job import Job
from onnxmill.batch.outputs import has_written
from onnxmill.config.job import JobParameters
from onnxmill.errors import OnnxmillError, PassingFaultError
from onnxmill.store import MissingObjectError, Storage
from onnxmill.system.versioned import Versioned

BEAT_SECONDS = 20.0
_SILENCE = timedelta(seconds=90)
_RUNS = "parts/runs"
# An outage must not hold up a run that is ending. Its heartbeat then goes stale instead.
_FAREWELL_SECONDS = 10

logger = logging.getLogger(__name__)


@contextmanager
def working_on(params: JobParameters, job: Job) -> Iterator[None]:
    """Goes around answering and merging. A run that fails with nothing to show is undone."""
    folder = JobFolder(params.output)
    try:
        with heartbeat(folder.storage):
            yield
    except PassingFaultError:
        raise  # Storage may be what is down, and the same command will do.
    except Exception:
        with suppress(OnnxmillError):  # which must not hide why the run failed
            if job.just_planned and _has_nothing_to_show(folder, job):
                folder.withdraw(job)
                if job.model.label not in (model.label for model in job.replaced_models):
                    job.model.unpin(params.store, folder.uri)
        raise
    except BaseException:  # Ctrl-C and SIGTERM
        logger.info("Finished rows are saved in %s. The next run goes on from there.", folder.uri)
        raise


def _has_nothing_to_show(folder: JobFolder, job: Job) -> bool:
    return not (
        folder.completed_summary(job)
        or folder.parts(job).ledger().has_new_answers
        or has_written(folder, job)
        or has_live_run(folder.storage)
    )


class _Heartbeat(Versioned):
    machine: str
    pid: int


@contextmanager
def heartbeat(output: Storage) -> Iterator[None]:
    """Shows that a run is alive for the block. Where it cannot, the run goes on all the same."""
    key, ended = f"{_RUNS}/{secrets.token_hex(8)}.json", threading.Event()
    data = _Heartbeat(machine=_machine(), pid=os.getpid()).encode()

    def beat() -> None:
        with suppress(OnnxmillError):
            output.write(key, data)

    def keep_beating() -> None:
        while not ended.wait(BEAT_SECONDS):
            beat()
        with suppress(OnnxmillError):
            output.delete(key)

    thread = threading.Thread(target=keep_beating, name="heartbeat", daemon=True)
    thread.start()
    try:
        beat()
        yield
    finally:
        ended.set()
        thread.join(_FAREWELL_SECONDS)


def has_live_run(output: Storage) -> bool:
    """Whether any run is alive. One that was killed shows at once on its own machine."""
    for entry in output.list(_RUNS):
        if datetime.now(UTC) - entry.modified < _SILENCE:
            with suppress(MissingObjectError, ValidationError):
                run = _Heartbeat.model_validate_json(output.read(entry.key))
                if run.machine != _machine() or _is_running(run.pid):
                    return True
    return False


def _machine() -> str:
    """Containers may share a host's name and not its processes, but each has its own first one."""
    with suppress(psutil.Error):
        return f"{socket.gethostname()} {psutil.Process(1).create_time():.0f}"
    return socket.gethostname()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
