"""Recipes that pass the gate quickly, and Prefect's own processes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support.prefect_server import wait_until
from tests.support.remote_model import tiny_remote_model

REPOSITORY = Path(__file__).parents[2]
PREFECT = [sys.executable, "-P", "-m", "prefect"]
QUICK_GATE = {"prompt_count": 2, "positions": 8}


def write_recipe(path, source, gate=None, **keys):
    recipe = {"source": str(source), "precision": "fp32", "gate": QUICK_GATE | (gate or {}), **keys}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(recipe))
    return str(path)


class StallingModel:
    """A model whose remote code waits for us, which holds an export in the middle of its gate."""

    def __init__(self, folder):
        self.folder = tiny_remote_model(folder / "model")
        self._pid, self._release = folder / "pid", folder / "release"
        with (self.folder / "modeling_phi3_small.py").open("a") as code:
            code.write(
                "\nimport os, pathlib, time\n"
                f"pathlib.Path({str(self._pid)!r}).write_text(str(os.getpid()))\n"
                f"while not os.path.exists({str(self._release)!r}):\n"
                "    time.sleep(0.1)\n"
            )

    def stalled_process(self):
        pid = wait_until(lambda: self._pid.exists() and self._pid.read_text(), "the gate's child")
        return psutil.Process(int(pid))

    def release(self):
        self._release.touch()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def background(command, log, **options):
    """Runs a service, and ends it with all that it started."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        kill_with_children(process)
        print(log.read_text()[-20_000:])


def kill_with_children(process):
    if process.poll() is None:
        for child in [*psutil.Process(process.pid).children(recursive=True), process][::-1]:
            with suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
    process.wait()


class Api:
    """Prefect's REST API, as its UI uses it."""

    def __init__(self, url):
        self.url = url

    def get(self, path):
        return self.request("GET", path).json()

    def post(self, path, **body):
        return self.request("POST", path, body).json()

    def request(self, method, path, body=None):
        def answer():
            """503 says that SQLite is locked. Prefect's own client tries again too."""
            reply = httpx.request(method, f"{self.url}/{path}", json=body, timeout=300)
            return reply.status_code != 503 and reply

        return wait_until(answer, "the database").raise_for_status()

    def deployment(self, name):
        return self.get(f"deployments/name/{name}")

    def start(self, name, **parameters):
        path = f"deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.post(path, parameters=parameters)["id"]

    def state(self, run):
        return self.get(f"flow_runs/{run}")["state"]

    def final_state(self, run):
        final = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        wait_until(lambda: self.state(run)["type"] in final, "the run to end")
        return self.state(run)

    def logs(self, state):
        """The messages of the run that ended in `state`, once its last has arrived."""
        where = {"flow_run_id": {"any_": [str(state.state_details.flow_run_id)]}}

        def all_of_them():
            found = [log["message"] for log in self.post("logs/filter", logs=where)]
            return f"Finished in state {state.name}" in found and found

        return wait_until(all_of_them, "the logs")

    def stages(self, run, last):
        """The names of a run's tasks. They are recorded a moment after they ran."""

        def recorded():
            where = {"flow_runs": {"id": {"any_": [run]}}, "sort": "EXPECTED_START_TIME_ASC"}
            names = [task["name"] for task in self.post("task_runs/filter", **where)]
            return last in names and names

        return wait_until(recorded, f"the {last} task")
