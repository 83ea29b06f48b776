"""Refuses a mistaken export in about a second, before a server starts or weights are fetched."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxmill.config.patches import Patch
from onnxmill.config.recipe import Recipe, recipe_hint
from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError, UnsupportedModelError
from onnxmill.evaluation.gate_tasks import read_task
from onnxmill.exporting.exporters import exporter_for
from onnxmill.gate.reference import check_transformers
from onnxmill.prompts.recipe_files import read_prompt_file
from onnxmill.source.adapters.config import MERGE_IT
from onnxmill.source.adapters.source import AdaptedSource, with_base
from onnxmill.source.download import Source, resolve_source
from onnxmill.source.files import CONFIG, is_adapter
from onnxmill.source.patches import require_trust
from onnxmill.store.registry import Registry


def check_export(recipe: Recipe, store: str | None) -> None:
    """Raise what the flow would, as far as a listing and `config.json` can tell.

    A passing fault raises nothing: the flow meets it too, and tries again.
    """
    _check_prompt_paths(recipe)
    with suppress(PassingFaultError):
        _check_model(recipe)
        Registry(store).tags(recipe.name)


def find_source(recipe: Recipe) -> Source:
    try:
        source = resolve_source(recipe.source, recipe.revision)
    except OnnxmillError as error:
        # What is nearly a recipe's name is not worth waiting for the Hub to come back.
        if not Path(recipe.source).exists() and (hint := recipe_hint(recipe.source)):
            raise BadInputError(f"{error}{hint}") from None
        raise
    if is_adapter(source.names) and recipe.exporter != "native":
        raise UnsupportedModelError(
            f"{source.origin} is an adapter, which only the native exporter reads. {MERGE_IT}"
        )
    return with_base(source, recipe.base)


def _check_prompt_paths(recipe: Recipe) -> None:
    used = {"gate.prompts": recipe.gate.prompts}
    if recipe.calibrates:
        used["calibration.prompts"] = recipe.calibration.prompts
    for key, place in used.items():
        if place and _is_missing(place):
            read_prompt_file(key, place)  # which says what is missing
    for task in recipe.gate.tasks:
        if _is_missing(task.prompts):
            read_task(task)


def _is_missing(place: str) -> bool:
    return "://" not in place and not Path(place).exists()


def _check_model(recipe: Recipe) -> None:
    folder = Path(recipe.source).expanduser()
    names = [path.name for path in folder.iterdir()] if (folder / CONFIG).is_file() else []
    if names and not is_adapter(names):
        # First, since a folder's revision is the hash of all its weights.
        _check_config(recipe, folder, names, whole=True)
        find_source(recipe)
        return
    source = find_source(recipe)
    with TemporaryDirectory() as scratch:
        Path(scratch, CONFIG).write_bytes(source.read(CONFIG))
        if isinstance(source, AdaptedSource):
            source.check_base(Path(scratch))
        _check_config(recipe, Path(scratch), source.names, whole=False)


def _check_config(recipe: Recipe, model: Path, names: Collection[str], whole: bool) -> None:
    """`model` is the `whole` folder, or holds only the config."""
    patches = [patch for patch in recipe.patches if isinstance(patch, Patch)]
    edited = {edit.file for patch in patches for edit in patch.edits}
    require_trust(model, names, recipe.trust_remote_code)
    if CONFIG not in edited:  # A patch may be there to mend the very thing that would be refused.
        exporter_for(recipe).check_support(recipe, model, has_tokenizer=whole and not edited)
        check_transformers(model)
