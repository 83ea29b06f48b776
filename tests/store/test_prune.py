"""What `prune` removes, and all that it must spare."""

import shutil
from datetime import timedelta

import pytest

from onnxmill.artifact import ENGINE_GRAPH, WEIGHTS
from onnxmill.store import prune as pruning
from onnxmill.store.documents import now
from onnxmill.store.prune import PrunePolicy, prune
from onnxmill.store.registry import Registry
from tests.support.registry import publish, write_report
from tests.support.s3 import BUCKET


def after(days, **options):
    return PrunePolicy(now() + timedelta(days=days), **options)


def removed(outcome):
    return [verdict.version for verdict in outcome.versions if verdict.remove]


def test_only_old_unused_versions_go_and_only_when_applied(registry):
    unused, promoted, running, latest = (publish(registry, bytes([n])) for n in range(4))
    registry.set_tag(promoted, "prod")
    registry.pin("tiny", running.version, "s3://answers/job")
    assert removed(prune(registry, after(29), apply=True)) == []

    before = list(registry.storage.list())
    outcome = prune(registry, after(31), apply=False)
    assert removed(outcome) == [unused.version]
    assert outcome.freed > unused.size
    assert list(registry.storage.list()) == before

    assert prune(registry, after(31), apply=True) == outcome
    assert list(registry.folder(unused).list()) == []
    assert [registry.missing(kept) for kept in (promoted, running, latest)] == [[], [], []]

    registry.unpin("tiny", running.version, "s3://answers/job")
    assert removed(prune(registry, after(31), apply=True)) == [running.version]


def test_the_newest_are_kept_and_other_models_are_left_alone(folder_registry):
    versions = [publish(folder_registry, bytes([n]), tag=None).version for n in range(3)]
    publish(folder_registry, name="other", tag=None)
    assert removed(prune(folder_registry, after(31, keep=2), "tiny", apply=True)) == versions[:1]
    assert folder_registry.versions("other")


def test_an_abandoned_job_can_be_released(folder_registry):
    version = publish(folder_registry, tag=None).version
    folder_registry.pin("tiny", version, "/jobs/a")
    assert "/jobs/a" in prune(folder_registry, after(400), apply=True).versions[0].reason
    policy = after(31, released=frozenset({"/jobs/a"}))
    assert removed(prune(folder_registry, policy, apply=True)) == [version]
    assert list(folder_registry.storage.list()) == []


def test_the_version_that_was_rolled_back_from_stays_until_the_source_changes(folder_registry):
    first, second = publish(folder_registry, b"one"), publish(folder_registry, b"two")
    folder_registry.set_tag(first, "latest")
    assert removed(prune(folder_registry, after(31), apply=False)) == []
    publish(folder_registry, b"three")
    assert second.version in removed(prune(folder_registry, after(31), apply=False))


def test_an_upload_in_progress_is_spared_and_a_dead_one_is_not(registry):
    registry.storage.write(f"models/tiny/{'a' * 16}/{WEIGHTS}", b"half")
    assert removed(prune(registry, after(0, older_than=timedelta(0)), apply=True)) == []
    assert removed(prune(registry, after(2), apply=True)) == ["a" * 16]
    assert list(registry.storage.list()) == []


def test_a_version_being_published_again_is_spared(folder_registry):
    publish(folder_registry, tag=None)
    outcomes = []

    def prune_meanwhile(*progress):
        outcomes.append(prune(folder_registry, after(0, older_than=timedelta(0)), apply=True))

    manifest = publish(folder_registry, progress=prune_meanwhile)
    assert outcomes
    assert not any(map(removed, outcomes))
    assert folder_registry.missing(manifest) == []


def test_a_version_tagged_after_it_was_judged_is_spared(folder_registry, monkeypatch):
    manifest = publish(folder_registry, tag=None)
    remove = pruning._remove

    def tag_first(*arguments):
        folder_registry.set_tag(manifest, "prod")
        return remove(*arguments)

    monkeypatch.setattr(pruning, "_remove", tag_first)
    assert removed(prune(folder_registry, after(31), apply=True)) == []
    assert folder_registry.resolve("tiny:prod") == manifest


def test_stale_multipart_uploads_are_aborted(s3_uri, s3_server):
    registry = Registry(s3_uri)
    key = f"models/tiny/{'a' * 16}/{WEIGHTS}"
    registry.pins.add("tiny", "a" * 16, "a publisher that then died", "writer")
    others = ["models/llama/big.bin", f"models/tiny/{'a' * 16}/backup.tar", "someone-elses/file"]
    for started in (key, *others):
        full_key = f"{registry.storage.prefix}/{started}"
        s3_server.client().create_multipart_upload(Bucket=BUCKET, Key=full_key)
    assert prune(registry, after(0), apply=True).stale_uploads == []
    assert prune(registry, after(2), apply=False).stale_uploads == [f"{s3_uri}/{key}"]
    assert len(list(registry.storage.unfinished_uploads())) == 4
    prune(registry, after(2), apply=True)
    assert sorted(u.key for u in registry.storage.unfinished_uploads()) == others
    assert registry.pins.of("tiny") == []


def test_peoples_own_files_in_the_store_stay(registry):
    old, _ = publish(registry, b"one"), publish(registry, b"two")
    theirs = [
        f"models/classifier/{'b' * 16}/config.json",
        f"models/tiny/{old.version}/NOTES.md",
        f"models/tiny/{old.version}/{old.report_folder}/review.txt",
        "models/tiny/history/latest/.DS_Store",
        "pins/tiny/mine.json",
        "refusals/README.md",
        "refusals/tiny/why/README.md",
    ]
    for key in theirs:
        registry.storage.write(key, b"mine")
    assert removed(prune(registry, after(31), apply=True)) == [old.version]
    assert removed(prune(registry, after(400), apply=True)) == []
    assert [registry.storage.read(key) for key in theirs] == [b"mine"] * len(theirs)
    assert len(list(registry.folder(old).list())) == 2
    assert len(registry.tags_of("tiny").history("latest")) == 2


@pytest.mark.parametrize("edit", [b"GRAPH", b"a longer graph"])
def test_a_version_that_was_edited_stays(folder_registry, edit):
    manifest = publish(folder_registry, tag=None)
    folder_registry.folder(manifest).write(ENGINE_GRAPH, edit)
    [verdict] = prune(folder_registry, after(31), apply=True).versions
    assert f"{ENGINE_GRAPH} has changed" in verdict.reason
    assert folder_registry.folder(manifest).read(ENGINE_GRAPH) == edit


def test_a_backup_beside_the_models_and_what_a_link_leads_to_stay(folder_registry, tmp_path):
    manifest = publish(folder_registry, tag=None)
    folder = folder_registry.folder(manifest).root
    backup = shutil.copytree(folder.parent, folder.parent.with_name("tiny-backup"))
    moved = folder.rename(tmp_path / "other-disk")
    folder.symlink_to(moved)
    assert removed(prune(folder_registry, after(31), apply=True)) == []
    assert (backup / manifest.version / WEIGHTS).exists()
    assert (moved / WEIGHTS).exists()


def test_a_dead_writers_partial_file_is_removed(folder_registry):
    partial = folder_registry.folder(publish(folder_registry)).root / ".1f.onnxmill-partial"
    partial.write_bytes(b"half")
    prune(folder_registry, after(0), apply=True)
    assert partial.exists()
    prune(folder_registry, after(2), apply=True)
    assert not partial.exists()


@pytest.mark.parametrize(("days", "left"), [(29, 2), (31, 0)])
def test_old_refusal_reports_go(folder_registry, tmp_path, days, left):
    folder_registry.keep_refusal("tiny", write_report(tmp_path / "report", "refused"))
    prune(folder_registry, after(days), apply=True)
    assert len(list(folder_registry.storage.list())) == left
