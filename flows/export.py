"""download → patch → export → quantize → validate → publish"""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from prefect import flow
from prefect.utilities.annotations import quote

from onnxmill.config.recipe import ExportParameters, resolve_recipe
from onnxmill.exporting.advice import has_own_recipe
from onnxmill.exporting.builds import Build, held_build
from onnxmill.exporting.result import ExportResult
from onnxmill.exporting.stages import ExportRun, Inspection, earlier_refusal
from onnxmill.flows.parameters import with_parameters
from onnxmill.store.manifest import Manifest
from onnxmill.store.work import work_folder
from onnxmill.system import paths
from onnxmill.tasks import export as tasks
from onnxmill.tasks.common import completed, require_lasting_paths, with_failure_states

logger = logging.getLogger(__name__)

_POSITIONAL = (
    *("source", "name", "revision", "precision", "max_size", "method", "provider", "exporter"),
    *("trust_remote_code", "tag", "force", "store", "work_dir", "kv_cache"),
)


@flow(name="export", persist_result=False)
@with_failure_states
@with_parameters(ExportParameters, positional=_POSITIONAL)
def export(
    source: str, force: bool, store: str | None, work_dir: str | None, **overrides: object
) -> ExportResult:
    """Export a model to ONNX, compare it with PyTorch, and publish it if it passes.

    Empty fields keep the recipe's values.
    """
    require_lasting_paths(store)
    recipe = resolve_recipe(source, **overrides)
    parent = Path(work_dir).expanduser().absolute() if work_dir else paths.work_dir()
    with work_folder(parent) as scratch:
        run = ExportRun(recipe, store, scratch, has_own_recipe(source))
        found = tasks.inspect(run, force)
        plan = found.plan
        if plan.published and plan.work == "nothing":
            result = tasks.tag(run, plan, plan.published)
        else:
            with held_build(parent, plan.provenance.build_fingerprint) as build:
                result = tasks.tag(run, plan, _prove_and_publish(run, found, build, force))
    return completed(result, result.text())


def _prove_and_publish(run: ExportRun, found: Inspection, build: Build, force: bool) -> Manifest:
    plan, patches, artifact = found.plan, found.patches, build.artifact
    # Unquoted, Prefect would search every prompt for futures, before each task.
    found = cast(Inspection, quote(found))
    if not force and (report := earlier_refusal(plan, build)):
        tasks.refuse(run, plan, build, report, repeated=True)
    model = tasks.patch(run, tasks.download(found), patches)
    if artifact.exists() and not force:
        logger.info("Using the artifact that an earlier run built.")
    elif plan.work == "build":
        # A traced graph can be four times the artifact's size, and the gate needs the room.
        with TemporaryDirectory(dir=run.scratch) as scratch:
            exported = tasks.export(run, model, Path(scratch))
            artifact = tasks.quantize(run, found, exported, build, afresh=force)
    report = tasks.validate(run, found, artifact, model)
    if not report.passed:
        tasks.refuse(run, plan, build, report, repeated=False)
    manifest = tasks.publish(run, found, artifact, report)
    build.discard()
    return manifest
