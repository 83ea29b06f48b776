"""The work of each export stage, as plain functions."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

from onnxmill.build import native, room
from onnxmill.calibration.cache import CacheFitter
from onnxmill.calibration.int4 import Int4Build
from onnxmill.errors import GateRefusalError, OnnxmillError
from onnxmill.exporting import preflight
from onnxmill.exporting.advice import how_to_get_a_recipe
from onnxmill.exporting.builds import Build
from onnxmill.exporting.plan import Plan, Prompts, plan_export, read_prompts
from onnxmill.exporting.result import ExportResult
from onnxmill.optimum import export as optimum
from onnxmill.parity import gate
from onnxmill.parity.report import PAGE, PARITY_JSON, Origin, Report
from onnxmill.progress import Progress
from onnxmill.recipe import Recipe
from onnxmill.resources import parse_size
from onnxmill.source.download import Source
from onnxmill.source.patches import DIFF, PatchRecord, apply_patches
from onnxmill.source.tokenizer_files import convert_tokenizer
from onnxmill.store.cache import open_model
from onnxmill.store.manifest import Manifest, Validation
from onnxmill.store.registry import Registry

# Writes the artifact into the folder that it is given; takes `progress=`.
Writer: TypeAlias = Callable[..., object]


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    store: str | None
    scratch: Path
    # False where there is no file in which the user could set a key.
    has_own_recipe: bool = True

    @property
    def registry(self) -> Registry:
        return Registry(self.store)

    @cached_property
    def prompts(self) -> Prompts:
        """Read once: if a file changes meanwhile, the work must still match its fingerprints."""
        return read_prompts(self.recipe)


class RefusedError(GateRefusalError):
    def __init__(self, message: str, report: str = "") -> None:
        super().__init__(message)
        self.details = {"report": report}


def inspect(job: Job, force: bool) -> tuple[Source, Plan]:
    """Everything that can be refused, or skipped, without fetching any weights."""
    recipe = job.recipe
    source = preflight.find_source(recipe)
    source.fetch_metadata(_original(job))
    patches = patch(job)
    preflight.check_support(recipe, patches.folder)
    tokenizer = convert_tokenizer(patches.folder)
    plan = plan_export(
        *(recipe, job.prompts, source.origin, source.revision, patches, job.registry, force),
        repairs=tokenizer.repairs,
    )
    if plan.work == "build" and recipe.exporter == "native":
        preflight.check_size(recipe, patches.folder, tokenizer.size)
        room.check_room(patches.folder, recipe.precision, job.scratch)
    return source, plan


def download(job: Job, source: Source, progress: Progress) -> None:
    source.fetch_weights(_original(job), progress)


def patch(job: Job) -> PatchRecord:
    recipe = job.recipe
    patched = job.scratch / "patched"
    record = apply_patches(_original(job), patched, recipe.patches, recipe.trust_remote_code)
    (job.scratch / DIFF).write_bytes(record.diff.encode())  # for the gate's report
    return record


def export(job: Job, model: Path, build: Build) -> Writer:
    """Maps and checks the weights. They are read only when the artifact is written."""
    recipe = job.recipe
    if recipe.exporter == "optimum":
        room.check_room_to_trace(model, recipe.precision, job.scratch)
        return partial(
            optimum.write_artifact,
            model,
            precision=recipe.precision,
            settings=recipe.optimum,
            trust_remote_code=recipe.trust_remote_code,
        )
    exported = native.export(model)
    room.check_room(model, recipe.precision, job.scratch)  # again, after the download
    if recipe.precision == "int4":
        int4 = int4_build(recipe, exported, job.prompts)
        int4.check(job.scratch)
        return partial(int4.write, checkpoints=build.checkpoints)
    return partial(
        native.write_artifact,
        exported,
        precision=recipe.precision,
        provider=recipe.provider,
        fit_cache=cache_fitter(recipe, job.prompts),
    )


def cache_fitter(recipe: Recipe, prompts: Prompts) -> CacheFitter | None:
    required = recipe.kv_cache == "int8"
    return CacheFitter(prompts.calibration, required) if recipe.fits_cache else None


def int4_build(recipe: Recipe, exported: native.Exported, prompts: Prompts) -> Int4Build:
    size = parse_size(recipe.max_size) if recipe.max_size else None
    return Int4Build(
        *(exported, recipe.provider, recipe.method, recipe.calibration, prompts.calibration),
        max_size=size,
        fit_cache=cache_fitter(recipe, prompts),
    )


def quantize(
    source: Source, write: Writer, build: Build, progress: Progress, afresh: bool = False
) -> None:
    with build.writing(afresh) as folder:
        write(folder, progress=progress)
        # A build from files that changed as they were read must not be kept for the next run.
        try:
            source.check_unchanged()
        except OnnxmillError:
            build.discard_checkpoints()
            raise


def validate(
    job: Job, source: Source, plan: Plan, build: Build, model: Path, progress: Progress
) -> Report:
    with ExitStack() as stack:
        artifact = build.artifact
        if plan.published:
            artifact = stack.enter_context(open_model(plan.published.ref, job.store)).folder
        report = gate.validate(
            artifact,
            model,
            job.recipe.gate,
            job.scratch,
            prompts=job.prompts.gate,
            trust_remote_code=job.recipe.trust_remote_code,
            progress=progress,
        )
    source.check_unchanged()
    origin = Origin(
        name=job.recipe.name,
        source=source.origin,
        revision=source.revision,
        patches=list(plan.provenance.patches),
        diff=(job.scratch / DIFF).read_bytes().decode(),
    )
    report = report.model_copy(update={"origin": origin})
    if not report.passed:
        report.write(build.refusal(plan.gate_fingerprint))
    return report


def earlier_refusal(plan: Plan, build: Build) -> Report | None:
    stored = build.refusal(plan.gate_fingerprint) / PARITY_JSON
    return Report.parse(stored.read_bytes()) if stored.exists() else None


def refusal(job: Job, plan: Plan, report: Report, repeated: bool) -> RefusedError:
    """Leaves the report in the store, which outlives this machine's scratch space."""
    folder = job.registry.keep_refusal(job.recipe.name, _written(job, report))
    uri = f"{folder}/{PAGE}"
    sentences = [
        report.summary(),
        f"{plan.published.ref} stays published." if plan.published else "Nothing was published.",
        "Nothing has changed since this verdict; --force starts afresh." if repeated else "",
    ]
    message = " ".join(filter(None, sentences)) + " "
    if not job.has_own_recipe and any("recipe" in sentence for sentence in report.advice):
        message += how_to_get_a_recipe(job.recipe, plan.provenance.source, job.store)
    return RefusedError(f"{message}Report: {uri}", uri)


def publish(
    job: Job, plan: Plan, build: Build, patches: PatchRecord, report: Report, progress: Progress
) -> Manifest:
    validation, folder = _validation(plan, report), _written(job, report)
    if plan.published:
        return job.registry.revalidate(plan.published, plan.provenance, validation, report=folder)
    code = Path(tempfile.mkdtemp(dir=job.scratch))
    patches.write(code)
    return job.registry.publish(
        job.recipe.name,
        build.artifact,
        plan.provenance,
        validation,
        report=folder,
        code={path.name: path.read_bytes() for path in code.iterdir()},
        progress=progress,
    )


def tag(job: Job, plan: Plan, manifest: Manifest) -> ExportResult:
    """Also run when nothing changed: the last run may have died just before this step."""
    registry, recipe = job.registry, job.recipe
    registry.advance_tag(manifest, recipe.tag)
    report = Report.parse(registry.read_report(manifest, PARITY_JSON))
    return ExportResult(
        name=manifest.name,
        version=manifest.version,
        ref=manifest.ref,
        work=plan.work,
        reason=plan.reason,
        tag=recipe.tag,
        tagged_version=registry.tags(manifest.name).get(recipe.tag),
        precision=recipe.precision,
        provider=recipe.provider,
        size=manifest.size,
        revision=plan.provenance.revision,
        parity=report.figures,
        verdict=report.summary(),
        uri=registry.uri(manifest),
        report=f"{registry.report_uri(manifest)}/{PAGE}",
    )


def _original(job: Job) -> Path:
    return job.scratch / "original"


def _written(job: Job, report: Report) -> Path:
    folder = job.scratch / "report"
    report.write(folder)
    return folder


def _validation(plan: Plan, report: Report) -> Validation:
    figures = report.figures.model_dump(exclude={"worst_prompt"}) if report.figures else {}
    return Validation(
        gate_fingerprint=plan.gate_fingerprint,
        loosened=tuple(report.loosened),
        run_on_target=report.run_on_target,
        figures=figures,
    )
