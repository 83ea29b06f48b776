"""What is refused before a server starts, and what must get through."""

import json
import re
import subprocess
import sys

import pytest

from onnxmill.config.recipe import resolve_recipe
from onnxmill.errors import BadInputError
from onnxmill.exporting import stages
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native import steps
from onnxmill.exporting.native.calibration.int4 import Int4Build
from onnxmill.exporting.plan import read_prompts
from onnxmill.exporting.preflight import check_export
from onnxmill.progress import silent
from onnxmill.store import open_storage
from tests.flows.helpers import write_recipe
from tests.support.models import real_config, tiny_model
from tests.support.remote_model import tiny_remote_model


def check(source, store=None, **flags):
    check_export(resolve_recipe(str(source), **flags), store)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def offered_size(refusal):
    return re.search(r"smallest possible max_size is (\S+MB)", str(refusal.value))[1]


@pytest.mark.parametrize(
    ("source", "flags", "complaint"),
    [
        ("smolm2-135m", {}, "Did you mean the recipe `smollm2-135m`"),
        ("team/bto", {}, "no such model"),
        ("team/bot", {"revision": "mian"}, "no revision 'mian'"),
        ("./no/such/folder", {}, "There is no folder"),
        ("team/mamba", {}, "--exporter optimum"),
        ("team/bot", {"store": "gs://bucket"}, "gs:// is not supported"),
    ],
)
def test_mistakes(mock_hub, tiny_source, source, flags, complaint):
    mock_hub.push("team/bot", files_of(tiny_source))
    mock_hub.push("team/mamba", files_of(tiny_source) | {"config.json": b'{"model_type": "mamba"}'})
    with pytest.raises(BadInputError, match=complaint):
        check(source, **flags)
    assert set(mock_hub.downloads) <= {"config.json"}


def test_a_prefix_is_checked_too(tiny_source, s3_uri):
    for name, content in files_of(tiny_source).items():
        open_storage(f"{s3_uri}/bot").write(name, content)
    check(f"{s3_uri}/bot")
    with pytest.raises(BadInputError, match=r"has no config\.json"):
        check(f"{s3_uri}/bto")
    with pytest.raises(BadInputError, match="smallest possible"):
        check(f"{s3_uri}/bot", max_size="1kB")


def test_an_outage_is_left_to_the_flow_but_a_mistyped_recipe_is_not(mock_hub):
    mock_hub.status = 503
    check("team/bot")
    with pytest.raises(BadInputError, match="Did you mean the recipe"):
        check("smolm2-135m")


def test_a_cached_model_passes_without_the_hub(mock_hub, tiny_source):
    mock_hub.push("team/bot", files_of(tiny_source))
    check("team/bot")
    mock_hub.status = 503
    check("team/bot")
    with pytest.raises(BadInputError, match="smallest possible"):
        check("team/bot", max_size="1kB")


def test_untrusted_code_and_a_missing_prompt_file(tiny_source, tmp_path):
    with pytest.raises(BadInputError, match=r"modeling_phi3_small\.py.*--trust-remote-code"):
        check(tiny_remote_model(tmp_path / "remote", num_hidden_layers=1))
    with pytest.raises(BadInputError, match=r"gate\.prompts.*cheks\.jsonl"):
        check(write_recipe(tmp_path / "bot.yaml", tiny_source, {"prompts": "cheks.jsonl"}))


def test_a_patch_may_mend_the_config(tmp_path):
    source = tiny_model(tmp_path / "model", hidden_act="mish")
    with pytest.raises(BadInputError, match="hidden_act"):
        check(source)
    edit = {"file": "config.json", "text": "mish", "new": "silu"}
    check(write_recipe(tmp_path / "a.yaml", source, patches=[{"name": "act", "edits": [edit]}]))


@pytest.mark.parametrize("name", ["SmolLM2-135M-Instruct", "Qwen2.5-7B", "Phi-4-mini-instruct"])
def test_the_least_size_is_the_builders(tmp_path, name, monkeypatch):
    monkeypatch.setattr(Int4Build, "write", lambda *_: None)  # Its check comes first.
    source = tiny_model(tmp_path / "model", name)

    def builder(size):
        recipe = resolve_recipe(str(source), max_size=size)
        exported, prompts = native.export(source), read_prompts(recipe).calibration
        steps.quantize(recipe, exported, prompts, tmp_path / "out", tmp_path / "saved", silent)

    with pytest.raises(BadInputError) as early:
        check(source, max_size="1kB")
    with pytest.raises(BadInputError) as late:
        builder("1kB")
    assert str(early.value) == str(late.value)
    check(source, max_size=offered_size(early))
    builder(offered_size(early))


def test_a_size_is_refused_before_weights_and_the_one_offered_is_not(
    mock_hub, tiny_source, tmp_path
):
    config = json.dumps(real_config("SmolLM2-135M-Instruct")).encode()
    mock_hub.push("team/bot", files_of(tiny_source) | {"config.json": config})

    def inspect(size):
        stages.inspect(
            stages.ExportRun(resolve_recipe("team/bot", max_size=size), None, tmp_path), False
        )

    with pytest.raises(BadInputError) as refusal:
        check("team/bot", max_size="50MB")
    assert mock_hub.downloads == ["config.json"]
    with pytest.raises(BadInputError, match="smallest possible"):
        inspect("50MB")
    inspect(offered_size(refusal))
    assert "model.safetensors" not in mock_hub.downloads


@pytest.mark.parametrize(
    "call",
    [
        "sys.argv[1:] = ['export', source, '--max-size', '1kB']; main()",
        "onnxmill.export(source, max_size='1kB')",
    ],
)
def test_a_refusal_loads_nothing_heavy(tiny_source, call):
    script = (
        "import atexit, sys, onnxmill; from onnxmill.cli.main import main; source = sys.argv[1];"
        "atexit.register(lambda: print({'prefect', 'torch', 'transformers'} & set(sys.modules)));"
    )
    command = [sys.executable, "-P", "-c", script + call, tiny_source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "smallest possible" in done.stderr
    assert done.stdout == "set()\n"
