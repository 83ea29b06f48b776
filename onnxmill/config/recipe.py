"""A recipe says which model to export, and how. Flags and flow parameters override it."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Discriminator, Field, Tag, model_validator

from onnxmill import configs
from onnxmill.artifact import Exporter, KvCache, Precision, Provider
from onnxmill.config.calibration import CalibrationSettings, Method
from onnxmill.config.declarations import Mark, StrictKeys, marked, overrides_of
from onnxmill.config.files import (
    SUFFIXES,
    Size,
    beside,
    checked_by,
    nearest_name,
    read_keys,
    validated,
)
from onnxmill.config.gate import GateSettings
from onnxmill.config.names import DEFAULT_TAG, check_name, check_tag, default_name
from onnxmill.config.optimum import OptimumSettings
from onnxmill.config.patches import Patch
from onnxmill.config.runtime import Store
from onnxmill.config.schedule import Schedule
from onnxmill.errors import BadInputError

SHIPPED = Path(configs.__file__).resolve().parent
_MODEL_CONFIGS = ("config.json", "adapter_config.json")

# The precisions that we build for each provider. The first is its default.
TARGETS: dict[Provider, tuple[Precision, ...]] = {
    "cpu": ("int8", "int4", "fp32"),
    "cuda": ("fp16", "int4"),
    "dml": ("fp16", "int4"),
    "webgpu": ("fp16", "int4", "fp32"),
}

# Told apart by their form, so that a mistake in one is not also reported as not being the other.
PatchEntry = Annotated[
    Annotated[str, Tag("name")] | Annotated[Patch, Tag("patch")],
    Discriminator(lambda entry: "name" if isinstance(entry, str) else "patch"),
]


class Recipe(StrictKeys):
    model_config = ConfigDict(str_strip_whitespace=True)

    # A build follows the files that `source`, `revision` and `base` lead to, not these keys' text.
    source: Annotated[str, Mark.SAME_RESULT] = Field(min_length=1)
    name: Annotated[str, checked_by(check_name), Mark.OVERRIDABLE] = Field(
        description="The model's name in the registry."
    )
    description: Annotated[str | None, Mark.SAME_RESULT] = None
    revision: Annotated[str | None, Mark.OVERRIDABLE, Mark.SAME_RESULT] = Field(
        None, description="A Hub branch, tag or commit."
    )
    base: Annotated[str | None, Mark.OVERRIDABLE, Mark.SAME_RESULT] = Field(
        None, description="For a LoRA adapter: its base model, if not the Hub id that it names."
    )
    precision: Annotated[Precision, Mark.OVERRIDABLE] = Field(
        description="By default int8 on a CPU, and fp16 on a GPU."
    )
    provider: Annotated[Provider, Mark.OVERRIDABLE] = Field(
        "cpu", description="The ONNX Runtime provider that will run the artifact."
    )
    exporter: Annotated[Exporter, Mark.OVERRIDABLE] = Field(
        "native", description="Choose optimum for an architecture that onnxmill does not build."
    )
    trust_remote_code: Annotated[bool, Mark.OVERRIDABLE] = Field(
        False, description="Let the model's own Python code run, offline, in the gate."
    )
    patches: tuple[PatchEntry, ...] = ()
    method: Annotated[Method, Mark.OVERRIDABLE] = Field(
        "gptq", description="How int4 is rounded: gptq calibrates; rtn is quick but less accurate."
    )
    max_size: Annotated[Size | None, Mark.OVERRIDABLE] = Field(
        None, description="The most that the artifact may take, such as 270MB. It implies int4."
    )
    kv_cache: Annotated[KvCache, Mark.OVERRIDABLE] = Field(
        "auto", description="The engine's cache. auto is int8 where that pays and is accurate."
    )
    calibration: CalibrationSettings = CalibrationSettings()
    # It judges the artifact without changing it, and has a fingerprint of its own.
    gate: Annotated[GateSettings, Mark.SAME_RESULT] = GateSettings()
    optimum: OptimumSettings = OptimumSettings()
    tag: Annotated[str, checked_by(check_tag), Mark.OVERRIDABLE, Mark.SAME_RESULT] = Field(
        DEFAULT_TAG, description="The tag to move. An overridden precision or provider has its own."
    )
    schedule: Annotated[Schedule | None, Mark.SAME_RESULT] = None

    @model_validator(mode="before")
    @classmethod
    def _precision_follows_provider(cls, keys: dict[str, Any]) -> dict[str, Any]:
        provider = next((name for name in TARGETS if name == keys.get("provider")), None)
        usual = "int4" if keys.get("max_size") else TARGETS[provider or "cpu"][0]
        return {"precision": usual, **keys}

    @property
    def fits_weights(self) -> bool:
        """Whether int4's weights, or their schemes, are chosen by calibration text."""
        return self.precision == "int4" and (self.method == "gptq" or bool(self.max_size))

    @property
    def calibrates(self) -> bool:
        """Whether building needs the recipe's calibration prompts."""
        return self.fits_weights or self.kv_cache == "int8"

    @property
    def fits_cache(self) -> bool:
        """Whether building tries an int8 KV cache."""
        pays = self.variant in ("int8", "int4") and not self.max_size  # Its scales take bytes.
        return self.kv_cache == "int8" or (self.kv_cache == "auto" and pays)

    @property
    def variant(self) -> str:
        """What sets this artifact apart from others of the model, such as `cuda-fp16`."""
        parts = (self.exporter, self.provider, self.precision)
        return "-".join(part for part in parts if part not in ("native", "cpu"))


class ExportParameters(overrides_of(Recipe, marked(Recipe, Mark.OVERRIDABLE))):  # type: ignore[misc]
    """Each field is a flag and a flow parameter of the same name."""

    source: str = Field(
        description="A recipe's name or file, a Hub id, a folder or an s3:// prefix."
    )
    force: bool = Field(False, description="Build and validate even if nothing has changed.")
    work_dir: str | None = Field(None, description="Scratch space, with room for the artifact.")
    store: Store = None


def resolve_recipe(source: str, **overrides: object) -> Recipe:
    """`source` is a recipe's name or file, a Hub id, a folder or an `s3://` prefix.

    An override that is None leaves the recipe's value.
    """
    given = {key: value for key, value in overrides.items() if value is not None}
    if "max_size" in given:
        given.setdefault("precision", "int4")
    path = find_recipe(source)
    if path is None:
        keys = {"source": source, "name": given.get("name") or _name_of(source)}
        return _overridden(keys, given)

    recipe = load_recipe(path)
    keys = _read(path)
    if given.get("precision", "int4") != "int4":
        keys.pop("max_size", None)  # The recipe's budget is for its own precision.
    if keys.get("kv_cache") == "int8" and not _allows_int8_cache(keys | given):
        del keys["kv_cache"]
    chosen = _overridden(keys, given)
    if "tag" in given or chosen.variant == recipe.variant:
        return chosen
    # An experiment must not replace what the recipe's readers get.
    tag = chosen.variant if recipe.tag == DEFAULT_TAG else f"{recipe.tag}-{chosen.variant}"
    check_tag(tag)
    return chosen.model_copy(update={"tag": tag})


def check_target(precision: Precision, provider: Provider) -> None:
    if precision not in TARGETS.get(provider, ()):
        choices = "; ".join(f"{name} with {', '.join(kinds)}" for name, kinds in TARGETS.items())
        raise BadInputError(f"There is no {precision} build for {provider}. Choose: {choices}.")


def load_recipe(path: Path) -> Recipe:
    return _checked(_read(path), path)


def find_recipe(source: str) -> Path | None:
    if source.lower().endswith(SUFFIXES) and "://" not in source:
        return Path(source).expanduser().absolute()
    recipes = named_recipes()
    if source in recipes and any((Path(source) / name).is_file() for name in _MODEL_CONFIGS):
        raise BadInputError(
            f"{source} names both a recipe and a model folder here. "
            f"Write ./{source} for the folder, or {recipes[source]} for the recipe."
        )
    return recipes.get(source)


def named_recipes() -> dict[str, Path]:
    """The shipped recipes, and over them those in the folder named by `ONNXMILL_CONFIGS`."""
    own = os.environ.get("ONNXMILL_CONFIGS")
    return config_files(SHIPPED) | (config_files(Path(own)) if own else {})


def config_files(folder: Path) -> dict[str, Path]:
    """A folder's YAML files, by their stems."""
    folder = folder.expanduser().absolute()
    if not folder.is_dir():
        raise BadInputError(f"{folder} is not a folder. Name the folder that holds your recipes.")
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in SUFFIXES and not path.name.startswith("."):
            if path.stem in files:
                raise BadInputError(f"{files[path.stem]} and {path} share a name. Rename one.")
            files[path.stem] = path
    return files


def recipe_hint(source: str) -> str:
    """For a source that was not found: the recipe that the user may have meant, if any."""
    nearest = None if "/" in source else nearest_name(source, list(named_recipes()))
    return f" Did you mean the recipe `{nearest}`?" if nearest else ""


def _overridden(keys: dict[str, Any], given: dict[str, object]) -> Recipe:
    recipe = _checked(keys | given, "Bad option")
    # A recipe of another precision may hold one, for runs that choose int4.
    if "method" in given and recipe.precision != "int4":
        raise BadInputError(
            f"Bad option: method is for int4, and would do nothing at {recipe.precision}. "
            "Remove it, or add --precision int4."
        )
    return recipe


def _checked(keys: dict[str, Any], origin: object) -> Recipe:
    recipe = validated(Recipe, keys, origin)
    try:
        check_target(recipe.precision, recipe.provider)
    except BadInputError as error:
        raise type(error)(f"{origin}: {error}") from None
    if recipe.max_size and recipe.precision != "int4":
        raise BadInputError(
            f"{origin}: max_size is for int4, and {recipe.precision} has only one size. "
            "Remove it, or choose int4."
        )
    if recipe.kv_cache == "int8" and not _allows_int8_cache(dict(recipe)):
        raise BadInputError(
            f"{origin}: an int8 kv_cache is for int8 and int4 on the cpu provider, with the native "
            f"exporter, and this is {recipe.variant}. Choose `auto`."
        )
    return recipe


def _allows_int8_cache(keys: dict[str, Any]) -> bool:
    return (
        keys.get("precision", "int8") in ("int8", "int4")
        and keys.get("provider", "cpu") == "cpu"
        and keys.get("exporter", "native") == "native"
    )


def _read(path: Path) -> dict[str, Any]:
    keys = {"name": default_name(path.stem), **read_keys(path)}
    for key in ("source", "base"):
        if isinstance(place := keys.get(key), str) and _is_local(place, path.parent):
            keys[key] = place and os.path.normpath(beside(path, place))
    gate = keys.get("gate")
    tasks = gate.get("tasks") if isinstance(gate, dict) else None
    sections = [gate, keys.get("calibration"), *(tasks if isinstance(tasks, list) else ())]
    for section in (section for section in sections if isinstance(section, dict)):
        for key in ("prompts", "system_file"):
            if isinstance(place := section.get(key), str) and "://" not in place:
                section[key] = os.path.normpath(beside(path, place))
    return keys


def _is_local(place: str, folder: Path) -> bool:
    unpinned = place.rpartition("@")[0] or place
    return place.startswith((".", "~")) or any((folder / p).is_dir() for p in (place, unpinned))


def _name_of(source: str) -> str:
    # `.` and `..` are named after the folders that they stand for.
    return default_name(source if "://" in source else os.path.normpath(Path(source).absolute()))
