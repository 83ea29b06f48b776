"""A real S3 server on loopback: SeaweedFS, or moto's where that is not installed."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
import uuid
import warnings
from contextlib import ExitStack
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "onnxmill-test"
ACCESS_KEY = "test-access-key"
SECOND_ACCESS_KEY = "test-second-access-key"
SECRET_KEY = "test-secret-key"
# Further access keys, with the same secret, that may do only what a bucket policy grants.
ROLES = ("publisher", "batch-worker", "pruner")
_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
_START_SECONDS = 240


def find_weed():
    weed = shutil.which("weed", path=f"{_TOOLS}{os.pathsep}{os.environ.get('PATH', '')}")
    if weed is None and os.environ.get("CI") == "true":
        raise RuntimeError("CI must use a real S3 server, and SeaweedFS (`weed`) is missing.")
    return weed


def free_ports(count):
    """Ports that are free, as is each plus 10,000, where SeaweedFS listens for gRPC.

    They lie below the ranges from which systems number outgoing connections, so they are still
    free when a stopped server starts again.
    """
    while True:
        ports = random.SystemRandom().sample(range(11_000, 21_000), count)
        with ExitStack() as sockets:
            try:
                for port in ports + [port + 10_000 for port in ports]:
                    sockets.enter_context(socket.socket()).bind(("127.0.0.1", port))
            except OSError:
                continue
        return ports


class S3Server:
    """A server with one bucket, `BUCKET`. With SeaweedFS, objects outlive `stop` and `start`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._weed = find_weed()
        self._ports = free_ports(4)
        self._processes = []
        self.endpoint = f"http://127.0.0.1:{self._ports[0]}"
        identities = [_identity(key, ["Admin"]) for key in (ACCESS_KEY, SECOND_ACCESS_KEY)]
        identities += [_identity(role, []) for role in ROLES]
        (self.folder / "data").mkdir(parents=True, exist_ok=True)
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))

    @property
    def is_real(self):
        """False for moto, which checks no credentials and forgets everything when stopped."""
        return self._weed is not None

    @property
    def environment(self):
        """Variables that send every S3 call to this server, and none to a developer's account."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def client(self):
        """A plain boto3 client, for doing to the bucket what a user's own tools would."""
        config = Config(
            retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"
        )
        return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=config
        )

    def start(self):
        with (self.folder / "server.log").open("ab") as log:
            self._processes = [
                subprocess.Popen(each, stdout=log, stderr=log, cwd=self.folder, env=_without_aws())
                for each in self._commands()
            ]
        try:
            self._wait_until_writable()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        # SeaweedFS takes many seconds to stop politely.
        for process in self._processes:
            process.kill()
            process.wait()
        for port in self._ports:
            for number in (port, port + 10_000):
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                    leftover.unlink(missing_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def _commands(self):
        s3, master, volume, filer = self._ports
        if not self.is_real:
            return [[sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(s3)]]
        # The master runs apart, so that the rest can know it by the name that it gives itself.
        # Otherwise 4.18 redirects them, and after a race there it may spin on a core for good.
        options = {
            "master": {
                "mdir": self.folder / "data",
                "port": master,
                "telemetry": "false",
                "volumeSizeLimitMB": 1024,
            },
            "server": {
                "dir": self.folder / "data",
                "master": "false",
                "master.peers": f"127.0.0.1:{master}.{master + 10_000}",
                "volume.port": volume,
                "volume.max": 64,
                "volume.minFreeSpace": "100MiB",
                "volume.preStopSeconds": 0,
                "filer.port": filer,
                "s3": "true",
                "s3.port": s3,
                "s3.port.iceberg": 0,
                "s3.config": self.folder / "s3.json",
            },
        }
        loopback = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        return [
            [self._weed, part, *loopback, *(f"-{name}={value}" for name, value in own.items())]
            for part, own in options.items()
        ]

    def _is_running(self):
        return all(process.poll() is None for process in self._processes)

    def _wait_until_writable(self):
        client = self.client()
        deadline = time.monotonic() + _START_SECONDS
        while self._is_running() and time.monotonic() < deadline:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
            except (BotoCoreError, ClientError):
                time.sleep(0.2)
            else:
                return
        log = (self.folder / "server.log").read_text(errors="replace")
        raise RuntimeError(f"The S3 server did not start:\n{log[-3000:]}")


def _identity(key, actions):
    credentials = [{"accessKey": key, "secretKey": SECRET_KEY}]
    return {"name": key, "credentials": credentials, "actions": actions}


def _without_aws():
    """SeaweedFS would make an administrator of any AWS credentials in its environment."""
    return {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        if not server.is_real:
            warnings.warn("SeaweedFS is not installed; the S3 tests use moto.", stacklevel=1)
        yield server


@pytest.fixture
def s3_uri(s3_server, monkeypatch):
    """An empty prefix, with the environment pointing at the server."""
    for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"


@pytest.fixture(params=["folder", "s3"])
def any_uri(request, tmp_path):
    """An empty folder, then an empty prefix: the test runs on both."""
    return request.getfixturevalue("s3_uri") if request.param == "s3" else str(tmp_path / "store")
