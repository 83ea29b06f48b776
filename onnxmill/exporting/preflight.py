"""Refuses a mistaken export in about a second, before a server starts or weights are fetched."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxmill.config.recipe import Recipe, recipe_hint
from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.prompts.recipe_files import read_prompt_file
from onnxmill.source.download import Source, resolve_source
from onnxmill.source.files import CONFIG
from onnxmill.source.patches import Patch, require_trust
from onnxmill.source.stored import StoredSource
from onnxmill.store.registry import Registry
from onnxmill.system.resources import parse_size

# In tokenizer.json, with its merges. Those of the supported families take 35 to 75.
_MOST_BYTES_PER_TOKEN = 100
_MOST_SETTINGS_BYTES = 50_000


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


def check_support(recipe: Recipe, model: Path) -> None:
    # Here and below, imports wait until they are needed, so that a typo does not wait for them.
    if recipe.exporter == "optimum":
        from onnxmill.exporting.optimum.exporter import check_support
    else:
        from onnxmill.exporting.native.support import check_support
    check_support(model, recipe.precision, recipe.provider)


def check_size(recipe: Recipe, model: Path, tokenizer_size: int | None) -> None:
    """Refuse a `max_size` that cannot be met. An unknown tokenizer is taken to be weightless."""
    if not recipe.max_size:
        return
    from onnxmill.exporting.native.calibration.budget import least_size, too_small
    from onnxmill.families.catalog import describe
    from onnxmill.families.config import Config
    from onnxmill.families.weights import weight_shapes

    architecture, layout = describe(Config.read(model))
    shapes, size = weight_shapes(architecture, layout), parse_size(recipe.max_size)
    least = least_size(architecture, shapes, recipe.provider, recipe.fits_cache)
    if tokenizer_size is None and size < least:
        # The figure that is offered must not be refused in turn.
        allowance = _MOST_BYTES_PER_TOKEN * architecture.vocab_size + _MOST_SETTINGS_BYTES
        raise too_small(size, least + allowance, ", or a little less with a small tokenizer")
    if tokenizer_size is not None and size < least + tokenizer_size:
        raise too_small(size, least + tokenizer_size)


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
    if CONFIG in edited:
        return  # The patch may be there to mend the very thing that would be refused.
    check_support(recipe, model)
    if recipe.max_size:
        from onnxmill.source.tokenizer_files import convert_tokenizer

        known = whole and not edited
        check_size(recipe, model, convert_tokenizer(model).size if known else None)
