"""Decides how much of an export is left to do, from the model's small files and the registry."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from pydantic import BaseModel

from onnxmill.config.calibration import CalibrationSettings
from onnxmill.config.declarations import Mark, marked, result_fields
from onnxmill.config.recipe import Recipe
from onnxmill.engine.devices.finding import Device
from onnxmill.engine.request import Request
from onnxmill.evaluation.gate_tasks import ReadTask, read_tasks
from onnxmill.exporting.advice import without_reader_flags
from onnxmill.exporting.native.calibration.text import starting_prompts
from onnxmill.gate.prompts import GatePrompt, choose_prompts, shipped_prompts
from onnxmill.gate.target import find_target
from onnxmill.source.adapters.bases import split_revision
from onnxmill.source.patches import REMOTE_CODE, PatchRecord, RemoteCode, check_code_unchanged
from onnxmill.store.manifest import Base, Manifest, Provenance, fingerprint, library_versions
from onnxmill.store.registry import Registry
from onnxmill.system.resources import parse_size

Work: TypeAlias = Literal["build", "validate", "nothing"]

# A new release of one of these may change the artifact's bytes, or the gate's verdict.
_BUILDERS = {
    "native": ("onnxmill", "numpy", "onnx", "onnx-ir", "tokenizers"),
    "optimum": ("onnxmill", "numpy", "onnx", "onnx-ir", "tokenizers", "optimum-onnx", "torch"),
}
_GATE_LIBRARIES = ("onnxruntime", "torch", "transformers")
# Stored fingerprints hold these keys in the forms below, so never add to them. Any other key
# counts once it is set, which leaves the fingerprints of recipes without it as they are.
_KEYS_OF_0_2_0 = {
    *("name", "precision", "provider", "exporter", "trust_remote_code", "patches", "method"),
    *("max_size", "kv_cache", "calibration.prompts", "calibration.tokens", "calibration.seed"),
    *("optimum.quantizer", "optimum.exclude_nodes"),
}
_GATE_KEYS_OF_0_2_0 = {
    *("max_kl", "max_prompt_kl", "max_logit_error"),
    *("prompt_count", "positions", "max_length"),
}
_REPAIRS = "tokenizer repairs:"
# Raise one when the same recipe comes to give other weights. Release 0.2.0's were all 1.
_ROUNDING_METHODS = {"int8": 2, "int4": 4}
_ROUNDING = "rounding method"
_SHORTEST_PIN = 7


@dataclass(frozen=True)
class ExportPlan:
    work: Work
    reason: str
    provenance: Provenance
    gate_fingerprint: str
    # The version that already holds this build, unless there is building to do.
    published: Manifest | None = None

    @property
    def repairs(self) -> str:
        return self.provenance.libraries.get(_REPAIRS, "")


class ExportPrompts(NamedTuple):
    gate: list[GatePrompt]
    calibration: list[Request]
    tasks: list[ReadTask]


def read_prompts(recipe: Recipe) -> ExportPrompts:
    with without_reader_flags():
        gate = choose_prompts(recipe.gate)
        calibration = _calibration_prompts(recipe, gate)
    return ExportPrompts(gate, calibration, read_tasks(recipe.gate))


def _calibration_prompts(recipe: Recipe, gate: list[GatePrompt]) -> list[Request]:
    if not (recipe.calibrates or recipe.fits_cache or _rounding_method(recipe)):
        return []
    # Whatever the gate's prompts are, its probes and perplexity text are made of the shipped ones.
    scored = (prompt.request for prompt in gate + shipped_prompts())
    settings = recipe.calibration if recipe.calibrates else CalibrationSettings()
    return starting_prompts(settings, scored)


def _rounding_method(recipe: Recipe) -> int | None:
    """None for a build that is rounded as in release 0.2.0."""
    if recipe.exporter != "native" or (recipe.precision == "int4" and not recipe.fits_weights):
        return None
    return _ROUNDING_METHODS.get(recipe.precision)


def plan_export(
    recipe: Recipe,
    prompts: ExportPrompts,
    origin: str,
    revision: str,
    patches: PatchRecord,
    registry: Registry,
    force: bool,
    repairs: tuple[str, ...] = (),
    base: Base | None = None,
) -> ExportPlan:
    """`repairs` are those that the model's tokenizer needs. With `base`, `origin` is an adapter."""
    last = registry.latest_published(recipe.name)
    if last and patches.sources and not _is_code_pinned(recipe, revision, base):
        trusted = registry.published_code(last).get(REMOTE_CODE, RemoteCode(files={}).encode())
        pin = (f"{base.source}@{base.revision}", "base") if base else (revision, "revision")
        check_code_unchanged(patches, trusted, *pin)

    provenance = _provenance(recipe, prompts, origin, revision, base, patches, repairs)
    gate = _gate_fingerprint(recipe, prompts)
    if force:
        return ExportPlan("build", "it was forced", provenance, gate)
    same = registry.find(recipe.name, provenance.build_fingerprint)
    if same is None:
        return ExportPlan("build", _what_is_new(provenance, last), provenance, gate)
    if missing := registry.missing(same):
        return ExportPlan("build", f"{same.ref} lacks {', '.join(missing)}", provenance, gate)
    if same.validation.gate_fingerprint != gate:
        reason = f"{same.ref} holds this build, but the gate's settings, files or libraries changed"
        return ExportPlan("validate", reason, provenance, gate, same)
    if target := _truer_target(recipe, same):
        reason = f"{same.ref} holds this build, but the gate has not run it on {target}"
        return ExportPlan("validate", reason, provenance, gate, same)
    made_from = revision[:12] + (f" and base {base.revision[:12]}" if base else "")
    reason = f"{same.ref} was made from revision {made_from} with these patches and settings"
    return ExportPlan("nothing", reason, provenance, gate, same)


def _truer_target(recipe: Recipe, published: Manifest) -> Device | None:
    """This worker's device, if only the CPU or a software adapter has stood in for it."""
    was = published.validation
    if was.run_on_target and not was.software_adapter:
        return None
    target, _ = find_target(recipe.provider, recipe.gate)
    return None if target is None or (target.is_software and was.run_on_target) else target


def _is_code_pinned(recipe: Recipe, revision: str, base: Base | None) -> bool:
    """A branch or a tag can move; only the commit itself pins. An adapter's code is its base's."""
    asked = (split_revision(recipe.base or "")[1] if base else recipe.revision) or ""
    found = base.revision if base else revision
    return len(asked) >= _SHORTEST_PIN and found.startswith(asked.lower())


def _provenance(
    recipe: Recipe,
    prompts: ExportPrompts,
    origin: str,
    revision: str,
    base: Base | None,
    patches: PatchRecord,
    repairs: tuple[str, ...],
) -> Provenance:
    builders = library_versions(*_BUILDERS[recipe.exporter])
    # A repair or a newer rounding counts as a newer library, for this model alone: it is built
    # again, and a job that began with the version before goes on with that.
    if repairs:
        builders[_REPAIRS] = "; ".join(repairs)
    if method := _rounding_method(recipe):
        builders[_ROUNDING] = str(method)
    return Provenance(
        source=origin,
        revision=revision,
        base=base,
        recipe=recipe.model_dump(mode="json"),
        patches=patches.names,
        libraries=builders | library_versions(*_GATE_LIBRARIES),
        build_fingerprint=fingerprint(
            revision=revision,
            patches=patches.digest,
            libraries=builders,
            **({"base": base.revision} if base else {}),
            **_recipe_inputs(recipe, prompts),
        ),
    )


def _recipe_inputs(recipe: Recipe, prompts: ExportPrompts) -> dict[str, object]:
    """Release 0.2.0's keys in their stored form, and any newer key that is set."""
    inputs: dict[str, object] = {"variant": recipe.variant, "optimum": None, "int4": None}
    bodies = [prompt.body() for prompt in prompts.calibration]
    if recipe.exporter == "optimum":
        inputs["optimum"] = recipe.optimum.model_dump(include={"quantizer", "exclude_nodes"})
    if recipe.precision == "int4":
        inputs["int4"] = {
            "method": recipe.method,
            "max_size": recipe.max_size and parse_size(recipe.max_size),
            "calibration": recipe.calibration.model_dump(include={"tokens", "seed"}),
            "prompts": bodies,
        }
    if recipe.fits_cache:
        inputs |= {"kv_cache": recipe.kv_cache, "cache_prompts": bodies}
    elif recipe.precision == "int8" and bodies:
        inputs["balance_prompts"] = bodies
    return inputs | _newer_keys(recipe, _KEYS_OF_0_2_0)


def _newer_keys(settings: BaseModel, first: set[str]) -> dict[str, object]:
    return {f"key {key}": value for key, value in result_fields(settings) if key not in first}


def _gate_fingerprint(recipe: Recipe, prompts: ExportPrompts) -> str:
    return fingerprint(
        settings=recipe.gate.model_dump(include=_GATE_KEYS_OF_0_2_0),
        limits=recipe.gate.limits(recipe.precision).model_dump(mode="json"),
        # The prompts themselves, since their file can change under the same name.
        prompts=[
            f"Prompt(name={prompt.name!r}, kind={prompt.kind!r}, request={prompt.request!r})"
            for prompt in prompts.gate
        ],
        libraries=library_versions(*_GATE_LIBRARIES),
        **_newer_keys(recipe.gate, _GATE_KEYS_OF_0_2_0 | {"prompts", "tasks"}),
        **({"tasks": [task.identity() for task in prompts.tasks]} if prompts.tasks else {}),
    )


def _what_is_new(now: Provenance, last: Manifest | None) -> str:
    if last is None:
        return "no version is published yet"
    then = last.provenance
    same = marked(Recipe, Mark.SAME_RESULT)
    named = [key for key in marked(Recipe, Mark.OVERRIDABLE) if key not in same]
    pairs = {
        "revision": (then.revision[:12], now.revision[:12]),
        "the base's revision": (str(then.base_revision)[:12], str(now.base_revision)[:12]),
        **{key: (then.setting(key), now.setting(key)) for key in named},
        **{name: (then.libraries.get(name, new), new) for name, new in now.libraries.items()},
    }
    changes = [
        f"{name} is now {new}, not {old}" for name, (old, new) in pairs.items() if old != new
    ]
    if _REPAIRS in now.libraries.keys() - then.libraries.keys():
        changes.append(f"its tokenizer is repaired ({now.libraries[_REPAIRS]})")
    if _ROUNDING in now.libraries.keys() - then.libraries.keys():
        changes.append("onnxmill rounds its weights in a newer way")
    return f"since {last.ref}, " + (
        "; ".join(changes)
        or "the patches, or the settings of the exporter, the cache or calibration, changed"
    )
