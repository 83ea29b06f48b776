import errno
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from onnxmill.errors import OnnxmillError, UnsupportedModelError
from onnxmill.system.isolation import ChildDiedError, ChildFailedError, run_isolated


@dataclass
class Surroundings:
    pid: int
    home: Path
    environment: dict[str, str]


def look_around(progress) -> Surroundings:
    print("chatter on stdout")
    progress("looking", 1, 2)
    return Surroundings(os.getpid(), Path.home(), dict(os.environ))


def fail(error):
    raise error


def die(signal_number):
    print("last words", flush=True)
    os.kill(os.getpid(), signal_number)


def connect(address):
    with socket.socket() as connection:
        connection.connect(tuple(address))


def hang(progress):
    progress("hanging", os.getpid(), 0)
    time.sleep(600)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_child_answers_and_sees_no_credentials(monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "HF_TOKEN", "PREFECT_API_KEY", "TEAM_PASSWORD"):
        monkeypatch.setenv(name, "dummy-secret")
    updates = []

    seen = run_isolated(look_around, progress=lambda *update: updates.append(update))

    assert seen.pid != os.getpid()
    assert updates == [("looking", 1, 2)]
    assert "dummy-secret" not in seen.environment.values()
    assert seen.environment["HF_HUB_OFFLINE"] == "1"
    assert seen.home != Path.home()
    assert not seen.home.exists()


def test_child_is_offline():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect(server.getsockname())
        with pytest.raises(ChildFailedError, match="offline"):
            run_isolated(connect, server.getsockname())


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (UnsupportedModelError("Not this one."), UnsupportedModelError, "Not this one."),
        (ValueError("odd"), ChildFailedError, "ValueError: odd"),
        (OSError(errno.ENOSPC, "full"), OnnxmillError, "disk is full"),
    ],
)
def test_errors_come_back(raised, kind, message):
    with pytest.raises(OnnxmillError, match=message) as caught:
        run_isolated(fail, raised)
    assert type(caught.value) is kind


@pytest.mark.parametrize(
    ("signal_number", "message"), [(signal.SIGKILL, "memory"), (signal.SIGTERM, "last words")]
)
def test_a_death_is_explained(signal_number, message):
    with pytest.raises(ChildDiedError, match=message):
        run_isolated(die, signal_number)


def test_an_interrupt_ends_the_child():
    def interrupt(activity, pid, total):
        raise KeyboardInterrupt(pid)

    with pytest.raises(KeyboardInterrupt) as caught:
        run_isolated(hang, progress=interrupt)
    assert has_ended(caught.value.args[0])


def test_child_ends_when_its_parent_is_killed(tmp_path):
    script = (
        f"from {__name__} import hang, run_isolated\n"
        "run_isolated(hang, progress=lambda _, pid, __: print(pid, flush=True))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    deadline = time.monotonic() + 60
    while not has_ended(pid):
        assert time.monotonic() < deadline
        time.sleep(0.05)
