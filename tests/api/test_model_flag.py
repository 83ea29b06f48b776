"""`onnxmill api --model`, with no file or over one."""

import json

import pytest
from typer.testing import CliRunner

from onnxmill.api.server import ApiServer
from onnxmill.cli.main import app
from onnxmill.config.api import KEY_VARIABLE, ApiConfig
from onnxmill.errors import BadInputError
from onnxmill.store.registry import Registry
from tests.support.jobs import publish


@pytest.fixture(autouse=True)
def stop_before_serving(monkeypatch, tmp_path):
    monkeypatch.setattr(ApiServer, "run", lambda _: None)
    monkeypatch.chdir(tmp_path)


def api(*arguments):
    words = ["api", *map(str, arguments), "--port", "0", "--threads", "1", "--json"]
    return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


def test_a_model_needs_no_file_and_its_loosened_gate_is_told(tiny_int8, warnings_logged):
    manifest = publish("store", tiny_int8)
    loose = manifest.validation.model_copy(update={"loosened": ("max_kl is 1",)})
    Registry("store").seal(manifest.model_copy(update={"validation": loose}))
    assert api("--model", "tiny", "--store", "store")["version"] == manifest.version
    assert sum("passed a loosened gate" in line for line in warnings_logged) == 1


def test_the_files_store_outranks_the_variable_and_flags_outrank_the_file(tmp_path, tiny_int8):
    publish("conf/store", tiny_int8, "other")
    (path := tmp_path / "conf/api.yaml").write_text("model: tiny\nstore: store")
    assert api(path, "--model", "other")["model"] == "other"
    config = ApiConfig.load(path, model="./pulled", store="here")
    assert (config.model, config.store) == ("./pulled", "here")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "^Name a model with --model"),
        ("tiny", "no file tiny. Name a model with --model"),
        ("--model a --model b", "one model"),
    ],
)
def test_an_unclear_command_is_refused(words, message):
    with pytest.raises(BadInputError, match=message):
        api(*words.split())


def test_an_address_off_loopback_needs_a_key_with_no_file_too(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with pytest.raises(BadInputError, match="needs an API key"):
        ApiConfig.load(None, model="tiny", host="0.0.0.0")  # only read, never bound
