"""One pass over an inbox. It is one task, however many files wait."""

from contextlib import closing
from datetime import timedelta

from onnxmill.batch.inbox import answer_inbox
from onnxmill.batch.inbox_config import Inbox
from onnxmill.batch.job import Job
from onnxmill.batch.shards import ShouldStop, answer_here
from onnxmill.config.job import JobParameters
from onnxmill.tasks.common import run_progress, stage
from onnxmill.tasks.generate_workers import Workers


@stage("answer new files", timedelta(days=7))
def answer_new_files(inbox: Inbox) -> dict[str, int]:
    progress = run_progress()
    with closing(Workers()) as workers:

        def answer(params: JobParameters, job: Job, stop: ShouldStop) -> None:
            cluster = workers.cluster_for(params, job)
            (cluster.answer if cluster else answer_here)(params, job, progress, stop)

        return answer_inbox(inbox, answer, progress)
