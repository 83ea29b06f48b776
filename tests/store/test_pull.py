"""A pull changes a folder only once the version has arrived, and loses nothing of the user's."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxmill.artifact import ENGINE_GRAPH, WEIGHTS
from onnxmill.errors import BadInputError, PassingFaultError
from onnxmill.store import DamagedObjectError
from onnxmill.store.cache import open_model
from onnxmill.store.manifest import MANIFEST
from onnxmill.store.registry import Registry
from onnxmill.store.transfer import pull
from tests.support.registry import publish


@pytest.fixture
def pulled(tmp_path):
    return tmp_path / "pulled"


def pull_latest(registry, folder, **options):
    manifest = registry.resolve("tiny")
    pull(registry.folder(manifest), manifest, folder, **options)
    return manifest


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def weights_in(folder):
    with open_model(folder) as model:
        return (model.folder / WEIGHTS).read_bytes()


def test_an_outage_half_way_leaves_the_earlier_pull_as_it_was(
    s3_uri, faulty_s3, pulled, monkeypatch
):
    registry = Registry(s3_uri)
    publish(registry, b"one", code={"a.py": b"a"})
    pull_latest(registry, pulled)
    before = contents(pulled)
    publish(registry, b"two", report="newer")
    monkeypatch.setenv("ONNXMILL_OUTAGE_SECONDS", "0")
    faulty_s3.inject("outage", times=None, path="parity.json")
    with pytest.raises(PassingFaultError):
        pull_latest(registry, pulled)
    assert contents(pulled) == before


def test_a_damaged_version_leaves_the_earlier_pull_as_it_was(folder_registry, pulled):
    publish(folder_registry, b"one")
    pull_latest(folder_registry, pulled)
    before = contents(pulled)
    folder_registry.folder(publish(folder_registry, b"two")).write(WEIGHTS, b"twO")
    with pytest.raises(DamagedObjectError):
        pull_latest(folder_registry, pulled)
    assert contents(pulled) == before


@pytest.mark.parametrize("moment", ["fetching", "placing"])
def test_a_killed_pull_is_finished_by_the_next(folder_registry, pulled, tmp_path, moment):
    publish(folder_registry, b"one")
    pull_latest(folder_registry, pulled)
    publish(folder_registry, b"two", report="newer")
    place = ".onnxmill-pull/files/reports" if moment == "fetching" else "pulled/reports"
    script = (
        "import os, sys\nfrom onnxmill.cli.main import main\n"
        f"dies = lambda event, paths: event == 'os.rename' and {place!r} in str(paths[1])\n"
        "sys.addaudithook(lambda *call: dies(*call) and os._exit(9))\nmain()"
    )
    command = [sys.executable, "-c", script, "pull", "tiny", pulled, "--store", tmp_path / "store"]
    assert subprocess.run(command).returncode == 9
    if moment == "fetching":
        assert weights_in(pulled) == b"one"
    else:
        with pytest.raises(BadInputError, match="did not finish"):
            weights_in(pulled)
    # The weights had arrived, so they are not needed again.
    pull_latest(folder_registry, tmp_path / "clean")
    folder_registry.folder(folder_registry.resolve("tiny")).delete(WEIGHTS)
    pull_latest(folder_registry, pulled)
    assert contents(pulled) == contents(tmp_path / "clean")


def test_what_is_in_the_way_is_kept_under_another_name(folder_registry, pulled, tmp_path, caplog):
    old = publish(folder_registry, b"one", code={"a.py": b"a"})
    pull_latest(folder_registry, pulled)
    (pulled / ENGINE_GRAPH).write_bytes(b"edited")
    (pulled / f"{ENGINE_GRAPH}.kept-1").write_bytes(b"edited earlier")
    (pulled / old.code_folder / "a.py").write_bytes(b"patched")
    (pulled / WEIGHTS).symlink_to((pulled / WEIGHTS).rename(tmp_path / "other-disk"))
    (pulled / "answers").mkdir()
    (pulled / "answers" / ".1f.onnxmill-partial").write_bytes(b"a live job's")
    publish(folder_registry, b"two")
    new = pull_latest(folder_registry, pulled)

    assert weights_in(pulled) == b"two"
    assert {
        k: v for k, v in contents(pulled).items() if v and k not in {*new.objects, MANIFEST}
    } == {
        f"{ENGINE_GRAPH}.kept-1": b"edited earlier",
        f"{ENGINE_GRAPH}.kept-2": b"edited",
        f"{old.code_folder}/a.py.kept-1": b"patched",
        f"{WEIGHTS}.kept-1": b"one",
        "answers/.1f.onnxmill-partial": b"a live job's",
    }
    assert f"kept as {ENGINE_GRAPH}.kept-2" in caplog.text


def test_a_manifest_that_cannot_be_read_is_kept_too(folder_registry, pulled):
    publish(folder_registry)
    pull_latest(folder_registry, pulled)
    (pulled / MANIFEST).write_text('{"name": "a web app"}')
    pull_latest(folder_registry, pulled)
    assert weights_in(pulled) == b"weights"
    assert (pulled / f"{MANIFEST}.kept-1").read_text() == '{"name": "a web app"}'


@pytest.mark.parametrize("moment", ["while making it", "after making it"])
def test_a_pull_goes_on_if_another_has_just_cleared_the_staging_folder(
    folder_registry, pulled, monkeypatch, moment
):
    manifest, make = publish(folder_registry, b"weights"), os.mkdir

    def make_and_lose_once(path, *args):
        make(path, *args)
        if path == pulled / ".onnxmill-pull":
            monkeypatch.setattr(os, "mkdir", make)
            path.rmdir()
            if moment == "while making it":
                raise FileExistsError(errno.EEXIST, "File exists")

    monkeypatch.setattr(os, "mkdir", make_and_lose_once)
    pull_latest(folder_registry, pulled)
    assert os.mkdir is make
    assert {key for key, data in contents(pulled).items() if data} == {*manifest.objects, MANIFEST}


def test_pulls_into_one_folder_take_turns(folder_registry, pulled):
    manifest = publish(folder_registry, os.urandom(1 << 20))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(pull_latest, [folder_registry] * 8, [pulled] * 8))
    assert {key for key, data in contents(pulled).items() if data} == {*manifest.objects, MANIFEST}
