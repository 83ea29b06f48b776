"""One run's work on a planned job, and what it leaves behind if it ends early."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onnxmill.batch.folder import JobFolder
from onnxmill.batch.heartbeat import beating, is_attended
from onnxmill.batch.job import Job
from onnxmill.batch.outputs import has_written
from onnxmill.batch.pins import unpin
from onnxmill.config.job import JobParameters
from onnxmill.errors import OnnxmillError, PassingFaultError

logger = logging.getLogger(__name__)


@contextmanager
def working_on(params: JobParameters, job: Job) -> Iterator[None]:
    """Goes around answering and merging. A run that fails with nothing to show is undone."""
    folder = JobFolder(params.output)
    try:
        with beating(folder.storage):
            yield
    except PassingFaultError:
        raise  # Storage may be what is down, and the same command will do.
    except Exception:
        with suppress(OnnxmillError):  # which must not hide why the run failed
            if job.just_planned and _has_nothing_to_show(folder, job):
                folder.withdraw(job)
                if job.model.label not in (model.label for model in job.replaced_models):
                    unpin(job.model, params.store, folder.uri)
        raise
    except BaseException:  # Ctrl-C and SIGTERM
        logger.info("Finished rows are saved in %s. The next run goes on from there.", folder.uri)
        raise


def _has_nothing_to_show(folder: JobFolder, job: Job) -> bool:
    return not (
        folder.completion(job)
        or folder.parts(job).ledger().has_new_answers
        or has_written(folder, job)
        or is_attended(folder.storage)
    )
