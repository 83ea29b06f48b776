import json
import os
import signal
import socket
import subprocess
import sys
from typing import get_args, get_type_hints

import psutil
import pytest

from onnxmill.cli.export import export
from onnxmill.cli.main import app
from onnxmill.cli.output import printable
from onnxmill.config.recipe import Recipe
from onnxmill.pipeline.server import configured_api_url
from tests.flows.helpers import StallingModel, background, is_gone, write_recipe
from tests.support.prefect_server import ONNXMILL, run_cli, wait_until

HEAVY = {"boto3", "huggingface_hub", "numpy", "onnx", "onnxruntime", "prefect", "pyarrow", "torch"}


def test_help_imports_nothing_heavy():
    done = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & (HEAVY | {"transformers"})
    assert all(command.callback.__name__ in done.stdout for command in app.registered_commands)


@pytest.mark.parametrize("key", ["kv_cache", "precision", "provider", "exporter"])
def test_flags_offer_the_recipes_choices(key):
    choices, _none = get_args(get_type_hints(export)[key])
    assert choices == Recipe.model_fields[key].annotation


def test_bad_input_exits_2_with_one_json_object():
    done = run_cli("export", "smollm2-135m", "--precision", "fp16", "--json", expect=2)
    assert done.stderr == f"Error: {json.loads(done.stdout)['error']}\n"
    assert "int8" in done.stderr


def test_an_api_that_does_not_answer_exits_1(tiny_source):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/api"
        done = run_cli("export", tiny_source, env={"PREFECT_API_URL": url}, expect=1)
    assert done.stderr.startswith(f"Error: Prefect's API at {url} does not answer")


def test_up_names_a_port_that_is_taken(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"PREFECT_API_URL": "", "PREFECT_HOME": tmp_path}
        done = run_cli("up", "--port", taken.getsockname()[1], env=env, expect=2)
    assert "Choose another with --port" in done.stderr


def test_a_prefect_profile_counts_as_configured(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert configured_api_url() is None
    url = "http://127.0.0.1:1/api"
    profile = f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{url}"\n'
    (tmp_path / "profiles.toml").write_text(profile)
    assert configured_api_url() == url


def test_ctrl_c_ends_the_temporary_server_and_the_gate_quietly(tmp_path):
    model = StallingModel(tmp_path)
    recipe = write_recipe(tmp_path / "bot.yaml", model.folder, trust_remote_code=True)
    command = [*ONNXMILL, "export", recipe, "--store", tmp_path / "store"]
    (tmp_path / "tmp").mkdir()
    env = os.environ | {"PREFECT_API_URL": "", "TMPDIR": str(tmp_path / "tmp")}
    with background(command, tmp_path / "log", env=env) as process:
        model.stalled_process()
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(600) == 130
        wait_until(lambda: all(map(is_gone, children)), "the children to end")
    log = (tmp_path / "log").read_text()
    assert "Traceback" not in log and "prefect" not in log.lower()
    assert list((tmp_path / "tmp").glob("onnxmill-*")) == []


def test_a_temporary_server_does_not_outlive_a_killed_command(tmp_path):
    code = "from onnxmill.cli.server import prefect_api\nwith prefect_api(): input('ready\\n')"
    env = os.environ | {"PREFECT_API_URL": "", "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], env=env, **pipes) as command:
        command.stdout.readline()
        [server] = psutil.Process(command.pid).children()
        command.kill()
    wait_until(lambda: is_gone(server), "the server to end")
    assert list(tmp_path.iterdir()) == []


def test_a_models_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2Jb\r\né\t") == "a\\x1b[2Jb\\x0d\né\t"
