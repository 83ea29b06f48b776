"""Deciding what a registry no longer needs, and removing it while others use the registry."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from onnxmill import artifact
from onnxmill.config.names import VERSION_LENGTH, is_name, is_version
from onnxmill.store.disk import PARTIAL_SUFFIX
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import CODE, MANIFEST, REPORTS, Manifest
from onnxmill.store.pins import Pin
from onnxmill.store.registry import Registry
from onnxmill.store.storage import Entry, MissingObjectError, Storage, Upload, tidying
from onnxmill.store.verifying import fault_of

# A publisher that has shown no sign of life for this long is taken for dead.
UPLOAD_GRACE = timedelta(days=1)
_BY_HAND = "delete the folder yourself if it can go"

# People and other tools keep files in a store too, but none of them writes these.
_ONLY_OURS = frozenset({artifact.SPEC, artifact.WEIGHTS, artifact.ENGINE_GRAPH})
_ARTIFACT_FILES = _ONLY_OURS | {
    artifact.GENAI_CONFIG,
    artifact.GENAI_GRAPH,
    artifact.LOGITS_GRAPH,
    artifact.OPTIMUM_GRAPH,
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
}
_HASH = rf"[0-9a-f]{{{VERSION_LENGTH}}}"
_REPORT_FILE = rf"{_HASH}/(parity\.json|report\.html|README\.md)"
_REPORT_OR_CODE = re.compile(
    rf"{REPORTS}/{_REPORT_FILE}|{CODE}/{_HASH}/(patches\.diff|remote_code\.json)"
)
_REFUSAL = re.compile(rf"refusals/[^/]+/{_REPORT_FILE}")


@dataclass(frozen=True)
class PrunePolicy:
    now: datetime
    # The newest versions of each model that stay, whatever their age.
    keep: int = 0
    older_than: timedelta = timedelta(days=30)
    # The outputs of jobs that will never be resumed, so that their pins no longer count.
    released: frozenset[str] = frozenset()

    def is_live(self, pin: Pin) -> bool:
        if pin.kind == "job":
            return pin.holder.rstrip("/") not in self.released
        return self.now - pin.time < UPLOAD_GRACE


@dataclass(frozen=True)
class Verdict:
    name: str
    version: str
    size: int
    remove: bool
    reason: str


@dataclass(frozen=True)
class PruneOutcome:
    versions: list[Verdict] = field(default_factory=list)
    stale_uploads: list[str] = field(default_factory=list)
    old_refusals: list[str] = field(default_factory=list)

    @property
    def freed(self) -> int:
        return sum(verdict.size for verdict in self.versions if verdict.remove)


def prune(
    registry: Registry, policy: PrunePolicy, name: str | None = None, *, apply: bool
) -> PruneOutcome:
    """Say what can go from one model, or from all. Only with `apply` is anything removed."""
    storage = registry.storage
    outcome = PruneOutcome()
    for model in registry.names(name):
        for verdict, keys in _judge(registry, policy, model):
            outcome.versions.append(
                _remove(registry, policy, verdict, keys) if apply and verdict.remove else verdict
            )
    with tidying("Unfinished uploads stay."):
        for upload in list(storage.unfinished_uploads(f"models/{name or ''}")):
            if _is_our_upload(upload.key) and _is_stale(registry, policy, upload):
                if apply:
                    storage.abort(upload)
                outcome.stale_uploads.append(storage.uri(upload.key))
    reports = storage.list(f"refusals/{name or ''}")
    refusals = _grouped((entry for entry in reports if is_refusal_file(entry.key)), depth=3)
    for folder, entries in refusals.items():
        if policy.now - _last_written(entries) > policy.older_than:
            outcome.old_refusals.append(storage.uri(folder))
            for entry in entries if apply else ():
                storage.delete(entry.key)
    if apply:
        with tidying("Pins that have lapsed or were released stay."):
            _drop_lapsed_pins(registry, policy, name)
    return outcome


def _judge(
    registry: Registry, policy: PrunePolicy, name: str
) -> Iterator[tuple[Verdict, list[str]]]:
    """Each version's verdict, with the keys in its folder that we wrote."""
    folders = _version_folders(registry.model_folder(name))
    published = {manifest.version: manifest for manifest in registry.manifests(name)}
    newest = list(published)[: policy.keep]
    uses = _uses(registry, policy, name)
    begun = {pin.version for pin in registry.pins.of(name) if pin.kind == "writer"}
    for version in [*published, *(version for version in folders if version not in published)]:
        manifest, found = published.get(version), folders.get(version, {})
        listed = {MANIFEST, *manifest.objects} if manifest else set()
        ours = [entry for key, entry in found.items() if key in listed or is_published_name(key)]
        if not (manifest or (ours and (version in begun or found.keys() & _ONLY_OURS))):
            continue
        remove = False
        if version in uses:
            reason = ", ".join(uses[version])
        elif version in newest:
            reason = f"among the newest {policy.keep}"
        elif _is_linked(registry.model_folder(name).child(version)):
            reason = "its folder is a link"
        elif manifest:
            age = policy.now - manifest.published
            remove, reason = age > policy.older_than, f"{age.days} days old"
            if remove and (edited := _edited(registry.folder(manifest), manifest, found)):
                remove, reason = False, f"{edited} has changed since it was published; {_BY_HAND}"
        elif MANIFEST in found:
            reason = f"its manifest is damaged, or another version's; {_BY_HAND}"
        elif policy.now - _last_written(ours) < UPLOAD_GRACE:
            reason = "an upload may be in progress"
        else:
            remove, reason = True, "has no manifest"
        size = sum(entry.size for entry in ours)
        yield Verdict(name, version, size, remove, reason), [entry.key for entry in ours]


def _version_folders(model: Storage) -> dict[str, dict[str, Entry]]:
    """Each version's objects, by their keys within its folder."""
    return {
        version: {entry.key.removeprefix(f"{version}/"): entry for entry in entries}
        for version, entries in _grouped(model.list(), depth=1).items()
        if is_version(version)
    }


def _is_linked(folder: Storage) -> bool:
    return isinstance(folder, FolderStorage) and folder.root.is_symlink()


def _edited(folder: Storage, manifest: Manifest, found: dict[str, Entry]) -> str | None:
    """A file that is not as it was published. Only those written after the manifest are hashed."""
    sealed = found.get(MANIFEST)
    for key, expected in manifest.objects.items():
        if entry := found.get(key):
            later = sealed and entry.modified > sealed.modified
            if entry.size != expected.size or (later and fault_of(folder, key, expected)):
                return key
    return None


def _uses(registry: Registry, policy: PrunePolicy, name: str) -> dict[str, list[str]]:
    """Why each version is needed. Pins are read first: a tagger drops its pin after tagging."""
    uses = defaultdict(list)
    for pin in filter(policy.is_live, registry.pins.of(name)):
        job = f"needed by the unfinished job {pin.holder}"
        uses[pin.version].append(job if pin.kind == "job" else "an upload may be in progress")
    tags = registry.tags_of(name)
    for tag in tags.names():
        move = tags.latest_move(tag)
        if move and move.version:
            uses[move.version].append(f"tagged {tag}")
            if move.last_exported and move.last_exported != move.version:
                uses[move.last_exported].append(f"the next export to {tag} would build it again")
    return uses


def _remove(registry: Registry, policy: PrunePolicy, verdict: Verdict, keys: list[str]) -> Verdict:
    """Hide the version, look once more for users, and only then delete its files.

    A tagger pins the version and then looks for the manifest. So either it finds none, or we
    find its pin or its tag.
    """
    folder = registry.model_folder(verdict.name).child(verdict.version)
    try:
        manifest = folder.read(MANIFEST)
    except MissingObjectError:
        manifest = None
    folder.delete(MANIFEST)
    unused = False
    try:
        uses = _uses(registry, policy, verdict.name).get(verdict.version)
        unused = not uses
    finally:
        if manifest is not None and not unused:
            folder.create(MANIFEST, manifest)
    if uses:
        return replace(verdict, remove=False, reason=", ".join(uses))
    model = registry.model_folder(verdict.name)
    # The weights sort last, so whatever an interrupted prune leaves is still known for ours.
    for key in sorted(keys):
        model.delete(key)
    return verdict


def _is_stale(registry: Registry, policy: PrunePolicy, upload: Upload) -> bool:
    if upload.started and policy.now - upload.started < UPLOAD_GRACE:
        return False
    # Some servers give no start time, so a publisher's pin counts as well.
    name = upload.key.split("/")[1]
    pins = registry.pins.of(name) if is_name(name) else []
    return not any(
        pin.kind == "writer" and policy.is_live(pin) and f"/{pin.version}/" in upload.key
        for pin in pins
    )


def _drop_lapsed_pins(registry: Registry, policy: PrunePolicy, name: str | None) -> None:
    for model in [name] if name else list(filter(is_name, registry.storage.folders("pins"))):
        for pin in registry.pins.of(model):
            if not policy.is_live(pin):
                registry.pins.remove(model, pin.version, pin.holder)


def _grouped(entries: Iterable[Entry], depth: int) -> dict[str, list[Entry]]:
    """Entries by the first `depth` parts of their keys."""
    groups = defaultdict(list)
    for entry in entries:
        groups["/".join(entry.key.split("/")[:depth])].append(entry)
    return groups


def _last_written(entries: list[Entry]) -> datetime:
    return max(entry.modified for entry in entries)


def is_published_name(key: str) -> bool:
    """Whether a publisher writes this key of a version's folder. For what no manifest lists."""
    return key in _ARTIFACT_FILES or _REPORT_OR_CODE.fullmatch(key) is not None


def is_refusal_file(key: str) -> bool:
    return _REFUSAL.fullmatch(key) is not None


def _is_our_upload(key: str) -> bool:
    """`key` is that of an unfinished upload under `models/`."""
    if key.endswith(PARTIAL_SUFFIX):
        return True
    match key.split("/", 3):
        case [_, name, version, file]:
            return is_name(name) and is_version(version) and is_published_name(file)
    return False
