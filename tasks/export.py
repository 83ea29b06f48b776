"""The export flow's stages. The time limits are there to end a hang, so they are generous."""

import logging
import re
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import httpx
from prefect.artifacts import create_markdown_artifact
from prefect.events import emit_event
from rich.markup import escape

from onnxmill.batch.plan import model_to_resume_with
from onnxmill.exporting import stages
from onnxmill.exporting.builds import Build
from onnxmill.exporting.plan import ExportPlan
from onnxmill.exporting.result import ExportResult
from onnxmill.exporting.stages import ExportRun, Inspection
from onnxmill.gate.report import Report
from onnxmill.prompts.files import list_input
from onnxmill.source.patches import PatchRecord
from onnxmill.store.actors import acting_in
from onnxmill.store.loosened import warn_if_loosened
from onnxmill.store.manifest import Manifest
from onnxmill.tasks.common import run_progress, stage
from onnxmill.tasks.run_names import current_run

logger = logging.getLogger(__name__)


@stage("inspect", timedelta(hours=2))
def inspect(run: ExportRun, force: bool) -> Inspection:
    found = stages.inspect(run, force)
    intent = {"build": "Building", "validate": "Validating again", "nothing": "Nothing to do"}
    logger.info("%s: %s.", intent[found.plan.work], found.plan.reason)
    if found.plan.work == "build" and found.plan.repairs:
        logger.info("The tokenizer is repaired: %s.", found.plan.repairs)
    return found


@stage("download", timedelta(hours=6))
def download(found: Inspection) -> Path:
    logger.info("Downloading %s at %s.", found.source.origin, found.source.revision[:12])
    if base := found.plan.provenance.base:
        logger.info("It is an adapter, and its base is %s at %s.", base.source, base.revision[:12])
    return stages.download(found, run_progress())


@stage("patch", timedelta(minutes=10))
def patch(run: ExportRun, original: Path, patches: PatchRecord) -> Path:
    logger.info("%s", patches.note)
    return stages.patch(run, original, patches)


@stage("export", timedelta(hours=12))
def export(run: ExportRun, model: Path, scratch: Path) -> object:
    return stages.export(run.recipe, model, scratch, run_progress())


@stage("quantize", timedelta(hours=12))
def quantize(
    run: ExportRun, found: Inspection, exported: object, build: Build, afresh: bool
) -> Path:
    logger.info("Writing the %s artifact for %s.", run.recipe.precision, run.recipe.provider)
    return stages.quantize(run.recipe, found, exported, build, afresh, run_progress())


@stage("validate", timedelta(hours=12))
def validate(run: ExportRun, found: Inspection, artifact: Path, model: Path) -> Report:
    logger.info("Comparing it with PyTorch.")
    report = stages.validate(run, found, artifact, model, run_progress())
    _show(run, report)
    return report


@stage("refuse", timedelta(hours=1))
def refuse(run: ExportRun, plan: ExportPlan, build: Build, report: Report, repeated: bool) -> None:
    if repeated:
        _show(run, report)
    refusal = stages.refusal(run, plan, build, report, repeated)
    _announce("refused", run, f"{run.recipe.name}, report {refusal.details['report']}")
    raise refusal


def _announce(outcome: str, run: ExportRun, line: str) -> None:
    """`--watch` shows an event's name on any server, and logs only where those are streamed."""
    model = {"prefect.resource.id": f"onnxmill.model.{run.recipe.name}"}
    emit_event(f"onnxmill.export.{outcome}", model | {"prefect.resource.name": escape(line)})


def _show(run: ExportRun, report: Report) -> None:
    """The key lists it on the UI's Artifacts page, beside this model's earlier verdicts."""
    name = run.recipe.name
    key = f"parity-{re.sub('[^a-z0-9]', '-', name)}"
    with suppress(httpx.HTTPError):  # The work stands, whether or not the UI hears of it.
        create_markdown_artifact(report.markdown(), key=key, description=f"Parity of {name}")


@stage("publish", timedelta(hours=6))
def publish(run: ExportRun, found: Inspection, artifact: Path, report: Report) -> Manifest:
    return stages.publish(run, found, artifact, report, run_progress())


@stage("tag", timedelta(hours=1))
def tag(run: ExportRun, plan: ExportPlan, manifest: Manifest) -> ExportResult:
    with acting_in(current_run()):
        result = stages.tag(run, plan, manifest)
    warn_if_loosened(manifest)
    _announce("unchanged" if plan.work == "nothing" else "published", run, result.line())
    with suppress(httpx.HTTPError):  # The work stands, whether or not the UI hears of it.
        create_markdown_artifact(f"```\n{result.text()}\n```", description=result.ref)
    return result


@stage("check input", timedelta(hours=1))
def check_input(input: str, split: str | None) -> None:
    """A mistyped path should not come to light only after an hour of exporting."""
    list_input(input, split)


@stage("choose version", timedelta(hours=1))
def choose_version(output: str, exported: ExportResult, store: str | None) -> str:
    return model_to_resume_with(output, exported.ref, store)
