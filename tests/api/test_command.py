"""`onnxmill api` and its file. Addresses off loopback are only read here, never bound."""

import json
import signal
import socket
import subprocess

import openai
import pytest
import yaml

from onnxmill.config.api import KEY_VARIABLE, ApiConfig
from onnxmill.errors import BadInputError
from tests.api.helpers import CHAT
from tests.support.jobs import publish
from tests.support.prefect_server import ONNXMILL, run_cli


def write_config(folder, **keys):
    (folder / "api.yaml").write_text(yaml.safe_dump({"model": "tiny"} | keys))
    return folder / "api.yaml"


def test_the_command_serves_a_published_model_until_ctrl_c(tmp_path, tiny_int8, model, monkeypatch):
    manifest = publish(tmp_path / "store", tiny_int8)
    options = {
        "intra_op_num_threads": 1,
        "session_config_entries": {"session.disable_prepacking": 0},
    }
    config = write_config(tmp_path, store="store", session_options=options)
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    command = [*ONNXMILL, "api", config, "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            ready = json.loads(server.stdout.readline())
            assert ready["url"].startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=ready["url"], api_key="secret") as client:
                answers = [client.chat.completions.create(**CHAT) for _ in range(2)]
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
            server.send_signal(signal.SIGINT)
            _, said = server.communicate(timeout=300)
        finally:
            server.kill()
    assert answers[0].model == manifest.ref
    assert answers[0].choices[0].message.content == model.generate(CHAT)[0].text
    assert said.count("names the model 'any'") == 1
    assert "Traceback" not in said
    assert server.returncode == 130


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "0", "localhost.example"])
def test_an_address_off_loopback_needs_a_key(tmp_path, monkeypatch, host):
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(BadInputError, match="needs an API key"):
        ApiConfig.load(write_config(tmp_path, host=host))
    with pytest.raises(BadInputError, match="needs an API key"):
        ApiConfig.load(write_config(tmp_path), host=host)
    assert "secret" not in repr(ApiConfig.load(write_config(tmp_path, host=host, api_key="secret")))
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    assert ApiConfig.load(write_config(tmp_path, host=host)).host == host


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prot": 1}, "Did you mean `port`"),
        ({"model": None}, "`model` is required"),
        ({"max_body_size": "big"}, "`max_body_size`: 'big' is not a size"),
        ({"api_key": ""}, "`api_key`: .* ASCII"),
        ({"session_options": {"intra_op_threads": 2}}, "Did you mean `intra_op_num_threads`"),
    ],
)
def test_a_mistake_names_its_file_and_key(tmp_path, keys, message):
    with pytest.raises(BadInputError, match=rf"api\.yaml: .*{message}"):
        ApiConfig.load(write_config(tmp_path, **keys))


def test_paths_are_taken_from_the_file_and_flags_override_it(tmp_path):
    path = write_config(tmp_path, model="./pulled", port=1, session_options={})
    config = ApiConfig.load(path, port=0, host=None, session_options='{"intra_op_num_threads": 3}')
    assert (config.model, config.host, config.port) == (str(tmp_path / "pulled"), "127.0.0.1", 0)
    assert config.session_options.intra_op_num_threads == 3


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run_cli("api", write_config(tmp_path, port=port), expect=2)
    assert f"Cannot listen on 127.0.0.1, port {port}" in done.stderr
