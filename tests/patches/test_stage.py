import ast
import json
import subprocess
import sys

import pytest

from onnxmill.config.patches import Patch
from onnxmill.errors import BadInputError
from onnxmill.source.patches import check_code_unchanged
from tests.support.patching import apply_patches
from tests.support.remote_model import tiny_remote_model

pytestmark = pytest.mark.compat

MODELING = "modeling_phi3_small.py"


@pytest.fixture
def source(tmp_path):
    return tiny_remote_model(tmp_path / "source", num_hidden_layers=1)


def patch(source, *patches):
    return apply_patches(source, source.with_name("patched"), patches, trust_remote_code=True)


def own(name="mine", file=MODELING, **edit):
    return Patch(name=name, edits=[{"file": file, **edit}])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_cache_of_symlinks_is_never_written_through(source, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in source.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    before = contents(source)

    record = patch(snapshot)
    again = patch(snapshot)

    assert contents(source) == contents(snapshot) == before
    assert again == record
    assert (record.folder / MODELING).read_bytes() != before[MODELING]
    assert [p.name for p in record.folder.iterdir() if p.is_symlink()] == ["model.safetensors"]


def test_the_published_diff_turns_the_source_into_the_copy(source, tmp_path):
    (source / MODELING).write_text((source / MODELING).read_text().rstrip())
    record = patch(source, own(code="1.702", new="1.7"))
    (tmp_path / "patches.diff").write_bytes(record.published_files()["patches.diff"])
    subprocess.run(["git", "apply", tmp_path / "patches.diff"], cwd=source, check=True)
    assert contents(source) == contents(record.folder)
    assert record.names[-1] == "mine"
    assert "phi3small-no-triton" in record.note


def test_remote_code_needs_trust(source, tmp_path):
    with pytest.raises(BadInputError, match=f"{MODELING}.*--trust-remote-code"):
        apply_patches(source, tmp_path / "patched")
    assert not (tmp_path / "patched").exists()


def test_code_that_transformers_has_built_in_is_left_behind(source, tmp_path):
    rewrite(source / "config.json", '"phi3small"', '"phi3"')
    record = apply_patches(source, tmp_path / "patched")
    assert record.note == "The model has no remote code to run; no patches."
    assert (record.diff, record.code) == ("", {})
    assert not list(record.folder.glob("*.py"))


def test_a_patch_can_mend_the_config_of_any_model(source, tmp_path):
    rewrite(source / "config.json", '"phi3small"', '"llama"')
    mend = own(file="config.json", text='"use_cache": true', new='"use_cache": false')
    record = apply_patches(source, tmp_path / "patched", [mend])
    assert json.loads((record.folder / "config.json").read_text())["use_cache"] is False


def test_reformatted_code_is_patched_alike(source):
    def trees(folder):
        return {path.name: ast.dump(ast.parse(path.read_text())) for path in folder.glob("*.py")}

    expected = trees(patch(source).folder)
    for path in source.glob("*.py"):
        text = "# Licence\n" * 7 + ast.unparse(ast.parse(path.read_text()))
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert trees(patch(source).folder) == expected


def test_a_patch_whose_target_is_gone_fails_by_name_and_can_be_skipped(source):
    rewrite(source / MODELING, "assert is_flash_attention_available,", "_ =")
    with pytest.raises(
        BadInputError, match=f"'phi3small-no-flash-assert' failed: {MODELING} lacks"
    ):
        patch(source)
    record = patch(source, Patch(name="phi3small-no-flash-assert", edits=[]))
    assert "phi3small-no-flash-assert" not in record.names


@pytest.mark.parametrize(
    ("patches", "complaint"),
    [
        (["phi3small-no-trtion"], "no built-in patch.*phi3small-no-triton"),
        ([own(file="gone.py", text="x", new="y")], "'mine' failed: gone.py is not among"),
        ([own(code="1.702", new="1.7 +* (")], "'mine' failed.*does not parse"),
        ([own(file="config.json", text="true", new="yes")], "'mine' failed.*does not parse"),
        ([own(new="x = 1")], "would overwrite"),
        ([own(file="model.safetensors", text="x", new="y")], "not UTF-8 text"),
        ([own(text="nn", new="nn")] * 2, "Two patches are named 'mine'"),
    ],
)
def test_a_bad_patch_is_refused(source, patches, complaint):
    with pytest.raises(BadInputError, match=complaint):
        patch(source, *patches)


@pytest.mark.parametrize("dest", [".", "..", "inner"])
def test_the_copy_may_not_overlap_the_source(source, dest):
    before = contents(source)
    with pytest.raises(BadInputError, match="overlaps"):
        apply_patches(source, source / dest, trust_remote_code=True)
    assert contents(source) == before


def test_the_digest_follows_patches_and_code(source):
    plain = patch(source).digest
    assert patch(source, "phi3small-no-triton").digest == plain
    assert patch(source, own(code="1.702", new="1.7")).digest != plain
    rewrite(source / "triton_flash_blocksparse_attn.py", "GPU", "TPU")
    assert patch(source).digest != plain


def test_a_fine_tune_that_points_at_its_base_uses_its_own_files(source):
    rewrite(source / "config.json", '"modeling_', '"microsoft/base--modeling_')
    assert "--" not in (patch(source).folder / "config.json").read_text()
    (source / MODELING).unlink()
    with pytest.raises(BadInputError, match=r"Copy the \.py files of microsoft/base"):
        patch(source)


def test_changed_code_stops_the_run_and_shows_the_diff(source):
    published = patch(source).published_files()["remote_code.json"]
    check_code_unchanged(patch(source, own(code="1.702", new="1.7")), published, "abc")

    rewrite(source / MODELING, "import torch\n", "import torch\nimport os  # \x1b[2K\n")
    (source / "extra.py").write_text("x = 1\n")
    with pytest.raises(BadInputError) as stop:
        check_code_unchanged(patch(source), published, "abc")
    for part in ("+import os  # \\x1b[2K", "+++ b/extra.py", "--revision abc"):
        assert part in str(stop.value)


@pytest.mark.parametrize(
    ("published", "complaint"), [(b'{"format_version": 2}', "Upgrade"), (b"[", "damaged")]
)
def test_an_unreadable_record_is_no_consent(source, published, complaint):
    with pytest.raises(BadInputError, match=complaint):
        check_code_unchanged(patch(source), published, "abc")


def test_the_stage_and_the_tokenizer_need_no_torch(source, tmp_path):
    script = """
import sys
from pathlib import Path
from onnxmill.source.patches import plan_patches, write_patched
from onnxmill.source.tokenizer_files import write_tokenizer
source, patched, out = map(Path, sys.argv[1:])
write_tokenizer(write_patched(source, patched, plan_patches(source, (), True)), out)
print({"torch", "transformers"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, source, tmp_path / "patched", tmp_path / "out"]
    assert subprocess.check_output(command, text=True).strip() == "set()"
