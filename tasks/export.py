"""The export flow's stages. The time limits are there to end a hang, so they are generous."""

import logging
import re
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import httpx
from prefect.artifacts import create_markdown_artifact

from onnxmill.batch.pins import model_for
from onnxmill.batch.source import list_input
from onnxmill.exporting import stages
from onnxmill.exporting.builds import Build
from onnxmill.exporting.plan import Plan
from onnxmill.exporting.result import ExportResult
from onnxmill.exporting.stages import Job, Writer
from onnxmill.parity.report import Report
from onnxmill.source.download import Source
from onnxmill.source.patches import PatchRecord
from onnxmill.store.manifest import Manifest
from onnxmill.tasks.common import run_progress, stage

logger = logging.getLogger(__name__)


@stage("inspect", timedelta(hours=2))
def inspect(job: Job, force: bool) -> tuple[Source, Plan]:
    source, plan = stages.inspect(job, force)
    intent = {"build": "Building", "validate": "Validating again", "nothing": "Nothing to do"}
    logger.info("%s: %s.", intent[plan.work], plan.reason)
    if plan.work == "build" and plan.repairs:
        logger.info("The tokenizer is repaired: %s.", plan.repairs)
    return source, plan


@stage("download", timedelta(hours=6))
def download(job: Job, source: Source) -> None:
    logger.info("Downloading %s at %s.", source.origin, source.revision[:12])
    stages.download(job, source, run_progress())


@stage("patch", timedelta(minutes=10))
def patch(job: Job) -> PatchRecord:
    patches = stages.patch(job)
    logger.info("%s", patches.note)
    return patches


@stage("export", timedelta(hours=1))
def export(job: Job, model: Path, build: Build) -> Writer:
    return stages.export(job, model, build)


@stage("quantize", timedelta(hours=12))
def quantize(job: Job, source: Source, write: Writer, build: Build, afresh: bool = False) -> None:
    logger.info("Writing the %s artifact for %s.", job.recipe.precision, job.recipe.provider)
    stages.quantize(source, write, build, run_progress(), afresh)


@stage("validate", timedelta(hours=12))
def validate(job: Job, source: Source, plan: Plan, build: Build, model: Path) -> Report:
    logger.info("Comparing it with PyTorch.")
    report = stages.validate(job, source, plan, build, model, run_progress())
    _show(job, report)
    return report


@stage("refuse", timedelta(hours=1))
def refuse(job: Job, plan: Plan, report: Report, repeated: bool = False) -> None:
    if repeated:
        _show(job, report)
    raise stages.refusal(job, plan, report, repeated)


def _show(job: Job, report: Report) -> None:
    """The key lists it on the UI's Artifacts page, beside this model's earlier verdicts."""
    name = job.recipe.name
    key = f"parity-{re.sub('[^a-z0-9]', '-', name)}"
    with suppress(httpx.HTTPError):  # The work stands, whether or not the UI hears of it.
        create_markdown_artifact(report.markdown(), key=key, description=f"Parity of {name}")


@stage("publish", timedelta(hours=6))
def publish(job: Job, plan: Plan, build: Build, patches: PatchRecord, report: Report) -> Manifest:
    return stages.publish(job, plan, build, patches, report, run_progress())


@stage("tag", timedelta(hours=1))
def tag(job: Job, plan: Plan, manifest: Manifest) -> ExportResult:
    result = stages.tag(job, plan, manifest)
    with suppress(httpx.HTTPError):  # The work stands, whether or not the UI hears of it.
        create_markdown_artifact(f"```\n{result.text()}\n```", description=result.ref)
    return result


@stage("check input", timedelta(hours=1))
def check_input(input: str) -> None:
    """A mistyped path should not come to light only after an hour of exporting."""
    list_input(input)


@stage("choose version", timedelta(hours=1))
def choose_version(output: str, exported: ExportResult, store: str | None) -> str:
    return model_for(output, exported.ref, store)
