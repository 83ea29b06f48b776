"""Deciding what a registry no longer needs, and removing it while others use the registry."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from onnxmill.store.manifest import MANIFEST
from onnxmill.store.names import is_name, is_version
from onnxmill.store.pins import Pin
from onnxmill.store.registry import Registry
from onnxmill.store.storage import Entry, MissingObjectError, Upload

# A publisher that has shown no sign of life for this long is taken for dead.
UPLOAD_GRACE = timedelta(days=1)


@dataclass(frozen=True)
class Policy:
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
class Outcome:
    versions: list[Verdict] = field(default_factory=list)
    stale_uploads: list[str] = field(default_factory=list)
    old_refusals: list[str] = field(default_factory=list)

    @property
    def freed(self) -> int:
        return sum(verdict.size for verdict in self.versions if verdict.remove)


def prune(registry: Registry, policy: Policy, name: str | None = None, *, apply: bool) -> Outcome:
    """Say what can go from one model, or from all. Only with `apply` is anything removed."""
    storage = registry.storage
    outcome = Outcome()
    for model in registry.names(name):
        for verdict in _judge(registry, policy, model):
            outcome.versions.append(
                _remove(registry, policy, verdict) if apply and verdict.remove else verdict
            )
    for upload in list(storage.unfinished_uploads(f"models/{name or ''}")):
        if _is_stale(registry, policy, upload):
            outcome.stale_uploads.append(storage.uri(upload.key))
            if apply:
                storage.abort(upload)
    refusals = _grouped(storage.list(f"refusals/{name or ''}"), depth=3)
    for folder, entries in refusals.items():
        if policy.now - _last_written(entries) > policy.older_than:
            outcome.old_refusals.append(storage.uri(folder))
            for entry in entries if apply else ():
                storage.delete(entry.key)
    if apply:
        _drop_lapsed_pins(registry, policy, name)
    return outcome


def _judge(registry: Registry, policy: Policy, name: str) -> Iterator[Verdict]:
    folders = _grouped(registry.model_folder(name).list(), depth=1)
    published = {manifest.version: manifest.published for manifest in registry.manifests(name)}
    newest = list(published)[: policy.keep]
    uses = _uses(registry, policy, name)
    unfinished = [
        version for version in folders if is_version(version) and version not in published
    ]
    for version in [*published, *unfinished]:
        entries = folders.get(version, [])
        remove = False
        if version in uses:
            reason = ", ".join(uses[version])
        elif version in newest:
            reason = f"among the newest {policy.keep}"
        elif version in published:
            age = policy.now - published[version]
            remove, reason = age > policy.older_than, f"{age.days} days old"
        elif policy.now - _last_written(entries) < UPLOAD_GRACE:
            reason = "an upload may be in progress"
        else:
            remove, reason = True, "has no readable manifest"
        yield Verdict(name, version, sum(entry.size for entry in entries), remove, reason)


def _uses(registry: Registry, policy: Policy, name: str) -> dict[str, list[str]]:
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


def _remove(registry: Registry, policy: Policy, verdict: Verdict) -> Verdict:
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
        return Verdict(verdict.name, verdict.version, verdict.size, False, ", ".join(uses))
    model = registry.model_folder(verdict.name)
    for entry in list(model.list(verdict.version)):
        model.delete(entry.key)
    return verdict


def _is_stale(registry: Registry, policy: Policy, upload: Upload) -> bool:
    if upload.started and policy.now - upload.started < UPLOAD_GRACE:
        return False
    # Some servers give no start time, so a publisher's pin counts as well.
    name = upload.key.split("/")[1]
    pins = registry.pins.of(name) if is_name(name) else []
    return not any(
        pin.kind == "writer" and policy.is_live(pin) and f"/{pin.version}/" in upload.key
        for pin in pins
    )


def _drop_lapsed_pins(registry: Registry, policy: Policy, name: str | None) -> None:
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
