"""A real Prefect server on loopback, and the command line as a user runs it."""

import json
import os
import subprocess
import sys
import time

import httpx
import pytest

from onnxmill.pipeline.server import QUICK_START, local_server, prefect_settings

ONNXMILL = [sys.executable, "-P", "-m", "onnxmill"]


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    """The URL of a full server, which this process and its children then use."""
    folder = tmp_path_factory.mktemp("prefect")
    settings = QUICK_START | {
        "PREFECT_HOME": str(folder / "client"),
        "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "3",
    }
    with (
        prefect_settings(settings),
        local_server(folder / "server") as url,
        prefect_settings({"PREFECT_API_URL": url}),
    ):
        httpx.get(f"{url}/health", timeout=600).raise_for_status()
        yield url


def run_cli(*arguments, env=None, cwd=None, expect=0, timeout=900):
    """Runs `onnxmill` and checks its exit code, unless `expect` is None.

    Pass `env={"PREFECT_API_URL": ""}` to have it start a temporary server.
    """
    done = subprocess.run(
        [*ONNXMILL, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def run_json(*arguments, **options):
    """The one object that `onnxmill ... --json` prints."""
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def wait_until(condition, what, timeout=600):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.25)
    return value
