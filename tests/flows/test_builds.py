import os

import pytest

from onnxmill.exporting.builds import held_build


def keep(parent, fingerprint):
    with held_build(parent, fingerprint) as build, build.writing() as folder:
        (folder / "weights.data").write_text(fingerprint)
    return build


def test_a_finished_build_waits_for_the_next_run(tmp_path):
    keep(tmp_path, "a")
    with held_build(tmp_path, "a") as build:
        assert (build.artifact / "weights.data").read_text() == "a"
        build.discard()
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_build_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), held_build(tmp_path, "a") as build, build.writing():
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


def test_only_the_newest_builds_and_those_in_use_are_kept(tmp_path):
    oldest = keep(tmp_path, "a")
    with held_build(tmp_path, "a"):
        builds = [oldest, *(keep(tmp_path, name) for name in "bcd")]
        assert [build.artifact.exists() for build in builds] == [True, False, True, True]


def test_an_old_build_goes(tmp_path):
    old = keep(tmp_path, "a")
    os.utime(old.folder, (0, 0))
    keep(tmp_path, "b")
    assert not old.folder.exists()
