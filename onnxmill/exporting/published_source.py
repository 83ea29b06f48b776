"""The model that a published version was made from, fetched and patched again."""

from pathlib import Path
from typing import NamedTuple

from onnxmill.config.files import validated
from onnxmill.config.recipe import PatchEntry
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.source.adapters.source import with_base
from onnxmill.source.download import Source, resolve_source
from onnxmill.source.patches import plan_patches, write_patched
from onnxmill.store.manifest import Manifest
from onnxmill.system.versioned import Frozen


class SourceModel(NamedTuple):
    folder: Path
    trust_remote_code: bool


class _StoredRecipe(Frozen):
    """The keys that bear on the source. A newer release may have stored others too."""

    patches: tuple[PatchEntry, ...] = ()
    trust_remote_code: bool = False


def find_published_source(manifest: Manifest) -> Source:
    """Refuses a source that is gone or has changed. No weights are fetched."""
    made, base = manifest.provenance, manifest.provenance.base
    try:
        source = resolve_source(made.source, made.revision)
        return with_base(source, f"{base.source}@{base.revision}" if base else None)
    except BadInputError as error:
        on_base = f", on {base.source} at {base.revision[:12]}" if base else ""
        raise BadInputError(
            f"{manifest.ref} was made from {made.source} at revision {made.revision[:12]}"
            f"{on_base}, and PyTorch needs those very files. Put them back, or export the model "
            f"again from where it is now. The cause: {error}"
        ) from None


def fetch_published_source(
    manifest: Manifest, scratch: Path, progress: Progress = silent
) -> SourceModel:
    """The result lies in `scratch`. Weights that are on this machine already are only linked."""
    recipe = validated(_StoredRecipe, manifest.provenance.recipe, f"The recipe of {manifest.ref}")
    source, original = find_published_source(manifest), scratch / "original"
    source.fetch_metadata(original)
    patches = plan_patches(original, recipe.patches, recipe.trust_remote_code)
    source.fetch_weights(original, progress)
    patched = write_patched(original, scratch / "patched", patches)
    return SourceModel(patched, recipe.trust_remote_code)
