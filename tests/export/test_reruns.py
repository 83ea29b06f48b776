"""The flow on a fine-tune: publishing it, mending an old version, and following its advice."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from onnxmill.config import gate as settings
from onnxmill.config.recipe import resolve_recipe
from onnxmill.errors import BadInputError, GateRefusalError, OnnxmillError
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.plan import read_prompts
from onnxmill.flows.export import export
from onnxmill.gate import validation as gate
from onnxmill.source import tokenizer_files
from onnxmill.store.registry import Registry
from tests.flows.helpers import write_recipe
from tests.support.fine_tunes import VALUE_HEAD, WRAPPINGS, name_only_end_of_text, resave


@pytest.fixture
def source(tiny_source, tmp_path):
    return shutil.copytree(tiny_source, tmp_path / "My Bot")


@pytest.fixture
def run(prefect_api, tmp_path, monkeypatch):
    """The flow, less the gate's child processes, which would spend seconds importing torch."""
    monkeypatch.setattr(gate, "run_isolated", lambda job, *args, **kwargs: job(*args, **kwargs))
    monkeypatch.chdir(tmp_path)
    return partial(export, store=str(tmp_path / "store"), work_dir=str(tmp_path / "work"))


def test_a_version_with_a_wrong_tokenizer_is_rebuilt_once(run, source, tmp_path, monkeypatch):
    name_only_end_of_text(source)
    resave(source, WRAPPINGS["stacked"], VALUE_HEAD)
    recipe = write_recipe(tmp_path / "bot.yaml", source)
    with monkeypatch.context() as unrepaired:
        unrepaired.setattr(tokenizer_files, "unnamed_turn_end", lambda *_: None)
        old = run(recipe)

    new = run(recipe)

    assert "answers end at <|im_end|>" in new.reason
    assert new.tagged_version == new.version != old.version
    assert run(recipe).work == "nothing"
    # So a job that began with the old version goes on with it.
    made = [Registry(tmp_path / "store").resolve(one.ref).provenance for one in (new, old)]
    assert made[0].is_rebuild_of(made[1])


def test_a_refusal_can_be_followed_with_no_recipe(run, source, tmp_path, monkeypatch):
    monkeypatch.setitem(settings._MAX_KL, "int4", 1e-6)
    flags = {"precision": "int4", "method": "rtn", "kv_cache": "float32"}
    with pytest.raises(GateRefusalError) as refusal:
        run("My Bot", **flags)

    def fail(*_, **__):
        raise OnnxmillError("The disk is full.")

    monkeypatch.setattr(native, "write_artifact", fail)
    with pytest.raises(OnnxmillError, match="full"):
        run("My Bot", force=True, **flags)

    key = re.search(r"`(gate: .*?)`", str(refusal.value))[1]
    told = re.search(r"as (\S+), add.*run `(.*)`:\n\n(.*)\nReport", str(refusal.value), re.DOTALL)
    Path(told[1]).write_text(told[3] + key)
    *command, recipe, _, store = shlex.split(told[2])
    result = run(recipe, store=store)  # with the build that the failed --force left alone

    assert command == ["onnxmill", "export"]
    assert (result.name, result.tag, result.precision) == ("my-bot", "latest", "int4")


@pytest.mark.parametrize("key", ["gate", "calibration"])
def test_a_prompt_files_error_offers_no_flag_that_export_lacks(tiny_source, tmp_path, key):
    file = tmp_path / "tickets.csv"
    keys = {"precision": "int4", key: {"prompts": file.name}}
    recipe = resolve_recipe(write_recipe(tmp_path / "bot.yaml", tiny_source, **keys))
    file.write_text("customer,complaint\nAda,Where is my parcel?\nBo,Cancel my order.\n")
    with pytest.raises(BadInputError, match=rf"{key}\.prompts: .*named `prompt`") as refusal:
        read_prompts(recipe)
    assert " --" not in str(refusal.value)

    file.write_text("prompt\nWhere is my parcel?\nCancel my order.\n")
    assert len(getattr(read_prompts(recipe), key)) == 2
