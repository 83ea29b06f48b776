"""download → patch → export → quantize → validate → publish"""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from prefect import flow
from prefect.utilities.annotations import quote

from onnxmill.artifact import Exporter, KvCache, Precision, Provider
from onnxmill.config.calibration import Method
from onnxmill.config.recipe import resolve_recipe
from onnxmill.exporting.advice import has_own_recipe
from onnxmill.exporting.builds import Build, held_build
from onnxmill.exporting.result import ExportResult
from onnxmill.exporting.stages import ExportRun, Inspection, earlier_refusal
from onnxmill.store.manifest import Manifest
from onnxmill.store.work import work_folder
from onnxmill.system import paths
from onnxmill.tasks import export as tasks
from onnxmill.tasks.common import explained, require_lasting_paths

logger = logging.getLogger(__name__)


@flow(name="export", persist_result=False)
@explained
def export(
    source: str,
    name: str | None = None,
    revision: str | None = None,
    precision: Precision | None = None,
    max_size: str | None = None,
    method: Method | None = None,
    provider: Provider | None = None,
    exporter: Exporter | None = None,
    trust_remote_code: bool | None = None,
    tag: str | None = None,
    force: bool = False,
    store: str | None = None,
    work_dir: str | None = None,
    kv_cache: KvCache | None = None,
) -> ExportResult:
    """Export a model to ONNX, compare it with PyTorch, and publish it if it passes.

    Args:
        source: A recipe's name or file, a Hub id, a folder or an s3:// prefix.
        name: The model's name in the registry. Empty fields keep the recipe's values.
        revision: A Hub branch, tag or commit.
        precision: By default int8 on a CPU, and fp16 on a GPU.
        max_size: The most that the artifact may take, such as 270MB. It implies int4.
        method: How int4 is rounded: gptq calibrates, and rtn is quick but less accurate.
        provider: The ONNX Runtime provider that will run the artifact.
        exporter: Choose optimum for an architecture that onnxmill does not build.
        trust_remote_code: Let the model's own Python code run, offline, to check the artifact.
        tag: The tag to move. Overriding the recipe's precision or provider gets a tag of its own.
        force: Build and validate even if nothing has changed.
        store: The registry: a folder or s3://bucket/prefix.
        work_dir: Scratch space, with room for the artifact.
        kv_cache: The engine's cache. auto makes it int8 where that pays and is accurate.
    """
    require_lasting_paths(store)
    recipe = resolve_recipe(
        source,
        name=name,
        revision=revision,
        precision=precision,
        max_size=max_size,
        method=method,
        kv_cache=kv_cache,
        provider=provider,
        exporter=exporter,
        trust_remote_code=trust_remote_code,
        tag=tag,
    )
    parent = Path(work_dir).expanduser().absolute() if work_dir else paths.work_dir()
    with work_folder(parent) as scratch:
        run = ExportRun(recipe, store, scratch, has_own_recipe(source))
        found = tasks.inspect(run, force)
        plan = found.plan
        if plan.published and plan.work == "nothing":
            return tasks.tag(run, plan, plan.published)
        with held_build(parent, plan.provenance.build_fingerprint) as build:
            return tasks.tag(run, plan, _prove_and_publish(run, found, build, force))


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
