"""An export deletes only what it wrote, and only when the replacement is ready."""

import os

import pytest

from onnxmill.errors import BadInputError
from onnxmill.exporting.builds import held_build
from onnxmill.source import patches
from tests.support.patching import apply_patches


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def keep(parent, fingerprint, text="old", afresh=False):
    with held_build(parent, fingerprint) as build, build.writing(afresh) as folder:
        write(folder / "weights.data", text)
    return build


def test_a_forced_build_replaces_the_kept_one_only_when_it_is_whole(tmp_path):
    build = keep(tmp_path, "a")
    write(build.refusal("gate") / "parity.json", "refused")
    write(build.checkpoints / "text.npz", "hours of work")
    before = contents(tmp_path)

    with pytest.raises(OSError, match="full"), held_build(tmp_path, "a"), build.writing(True):
        assert not build.checkpoints.exists()
        raise OSError("The disk is full")
    assert contents(tmp_path) == before

    keep(tmp_path, "a", "new", afresh=True)
    assert contents(build.folder) == {build.artifact / "weights.data": b"new"}


def test_a_run_that_keeps_nothing_evicts_nothing(tmp_path):
    builds = [keep(tmp_path, name) for name in "ab"]
    with held_build(tmp_path, "c"):
        pass
    assert all(build.artifact.exists() for build in builds)


def test_a_forced_build_that_was_killed_leaves_the_kept_one(tmp_path):
    build = keep(tmp_path, "a")
    build.partial.mkdir()
    keep(tmp_path, "b")
    assert build.artifact.exists()


def test_a_users_folder_in_the_work_folder_stays(tmp_path):
    notes = tmp_path / "onnxmill-build-2024" / "notes.txt"
    write(notes, "mine")
    os.utime(notes.parent, (0, 0))
    keep(tmp_path, "a")
    assert notes.read_text() == "mine"


@pytest.mark.parametrize("patched_before", [False, True])
def test_patching_replaces_no_file_of_the_users(tiny_source, tmp_path, patched_before):
    if patched_before:
        apply_patches(tiny_source, tmp_path / "copy")
    write(tmp_path / "copy" / ("notes.txt" if patched_before else "config.json"), "mine")
    before = contents(tmp_path)
    with pytest.raises(BadInputError, match="did not write"):
        apply_patches(tiny_source, tmp_path / "copy")
    assert contents(tmp_path) == before


def test_a_copy_that_fails_leaves_the_one_before(tiny_source, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("The disk is full")

    apply_patches(tiny_source, tmp_path / "copy")
    before = contents(tmp_path)
    monkeypatch.setattr(patches.shutil, "copyfile", fail)
    with pytest.raises(OSError, match="full"):
        apply_patches(tiny_source, tmp_path / "copy")
    assert contents(tmp_path) == before
