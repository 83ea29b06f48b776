"""Refuses a mistaken export in about a second, before a server starts or weights are fetched."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxmill.config.patches import Patch
from onnxmill.config.recipe import Recipe, recipe_hint
from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.exporting.exporters import exporter_for
from onnxmill.prompts.recipe_files import read_prompt_file
from onnxmill.source.download import Source, resolve_source
from onnxmill.source.files import CONFIG
from onnxmill.source.patches import require_trust
from onnxmill.source.stored import StoredSource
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
        return resolve_source(recipe.source, recipe.revision)
    except OnnxmillError as error:
        # What is nearly a recipe's name is not worth waiting for the Hub to come back.
        if not Path(recipe.source).exists() and (hint := recipe_hint(recipe.source)):
            raise BadInputError(f"{error}{hint}") from None
        raise


def _check_prompt_paths(recipe: Recipe) -> None:
    used = {"gate.prompts": recipe.gate.prompts}
    if recipe.calibrates:
        used["calibration.prompts"] = recipe.calibration.prompts
    for key, place in used.items():
        if place and "://" not in place and not Path(place).exists():
            read_prompt_file(key, place)  # which says what is missing


def _check_model(recipe: Recipe) -> None:
    folder = Path(recipe.source).expanduser()
    if (folder / CONFIG).is_file():
        # First, since a folder's revision is the hash of all its weights.
        _check_config(recipe, folder, [path.name for path in folder.iterdir()], whole=True)
        find_source(recipe)
        return
    source = find_source(recipe)
    with TemporaryDirectory() as scratch:
        names = _fetch_config(source, Path(scratch))
        _check_config(recipe, Path(scratch), names, whole=False)


def _fetch_config(source: Source, dest: Path) -> list[str]:
    """Returns the names of the source's files."""
    if isinstance(source, StoredSource):
        source.storage.download(CONFIG, dest / CONFIG)
        return list(source.metadata)
    from onnxmill.source.hub import HubSource

    assert isinstance(source, HubSource)
    replace(source, files={CONFIG: source.files[CONFIG]}).fetch_metadata(dest)
    return list(source.files)


def _check_config(recipe: Recipe, model: Path, names: list[str], whole: bool) -> None:
    """`model` is the `whole` folder, or holds only the config."""
    patches = [patch for patch in recipe.patches if isinstance(patch, Patch)]
    edited = {edit.file for patch in patches for edit in patch.edits}
    require_trust(model, names, recipe.trust_remote_code)
    if CONFIG not in edited:  # A patch may be there to mend the very thing that would be refused.
        exporter_for(recipe).check_support(recipe, model, has_tokenizer=whole and not edited)
