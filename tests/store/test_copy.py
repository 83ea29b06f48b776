"""`models copy`, between folders and buckets."""

from datetime import timedelta
from itertools import count

import pytest

from onnxmill.artifact import WEIGHTS
from onnxmill.errors import BadInputError
from onnxmill.store import DamagedObjectError
from onnxmill.store.audit import audit
from onnxmill.store.copying import copy_version
from onnxmill.store.documents import now
from onnxmill.store.folder import FolderStorage
from onnxmill.store.manifest import MANIFEST
from onnxmill.store.prune import PrunePolicy, prune
from onnxmill.store.registry import Registry
from tests.support.registry import VALIDATION, publish


@pytest.fixture
def target(tmp_path):
    return Registry(tmp_path / "target")


def contents(registry):
    return {entry.key: entry.stamp for entry in registry.storage.list()}


@pytest.mark.parametrize("into_a_bucket", [False, True])
def test_a_version_arrives_whole_and_only_once(registry, target, s3_uri, into_a_bucket):
    target = Registry(f"{s3_uri}-target") if into_a_bucket else target
    manifest = publish(registry, code={"patches.diff": b"diff"})
    source = contents(registry)
    assert copy_version(registry, manifest, target, "prod").copied
    arrived = target.resolve("tiny:prod")
    assert arrived.model_copy(update={"published": manifest.published}) == manifest
    assert audit(None, target.storage.uri()) == {manifest.ref: []}
    assert target.find("tiny", "build") == arrived
    before = contents(target)
    assert not copy_version(registry, manifest, target, "prod").copied
    assert (contents(registry), contents(target)) == (source, before)


@pytest.mark.parametrize("damage", ["changed", "gone"])
@pytest.mark.parametrize("file", [WEIGHTS, "README.md"])
def test_a_damaged_source_sends_nothing(registry, target, damage, file):
    manifest = publish(registry)
    folder, [key] = registry.folder(manifest), [k for k in manifest.objects if k.endswith(file)]
    if damage == "gone":
        folder.delete(key)
    else:
        folder.write(key, folder.read(key).upper())
    with pytest.raises(DamagedObjectError, match=f"{file} (is missing|has the wrong SHA-256)"):
        copy_version(registry, manifest, target, "latest")
    assert contents(target) == {}


def test_a_destination_that_spoils_a_file_gets_no_manifest(folder_registry, target, monkeypatch):
    manifest = publish(folder_registry)

    def upload_zeros(self, key, path, on_bytes):
        self.write(key, bytes(path.stat().st_size))

    with monkeypatch.context() as patch, pytest.raises(DamagedObjectError, match="what was sent"):
        patch.setattr(FolderStorage, "upload", upload_zeros)
        copy_version(folder_registry, manifest, target, "latest")
    assert target.versions("tiny") == [] and target.tags("tiny") == {}
    copy_version(folder_registry, manifest, target, "latest")
    assert audit(None, target.storage.uri()) == {manifest.ref: []}


@pytest.mark.parametrize("key", [WEIGHTS, MANIFEST])
def test_a_conflicting_destination_is_replaced_only_by_force(folder_registry, target, key):
    manifest = publish(folder_registry)
    target.folder(publish(target, tag=None)).write(key, b"WEIGHTS")
    before = contents(target)
    with pytest.raises(DamagedObjectError, match="--force"):
        copy_version(folder_registry, manifest, target, "latest")
    assert contents(target) == before
    copy_version(folder_registry, manifest, target, "latest", force=True)
    assert audit(None, target.storage.uri()) == {manifest.ref: []}


def test_the_destinations_own_proof_of_the_same_bytes_stays(folder_registry, target):
    manifest = publish(folder_registry)
    stricter = VALIDATION.model_copy(update={"gate_fingerprint": "stricter"})
    own = publish(target, tag=None, report="passed here", validation=stricter)
    copy_version(folder_registry, manifest, target, "prod")
    assert target.resolve("tiny:prod") == own
    copy_version(folder_registry, manifest, target, "prod", force=True)
    assert target.resolve("tiny:prod").validation == VALIDATION


def test_a_copy_that_dies_at_any_write_is_resumed(folder_registry, tmp_path, monkeypatch):
    manifest = publish(folder_registry)

    def dying(write, last, writes):
        def write_or_die(*arguments):
            if next(writes) == last:
                raise KeyboardInterrupt
            write(*arguments)

        return write_or_die

    resent = []
    for last in range(len(manifest.objects) + 3):  # with a pin, the manifest and a second pin
        target, writes = Registry(tmp_path / str(last)), count()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for name in ("write", "upload"):
                patch.setattr(
                    FolderStorage, name, dying(getattr(FolderStorage, name), last, writes)
                )
            copy_version(folder_registry, manifest, target, "latest")
        assert not any(audit(None, target.storage.uri()).values())
        resent.append(copy_version(folder_registry, manifest, target, "latest").bytes_sent)
        assert audit("tiny:latest", target.storage.uri()) == {manifest.ref: []}
    assert len(set(resent)) == len(manifest.objects) + 1


def test_prune_takes_nothing_from_under_a_copy(folder_registry, target):
    manifest = publish(folder_registry)
    publish(target, tag=None)

    def prune_all(*_):
        assert not prune(target, PrunePolicy(now(), older_than=timedelta(0)), apply=True).freed

    copy_version(folder_registry, manifest, target, "latest", progress=prune_all)
    assert audit("tiny:latest", target.storage.uri()) == {manifest.ref: []}


def test_an_old_version_is_young_where_it_arrives(folder_registry, target):
    old = publish(folder_registry).model_copy(update={"published": now() - timedelta(days=90)})
    copy_version(folder_registry, old, target, None)
    assert not prune(target, PrunePolicy(now()), apply=True).freed


def test_a_store_is_not_copied_into_itself(folder_registry, tmp_path):
    manifest = publish(folder_registry)
    (tmp_path / "link").symlink_to(folder_registry.storage.uri())
    with pytest.raises(BadInputError, match="Name the source with --store"):
        copy_version(folder_registry, manifest, Registry(tmp_path / "link"), "prod")
