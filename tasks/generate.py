"""The stages of a batch job. They pass URIs and row numbers; the rows stay in storage."""

from contextlib import suppress
from datetime import timedelta

import httpx
from prefect.artifacts import create_table_artifact

from onnxmill.batch.estimate import Estimate, estimate_job
from onnxmill.batch.job import Job
from onnxmill.batch.merge import merge_job
from onnxmill.batch.plan import plan_job
from onnxmill.batch.shards import answer_here
from onnxmill.batch.summary import Summary
from onnxmill.config.job import JobParameters
from onnxmill.tasks.common import run_progress, stage


@stage("estimate", timedelta(hours=6))
def estimate(params: JobParameters) -> Estimate:
    return estimate_job(params, run_progress())


@stage("plan", timedelta(hours=6))
def plan(params: JobParameters) -> Job:
    return plan_job(params, run_progress())


@stage("shard", timedelta(days=7))
def answer(params: JobParameters, job: Job) -> None:
    answer_here(params, job, run_progress())


@stage("merge", timedelta(hours=6))
def merge(params: JobParameters, job: Job) -> Summary:
    summary = merge_job(params, job, run_progress())
    figures = summary.model_dump(mode="json", exclude={"format_version", "job", "sha256"})
    table = [{"figure": name, "value": str(value)} for name, value in figures.items() if value]
    with suppress(httpx.HTTPError):  # The job is complete, whether or not the UI hears of it.
        create_table_artifact(table, description="Summary")
    return summary
