"""download → patch → export → quantize → validate → publish"""

import logging
from pathlib import Path

from prefect import flow

from onnxmill.artifact import Exporter, KvCache, Precision, Provider
from onnxmill.config.calibration import Method
from onnxmill.config.recipe import resolve_recipe
from onnxmill.exporting.advice import has_own_recipe
from onnxmill.exporting.builds import Build, held_build
from onnxmill.exporting.plan import Plan
from onnxmill.exporting.result import ExportResult
from onnxmill.exporting.stages import ExportRun, earlier_refusal
from onnxmill.source.download import Source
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
        model, plan = tasks.inspect(run, force)
        if plan.published and plan.work == "nothing":
            return tasks.tag(run, plan, plan.published)
        with held_build(parent, plan.provenance.build_fingerprint) as build:
            return tasks.tag(run, plan, _prove_and_publish(run, model, plan, build, force))


def _prove_and_publish(
    run: ExportRun, source: Source, plan: Plan, build: Build, force: bool
) -> Manifest:
    if not force and (report := earlier_refusal(plan, build)):
        tasks.refuse(run, plan, report, repeated=True)
    tasks.download(run, source)
    patches = tasks.patch(run)
    if build.artifact.exists() and not force:
        logger.info("Using the artifact that an earlier run built.")
    elif plan.work == "build":
        tasks.quantize(run, source, tasks.export(run, patches.folder, build), build, force)
    report = tasks.validate(run, source, plan, build, patches.folder)
    if not report.passed:
        tasks.refuse(run, plan, report)
    manifest = tasks.publish(run, plan, build, patches, report)
    build.discard()
    return manifest
