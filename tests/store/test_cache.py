"""The model cache and the work folders, as several processes share them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from onnxmill.artifact import WEIGHTS
from onnxmill.errors import BadInputError
from onnxmill.store import DamagedObjectError
from onnxmill.store.cache import identify_model, open_model
from onnxmill.store.registry import Registry
from onnxmill.store.transfer import pull
from onnxmill.store.work import work_folder
from tests.support.registry import publish, write_artifact


def weights_of(ref, store=None):
    with open_model(ref, store) as model:
        return (model.folder / WEIGHTS).read_bytes()


def downloads(proxy):
    return sum(method == "GET" and path.endswith(WEIGHTS) for method, path in proxy.requests)


@contextmanager
def held_by_another_process(imports, expression):
    """Enters the context manager in a child, yields what it gave, and kills the child."""
    script = f"{imports}\nwith {expression} as held:\n print(held, flush=True)\n input()"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child.stdout.readline().strip()
        finally:
            child.kill()


def test_many_users_pull_a_version_once(s3_uri, faulty_s3):
    publish(Registry(s3_uri))
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(weights_of, ["tiny"] * 4, [s3_uri] * 4)) == {b"weights"}
    assert downloads(faulty_s3) == 1


def test_a_damaged_cached_copy_is_mended(s3_uri):
    publish(Registry(s3_uri))
    with open_model("tiny", s3_uri) as model:
        (model.folder / WEIGHTS).write_bytes(b"weighTs")
    assert weights_of("tiny", s3_uri) == b"weights"
    assert list(model.folder.glob(f"{WEIGHTS}*")) == [model.folder / WEIGHTS]


def test_the_exact_reference_outlasts_a_moved_tag(registry):
    store = registry.storage.uri()
    manifest = publish(registry, b"one")
    assert identify_model("tiny", store) == ("tiny", manifest.version, manifest.ref)
    publish(registry, b"two")
    assert (weights_of(manifest.ref, store), weights_of("tiny", store)) == (b"one", b"two")


def test_the_cache_evicts_the_least_recently_used_that_is_not_in_use(
    s3_uri, private_cache, monkeypatch
):
    monkeypatch.setenv("ONNXMILL_CACHE_SIZE", "3.5MB")
    a, b, c, d, e = (publish(Registry(s3_uri), bytes([n]) * 10**6, tag=None) for n in range(5))

    def cached():
        return {path.stem for path in (private_cache / "models").iterdir()}

    imports = "from onnxmill.store.cache import open_model"
    with held_by_another_process(imports, f"open_model({a.ref!r}, {s3_uri!r})"):
        for manifest in (b, c, b, d):
            weights_of(manifest.ref, s3_uri)
        assert cached() == {a.version, b.version, d.version}
    weights_of(e.ref, s3_uri)
    assert cached() == {b.version, d.version, e.version}


def test_eviction_takes_only_cached_versions_and_never_fails_a_run(
    s3_uri, private_cache, monkeypatch
):
    monkeypatch.setenv("ONNXMILL_CACHE_SIZE", "1KB")
    models = private_cache / "models"
    write_artifact(models / "poetry", bytes(10_000))
    (models / "poetry.lock").write_text("mine")
    # A lock that cannot be opened, as another user's cannot.
    write_artifact(models / ("a" * 16), bytes(10_000))
    (models / f"{'a' * 16}.lock").mkdir()
    publish(Registry(s3_uri))
    assert weights_of("tiny", s3_uri) == b"weights"
    assert (models / "poetry.lock").read_text() == "mine"
    assert (models / "poetry" / WEIGHTS).exists()


def test_damage_in_a_folder_store_or_a_pulled_folder_is_refused(folder_registry, tmp_path):
    manifest = publish(folder_registry)
    stored = folder_registry.folder(manifest)
    pull(stored, manifest, tmp_path / "pulled")
    (tmp_path / "pulled" / WEIGHTS).write_bytes(b"weighTs")
    with pytest.raises(DamagedObjectError, match=r"wrong SHA-256\. Pull it again"):
        weights_of(tmp_path / "pulled")
    stored.write(WEIGHTS, b"weighTs")
    with pytest.raises(DamagedObjectError, match="--force"):
        weights_of("tiny", tmp_path / "store")


def test_a_bare_artifact_has_the_version_that_it_would_be_published_as(folder_registry, tmp_path):
    folder = write_artifact(tmp_path / "built", b"weights")
    assert identify_model(str(folder)) == ("built", publish(folder_registry).version, str(folder))


def test_a_folder_does_not_hide_a_published_name(folder_registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_artifact(tmp_path / "tiny", b"local")
    assert weights_of("tiny", "store") == b"local"
    publish(folder_registry, b"published")
    assert weights_of("tiny", "store") == b"published"
    assert weights_of("./tiny", "store") == b"local"


@pytest.mark.parametrize(
    ("ref", "remedy"),
    [("org/model", "onnxmill export"), ("s3://bucket/model", "--store"), (".", "not an onnxmill")],
)
def test_other_things_are_not_models(ref, remedy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInputError, match=remedy):
        weights_of(ref, "store")


def test_a_work_folder_goes_when_its_block_fails(tmp_path):
    with pytest.raises(KeyError), work_folder(tmp_path / "work") as folder:
        (folder / "file").touch()
        raise KeyError
    assert list((tmp_path / "work").iterdir()) == []


def test_a_killed_runs_work_folder_is_swept_and_a_live_ones_is_not(private_cache):
    not_ours = private_cache / "work" / "onnxmill-work-notes"
    not_ours.mkdir(parents=True)
    not_ours.with_suffix(".lock").touch()

    def left_after_a_run():
        with work_folder():
            pass
        return {str(path) for path in (private_cache / "work").iterdir() if path.is_dir()}

    imports = "from onnxmill.store.work import work_folder"
    with held_by_another_process(imports, "work_folder()") as theirs:
        assert theirs in left_after_a_run()
    assert left_after_a_run() == {str(not_ours)}
