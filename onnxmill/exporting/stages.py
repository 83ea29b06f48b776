"""The work of each export stage, as plain functions."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeAlias

from onnxmill.config.recipe import Recipe
from onnxmill.errors import GateRefusalError, OnnxmillError
from onnxmill.exporting import preflight
from onnxmill.exporting.advice import how_to_get_a_recipe
from onnxmill.exporting.builds import Build
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native import room
from onnxmill.exporting.native.calibration.cache import CacheFitter
from onnxmill.exporting.native.calibration.int4 import Int4Build
from onnxmill.exporting.optimum import exporter as optimum
from onnxmill.exporting.plan import Plan, Prompts, plan_export, read_prompts
from onnxmill.exporting.result import ExportResult
from onnxmill.gate import validation as gate
from onnxmill.gate.report import PAGE, PARITY_JSON, Origin, Report
from onnxmill.progress import Progress
from onnxmill.source.download import Source
from onnxmill.source.patches import DIFF, PatchRecord, apply_patches
from onnxmill.source.tokenizer_files import convert_tokenizer
from onnxmill.store.cache import open_model
from onnxmill.store.manifest import Manifest, Validation
from onnxmill.store.registry import Registry
from onnxmill.system.resources import parse_size

# Writes the artifact into the folder that it is given; takes `progress=`.
Writer: TypeAlias = Callable[..., object]


@dataclass(frozen=True)
class ExportRun:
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


def inspect(run: ExportRun, force: bool) -> tuple[Source, Plan]:
    """Everything that can be refused, or skipped, without fetching any weights."""
    recipe = run.recipe
    source = preflight.find_source(recipe)
    source.fetch_metadata(_original(run))
    patches = patch(run)
    preflight.check_support(recipe, patches.folder)
    tokenizer = convert_tokenizer(patches.folder)
    plan = plan_export(
        *(recipe, run.prompts, source.origin, source.revision, patches, run.registry, force),
        repairs=tokenizer.repairs,
    )
    if plan.work == "build" and recipe.exporter == "native":
        preflight.check_size(recipe, patches.folder, tokenizer.size)
        room.check_room(patches.folder, recipe.precision, run.scratch)
    return source, plan


def download(run: ExportRun, source: Source, progress: Progress) -> None:
    source.fetch_weights(_original(run), progress)


def patch(run: ExportRun) -> PatchRecord:
    recipe = run.recipe
    patched = run.scratch / "patched"
    record = apply_patches(_original(run), patched, recipe.patches, recipe.trust_remote_code)
    (run.scratch / DIFF).write_bytes(record.diff.encode())  # for the gate's report
    return record


def export(run: ExportRun, model: Path, build: Build) -> Writer:
    """Maps and checks the weights. They are read only when the artifact is written."""
    recipe = run.recipe
    if recipe.exporter == "optimum":
        room.check_room_to_trace(model, recipe.precision, run.scratch)
        return partial(
            optimum.write_artifact,
            model,
            precision=recipe.precision,
            settings=recipe.optimum,
            trust_remote_code=recipe.trust_remote_code,
        )
    exported = native.export(model)
    room.check_room(model, recipe.precision, run.scratch)  # again, after the download
    if recipe.precision == "int4":
        int4 = int4_build(recipe, exported, run.prompts)
        int4.check(run.scratch)
        return partial(int4.write, checkpoints=build.checkpoints)
    return partial(
        native.write_artifact,
        exported,
        precision=recipe.precision,
        provider=recipe.provider,
        fit_cache=cache_fitter(recipe, run.prompts),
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
    run: ExportRun, source: Source, plan: Plan, build: Build, model: Path, progress: Progress
) -> Report:
    with ExitStack() as stack:
        artifact = build.artifact
        if plan.published:
            artifact = stack.enter_context(open_model(plan.published.ref, run.store)).folder
        report = gate.validate(
            artifact,
            model,
            run.recipe.gate,
            run.scratch,
            prompts=run.prompts.gate,
            trust_remote_code=run.recipe.trust_remote_code,
            progress=progress,
        )
    source.check_unchanged()
    origin = Origin(
        name=run.recipe.name,
        source=source.origin,
        revision=source.revision,
        patches=list(plan.provenance.patches),
        diff=(run.scratch / DIFF).read_bytes().decode(),
    )
    report = report.model_copy(update={"origin": origin})
    if not report.passed:
        report.write(build.refusal(plan.gate_fingerprint))
    return report


def earlier_refusal(plan: Plan, build: Build) -> Report | None:
    stored = build.refusal(plan.gate_fingerprint) / PARITY_JSON
    return Report.parse(stored.read_bytes()) if stored.exists() else None


def refusal(run: ExportRun, plan: Plan, report: Report, repeated: bool) -> RefusedError:
    """Leaves the report in the store, which outlives this machine's scratch space."""
    folder = run.registry.keep_refusal(run.recipe.name, _written(run, report))
    uri = f"{folder}/{PAGE}"
    sentences = [
        report.summary(),
        f"{plan.published.ref} stays published." if plan.published else "Nothing was published.",
        "Nothing has changed since this verdict; --force starts afresh." if repeated else "",
    ]
    message = " ".join(filter(None, sentences)) + " "
    if not run.has_own_recipe and any("recipe" in sentence for sentence in report.advice):
        message += how_to_get_a_recipe(run.recipe, plan.provenance.source, run.store)
    return RefusedError(f"{message}Report: {uri}", uri)


def publish(
    run: ExportRun,
    plan: Plan,
    build: Build,
    patches: PatchRecord,
    report: Report,
    progress: Progress,
) -> Manifest:
    validation, folder = _validation(plan, report), _written(run, report)
    if plan.published:
        return run.registry.revalidate(plan.published, plan.provenance, validation, report=folder)
    code = Path(tempfile.mkdtemp(dir=run.scratch))
    patches.write(code)
    return run.registry.publish(
        run.recipe.name,
        build.artifact,
        plan.provenance,
        validation,
        report=folder,
        code={path.name: path.read_bytes() for path in code.iterdir()},
        progress=progress,
    )


def tag(run: ExportRun, plan: Plan, manifest: Manifest) -> ExportResult:
    """Also run when nothing changed: the last run may have died just before this step."""
    registry, recipe = run.registry, run.recipe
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


def _original(run: ExportRun) -> Path:
    return run.scratch / "original"


def _written(run: ExportRun, report: Report) -> Path:
    folder = run.scratch / "report"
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
