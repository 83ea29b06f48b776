"""`models verify`: hash what is stored again, and check that each tag leads somewhere."""

from collections.abc import Iterator
from pathlib import Path

from onnxmill.config.names import is_name
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.store.cache import locate, pulled_manifest
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import MANIFEST
from onnxmill.store.registry import Registry
from onnxmill.store.storage import DamagedObjectError
from onnxmill.store.verifying import verify


def audit(ref: str | None, store: str | None, progress: Progress = silent) -> dict[str, list[str]]:
    """The faults of each version that `ref` covers: a bare name covers all of a model's."""
    registry = Registry(store)
    if ref is None or (is_name(ref) and ref in registry.names()):
        models = registry.names(ref)
        return dict(item for name in models for item in _audit_model(registry, name, progress))
    found = locate(ref, store)
    if not isinstance(found, Path):
        return {found.ref: verify(registry.folder(found), found.objects, progress)}
    manifest = pulled_manifest(found)
    if manifest is None:
        raise BadInputError(f"{found} has no {MANIFEST} to verify it by. Name a pulled folder.")
    return {str(found): verify(FolderStorage(found), manifest.objects, progress)}


def _audit_model(
    registry: Registry, name: str, progress: Progress
) -> Iterator[tuple[str, list[str]]]:
    for version in registry.versions(name):
        try:
            if manifest := registry.manifest(name, version):
                yield manifest.ref, verify(registry.folder(manifest), manifest.objects, progress)
        except DamagedObjectError as error:
            yield f"{name}@{version}", [str(error)]
    tags = registry.tags_of(name)
    for tag in tags.names():
        try:
            tagged = tags.version(tag)
            if tagged and not registry.manifest(name, tagged):
                yield f"{name}:{tag}", [f"names {tagged}, which has no manifest"]
        except DamagedObjectError as error:
            yield f"{name}:{tag}", [str(error)]
