"""Run the services of compose.yaml as plain processes, for a machine with no Docker engine.

It takes each command and environment from `docker-compose config`, moves every host to a free
port on loopback and every volume to a scratch folder, then exports a model through the worker
and answers prompts on the Dask workers. `docker-compose`, `weed` and PostgreSQL's programs must
be on PATH; conda-forge has them all.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from onnxmill.store import open_storage

INFRA = Path(__file__).resolve().parent
PATIENCE_SECONDS = 900
SECRETS = re.findall(r"^(\w+)=$", (INFRA / ".env.example").read_text(), re.MULTILINE)
# The compose file's own, then SeaweedFS's master, volume and filer.
PORTS = (4200, 5432, 8333, 8786, 9333, 8080, 8888)
# What a container would not inherit from this shell.
NOT_INHERITED = ("AWS_", "PREFECT_", "ONNXMILL_")

Service = dict[str, Any]


def free_ports() -> dict[int, int]:
    """SeaweedFS also listens on each of its ports plus 10,000."""
    while True:
        first = 11_000 + secrets.randbelow(9_000)
        ports = range(first, first + len(PORTS))
        with ExitStack() as sockets, suppress(OSError):
            for port in (*ports, *(port + 10_000 for port in ports)):
                sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return dict(zip(PORTS, ports, strict=True))


class Rehearsal:
    def __init__(self, scratch: Path, running: ExitStack) -> None:
        self.scratch, self.running, self.ports = scratch, running, free_ports()
        chosen = {name: secrets.token_hex(16) for name in SECRETS}
        command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
        config = json.loads(subprocess.check_output(command, cwd=INFRA, env=os.environ | chosen))
        self.services: dict[str, Service] = config["services"]
        (scratch / "s3.json").write_text(config["configs"]["s3-identities"]["content"])
        (scratch / "s3").mkdir()

    def local(self, text: str) -> str:
        """`text` with this machine's addresses and paths in place of the containers'."""
        hosts, ports = "|".join(self.services), "|".join(map(str, PORTS))
        text = re.sub(rf"(?<=[/@])({hosts})(?=:({ports})\b)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({ports})\b", lambda port: str(self.ports[int(port[0])]), text)
        paths = {
            "/opt/infra": INFRA,
            "/srv/recipes": INFRA.parent / "configs",
            "/etc/seaweedfs": self.scratch,
            "/data": self.scratch / "s3",
        }
        return re.sub("|".join(paths), lambda path: str(paths[path[0]]), text)

    def environment(self, name: str, home: str = "") -> dict[str, str]:
        folder = self.scratch / f"{home or name}-home"
        folder.mkdir(exist_ok=True)
        own = self.services[name].get("environment", {})
        return {
            **{
                key: value for key, value in os.environ.items() if not key.startswith(NOT_INHERITED)
            },
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PREFECT_HOME": str(folder / "prefect"),
            "PREFECT_UI_STATIC_DIRECTORY": str(folder / "ui"),
            "ONNXMILL_CACHE": str(folder / "cache"),
            **{key: self.local(value) for key, value in own.items()},
        }

    def start_all(self) -> None:
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        for name in TopologicalSorter(needs).static_order():
            service = self.services[name]
            for replica in range(service.get("deploy", {}).get("replicas", 1)):
                print(f"Starting {name}", flush=True)
                process = self._start(name, f"{name}-{replica}")
                if service["restart"] == "no" and process.wait(PATIENCE_SECONDS):
                    raise RuntimeError(f"{name} failed")
                if "healthcheck" in service:
                    self._wait_until_healthy(name, process)

    def run_in(self, name: str, *command: str) -> None:
        """As `docker compose exec NAME ...` would."""
        print(f"\n$ {' '.join(command)}", flush=True)
        environment = self.environment(name)
        subprocess.run(list(map(self.local, command)), env=environment, check=True)

    def _start(self, name: str, label: str) -> subprocess.Popen[bytes]:
        command = list(map(self.local, self.services[name].get("command") or ()))
        user = None
        if name == "postgres":
            # It refuses to run as root.
            user = "nobody" if os.getuid() == 0 else None
            command = self._prepare_postgres(user)
        elif name == "s3":
            inner = {"master": 9333, "volume": 8080, "filer": 8888}
            command = ["weed", *command, *(f"-{p}.port={self.ports[n]}" for p, n in inner.items())]
        with (self.scratch / f"{label}.log").open("wb") as log:
            process = subprocess.Popen(
                command,
                env=self.environment(name, label),
                cwd=self.scratch,
                stdout=log,
                stderr=log,
                user=user,
                start_new_session=True,
            )
        self.running.callback(stop, process)
        return process

    def _prepare_postgres(self, user: str | None) -> list[str]:
        """What the image's entry point does, and the command that it then runs."""
        settings, data = self.services["postgres"]["environment"], self.scratch / "postgres"
        owner, password = settings["POSTGRES_USER"], self.scratch / "password"
        password.write_text(settings["POSTGRES_PASSWORD"])
        data.mkdir()
        if user:
            self.scratch.chmod(0o711)
            shutil.chown(data, user)
        run: dict[str, Any] = {"user": user, "cwd": data, "check": True, "capture_output": True}
        access = ["--username", owner, "--pwfile", str(password), "--auth", "scram-sha-256"]
        subprocess.run(["initdb", "-D", data, "--encoding", "UTF8", *access], **run)
        create = f"CREATE DATABASE {owner}\n".encode()
        subprocess.run(["postgres", "--single", "-D", data, "postgres"], input=create, **run)
        return [
            "postgres",
            "-D",
            str(data),
            "-h",
            "127.0.0.1",
            "-p",
            str(self.ports[5432]),
            "-k",
            "",
        ]

    def _wait_until_healthy(self, name: str, process: subprocess.Popen[bytes]) -> None:
        check = list(map(self.local, self.services[name]["healthcheck"]["test"][1:]))
        environment = self.environment(name) | {"PGPORT": str(self.ports[5432])}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while subprocess.run(check, env=environment, capture_output=True).returncode:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{name} did not become healthy")
            time.sleep(2)


def stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(10)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def use(stack: Rehearsal, source: Path | None) -> None:
    """The commands of docs/infra.md."""
    admin = stack.environment("bucket")
    os.environ.clear()
    os.environ.update(admin)
    bucket = open_storage("s3://onnxmill")
    bucket.upload("inbox/prompts.jsonl", INFRA.parent / "examples" / "prompts.jsonl")
    run = ("worker", "prefect", "deployment", "run", "--watch")
    own_source = []
    if source:
        for path in filter(Path.is_file, source.iterdir()):
            bucket.upload(f"sources/rehearsal/{path.name}", path)
        own_source = ["-p", "source=s3://onnxmill/sources/rehearsal", "-p", "name=smollm2-135m"]
    stack.run_in(*run, "export/smollm2-135m", *own_source)
    job = {
        "input": "s3://onnxmill/inbox/prompts.jsonl",
        "model": "smollm2-135m",
        "output": "s3://onnxmill/outbox/first",
        "scheduler": "tcp://dask-scheduler:8786",
    }
    stack.run_in(*run, "generate/batch", *(f"--param={key}={value}" for key, value in job.items()))
    stack.run_in("worker", "onnxmill", "status", job["output"])
    stack.run_in("worker", "onnxmill", "models", "verify")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a model folder to use in place of SmolLM2")
    source = parser.parse_args().source
    scratch = Path(tempfile.mkdtemp(prefix="onnxmill-rehearsal-"))
    print(f"The logs are in {scratch}, which is kept if anything fails.", flush=True)
    with ExitStack() as running:
        stack = Rehearsal(scratch, running)
        stack.start_all()
        use(stack, source)
    shutil.rmtree(scratch)
    print("The rehearsal passed.")


if __name__ == "__main__":
    main()
