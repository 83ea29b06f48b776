"""Published models: files first, then the manifest, then the tag. Anyone may die in between."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

from onnxmill.artifact import ModelSpec
from onnxmill.config.names import DEFAULT_TAG, Reference, check_name, is_name, is_version
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.store import open_storage
from onnxmill.store.documents import now
from onnxmill.store.folder import FolderStorage
from onnxmill.store.hints import hint_for_name, hint_within_model
from onnxmill.store.manifest import (
    MANIFEST,
    FileDigest,
    Files,
    Manifest,
    Provenance,
    Validation,
    artifact_files,
    content_id,
)
from onnxmill.store.pins import Pins
from onnxmill.store.storage import AccessError, DamagedObjectError, Storage, tidying
from onnxmill.store.tags import Mover, Tags
from onnxmill.store.verifying import REPAIR, read_checked, with_progress
from onnxmill.system.paths import default_store

logger = logging.getLogger(__name__)


class UnknownModelError(BadInputError):
    """The store has no such name, tag or version."""


class Registry:
    def __init__(self, store: str | Path | None = None) -> None:
        self.storage = open_storage(store or default_store())
        self.pins = Pins(self.storage)

    # Where things are

    def model_folder(self, name: str) -> Storage:
        return self.storage.child(f"models/{check_name(name)}")

    def tags_of(self, name: str) -> Tags:
        return Tags(self.model_folder(name))

    def folder(self, manifest: Manifest) -> Storage:
        return self.model_folder(manifest.name).child(manifest.version)

    def uri(self, manifest: Manifest) -> str:
        return self.folder(manifest).uri()

    def report_uri(self, manifest: Manifest) -> str:
        return self.folder(manifest).uri(manifest.report_folder)

    # Looking up

    def names(self, only: str | None = None) -> list[str]:
        """Every model's name, or `only` if the store has it."""
        names = sorted(filter(is_name, self.storage.folders("models")))
        if only is not None and check_name(only) not in names:
            raise self._unknown(Reference(only))
        return [only] if only else names

    def tags(self, name: str) -> dict[str, str]:
        return self.tags_of(name).versions()

    def versions(self, name: str) -> list[str]:
        """The versions that have a manifest, the one written last first."""
        model = self.model_folder(name)
        written = [
            (entry.modified, version)
            for entry in model.list()
            if is_version(version := entry.key.removesuffix(f"/{MANIFEST}"))
        ]
        return [version for _, version in sorted(written, reverse=True)]

    def manifest(self, name: str, version: str) -> Manifest | None:
        folder = self.model_folder(name).child(version)
        manifest = Manifest.read(folder, MANIFEST)
        if manifest and (manifest.name, manifest.version) != (name, version):
            raise DamagedObjectError(f"{folder.uri(MANIFEST)} describes {manifest.ref}. {REPAIR}")
        return manifest

    def manifests(self, name: str) -> list[Manifest]:
        """The readable manifests, newest first."""
        return sorted(self._readable(name), key=lambda manifest: manifest.published, reverse=True)

    def resolve(self, ref: str) -> Manifest:
        wanted = Reference.parse(ref)
        if wanted.version is None:
            version = self.tags_of(wanted.name).version(wanted.tag or DEFAULT_TAG)
        else:
            version = self._complete_version(wanted.name, wanted.version)
        if version and (manifest := self.manifest(wanted.name, version)):
            return manifest
        raise self._unknown(wanted)

    def require_tag(self, name: str, tag: str, *, even_removed: bool = False) -> None:
        move = self.tags_of(name).latest_move(tag)
        if not (move and (move.version or even_removed)):
            raise self._unknown(Reference(name, tag))

    def find(self, name: str, build_fingerprint: str) -> Manifest | None:
        """The version that was built from these very inputs, if there is one."""
        built = self._readable(name)
        return next((m for m in built if m.provenance.build_fingerprint == build_fingerprint), None)

    def latest_published(self, name: str) -> Manifest | None:
        return next(iter(self.manifests(name)), None)

    def missing(self, manifest: Manifest) -> list[str]:
        """The objects that are absent or have the wrong size, judged from one listing."""
        sizes = {entry.key: entry.size for entry in self.folder(manifest).list()}
        wrong = [key for key, file in manifest.objects.items() if sizes.get(key) != file.size]
        return wrong if MANIFEST in sizes else [*wrong, MANIFEST]

    def read_report(self, manifest: Manifest, file: str) -> bytes:
        key = f"{manifest.report_folder}/{file}"
        return read_checked(self.folder(manifest), key, manifest.report[file])

    def published_code(self, manifest: Manifest) -> dict[str, bytes]:
        folder = self.folder(manifest).child(manifest.code_folder)
        return {name: read_checked(folder, name, file) for name, file in manifest.code.items()}

    # Publishing

    def publish(
        self,
        name: str,
        artifact: Path,
        provenance: Provenance,
        validation: Validation,
        *,
        report: Path,
        code: Mapping[str, bytes] = MappingProxyType({}),
        progress: Progress = silent,
    ) -> Manifest:
        """Store an artifact that passed the gate. No tag moves.

        Every file is sent, even one that is there already, so publishing again repairs damage.
        """
        spec = ModelSpec.read(artifact)
        files = artifact_files(artifact)
        report_files = _contents(report)
        manifest = Manifest(
            name=check_name(name),
            version=content_id(files),
            published=now(),
            **spec.model_dump(include=set(Manifest.model_fields) - {"format_version"}),
            provenance=provenance,
            validation=validation,
            files=files,
            report=_digests(report_files),
            code=_digests(code),
        )
        folder = self.folder(manifest)
        with self.pins.writing(name, manifest.version):
            for key, on_bytes in with_progress(files, f"Publishing {name}", progress):
                folder.upload(key, artifact / key, on_bytes)
            _write_all(folder.child(manifest.code_folder), code)
            _write_all(folder.child(manifest.report_folder), report_files)
            self.seal(manifest)
        return manifest

    def revalidate(
        self, manifest: Manifest, provenance: Provenance, validation: Validation, *, report: Path
    ) -> Manifest:
        """Record that a stored version has passed the gate again, under other settings."""
        report_files = _contents(report)
        changes = {"provenance": provenance, "validation": validation}
        renewed = manifest.model_copy(update={**changes, "report": _digests(report_files)})
        with self.pins.writing(manifest.name, manifest.version):
            _write_all(self.folder(renewed).child(renewed.report_folder), report_files)
            self.seal(renewed)
        return renewed

    def seal(self, manifest: Manifest) -> None:
        """Write the manifest, which makes the version visible, once all that it lists is there."""
        self._require(manifest, [key for key in self.missing(manifest) if key != MANIFEST])
        manifest.write(self.folder(manifest), MANIFEST)

    def keep_refusal(self, name: str, report: Path) -> str:
        """Store the report of an artifact that the gate refused, and return its folder's URI."""
        files = _contents(report)
        folder = self.storage.child(f"refusals/{check_name(name)}/{content_id(_digests(files))}")
        _write_all(folder, files)
        return folder.uri()

    # Tags and pins

    def advance_tag(self, manifest: Manifest, tag: str) -> bool:
        """Point `tag` at what an export gave, unless that would undo a rollback.

        Returns whether the tag now names the version.
        """
        move = self.tags_of(manifest.name).latest_move(tag)
        if move and move.last_exported == manifest.version:
            return move.version == manifest.version
        self.set_tag(manifest, tag, by="export")
        return True

    def set_tag(
        self, manifest: Manifest, tag: str, by: Mover = "hand", copied_from: str | None = None
    ) -> None:
        with self.pins.writing(manifest.name, manifest.version):
            self._require(manifest, self.missing(manifest))
            self.tags_of(manifest.name).move(tag, manifest.version, by, copied_from)

    def pin(self, name: str, version: str, job_uri: str) -> None:
        """Keep `prune` from removing the version until `unpin`."""
        try:
            self.pins.add(name, version, job_uri, "job")
        except AccessError:
            logger.warning(
                "The store is read-only, so `models prune` cannot know that this job needs %s@%s.",
                name,
                version,
            )

    def unpin(self, name: str, version: str, job_uri: str) -> None:
        with tidying(f"{name}@{version} stays pinned until `models prune --release {job_uri}`."):
            try:
                self.pins.remove(name, version, job_uri)
            except AccessError as error:  # A read-only store took no pin in the first place.
                logger.debug("The pin stays, if there is one. %s", error)

    def _require(self, manifest: Manifest, missing: list[str]) -> None:
        if missing:
            raise DamagedObjectError(
                f"{self.uri(manifest)} is incomplete: it lacks {', '.join(missing)}. {REPAIR}"
            )

    def _readable(self, name: str) -> Iterator[Manifest]:
        for version in self.versions(name):
            try:
                if manifest := self.manifest(name, version):
                    yield manifest
            except DamagedObjectError as error:
                logger.warning("%s", error)

    def _complete_version(self, name: str, start: str) -> str | None:
        if is_version(start):
            return start
        matches = [version for version in self.versions(name) if version.startswith(start)]
        if len(matches) > 1:
            raise BadInputError(f"{name}@{start} could be {' or '.join(matches)}. Give more of it.")
        return matches[0] if matches else None

    def _unknown(self, wanted: Reference) -> UnknownModelError:
        """The error for a reference that names nothing, with what was probably meant."""
        names = self.names()
        if wanted.name not in names:
            hint = hint_for_name(wanted, names)
        else:
            hint = hint_within_model(
                wanted, list(self.tags(wanted.name)), self.versions(wanted.name)
            )
        return UnknownModelError(f"{wanted} is not in {self.storage.uri()}. {hint}")


def _contents(folder: Path) -> dict[str, bytes]:
    storage = FolderStorage(folder)
    return {entry.key: storage.read(entry.key) for entry in storage.list()}


def _digests(contents: Mapping[str, bytes]) -> Files:
    return {name: FileDigest.of_bytes(data) for name, data in contents.items()}


def _write_all(storage: Storage, contents: Mapping[str, bytes]) -> None:
    for key, data in contents.items():
        storage.write(key, data)
