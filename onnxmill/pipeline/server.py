"""Gives a command a Prefect API: the configured one, or a private server on loopback.

Nothing here imports Prefect before a server is on its way, so that both start at the same time.
"""

import atexit
import gc
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.system.children import Child
from onnxmill.system.debug import debugging

_QUIET_CLIENT = {
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
}
# The crash automation counts on this; Prefect's default is three minutes.
HEARTBEAT = {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": "30"}
_LEASES_ON_DISK = "prefect.server.concurrency.lease_storage.filesystem"

# For a server whose database is new, and will be thrown away.
QUICK_START = {
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    # Even with nothing to register, this would import every Prefect plugin, and Dask with them.
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_SERVER_UI_ENABLED": "false",
}
# Nobody will look at a temporary server, so it keeps no history and watches nothing.
_TEMPORARY_SERVER = QUICK_START | {
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_EVENTS_STREAM_OUT_ENABLED": "false",
}
_TEMPORARY_CLIENT = {
    "PREFECT_LOGGING_TO_API_ENABLED": "false",
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
    # The first request waits in the socket's queue until the server has started.
    "PREFECT_API_REQUEST_TIMEOUT": "300",
}


@contextmanager
def prefect_api() -> Iterator[str]:
    """Yields the URL of the API that flows will use. Import the flows inside the block."""
    # Python would otherwise search all that Prefect imports for garbage, on its way out.
    atexit.register(gc.freeze)
    with ExitStack() as stack:
        settings = {} if debugging() else dict(_QUIET_CLIENT)
        if url := configured_api_url():
            settings |= HEARTBEAT
            stack.enter_context(prefect_settings(_not_set_by_user(settings)))
            require_reachable(url)
        else:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxmill-prefect-"))
            url = stack.enter_context(local_server(Path(home), temporary=True))
            settings |= _TEMPORARY_CLIENT | {"PREFECT_API_URL": url, "PREFECT_HOME": home}
            stack.enter_context(prefect_settings(settings))
        yield url


@contextmanager
def local_server(home: Path, *, port: int = 0, temporary: bool = False) -> Iterator[str]:
    """Yields the API's URL at once: requests queue on its socket until the server is up.

    Not Prefect's `SubprocessASGIServer`, which starts slower and outlives a parent that is killed.
    """
    home.mkdir(parents=True, exist_ok=True)
    with _listen(port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        server = Child(
            "onnxmill.pipeline.server_process",
            str(listener.fileno()),
            str(home),
            "temporary" if temporary else "lasting",
            log=home / "server.log",
            env=_server_environment(home, url, temporary),
            cwd=home,
            pass_fds=[listener.fileno()],
            # Out of Ctrl-C's reach: an interrupted run still has to report its last state.
            start_new_session=True,
        )
    try:
        yield url
    except Exception as error:
        if server.process.poll() is None:
            raise
        raise OnnxmillError(f"Prefect's server {server.cause_of_death()}.") from error
    finally:
        with closing(server), suppress(subprocess.TimeoutExpired):
            if not temporary:
                server.process.terminate()
                server.process.wait(10)


@contextmanager
def prefect_settings(variables: Mapping[str, str]) -> Iterator[None]:
    """Applies `PREFECT_*` variables to this process and its children, for the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        with ExitStack() as stack:
            if "prefect.context" in sys.modules:  # it has read the environment already
                from prefect.context import SettingsContext, get_settings_context
                from prefect.settings import Settings

                profile = get_settings_context().profile
                stack.enter_context(SettingsContext(profile=profile, settings=Settings()))
            yield
    finally:
        _send_what_is_queued()
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def configured_api_url() -> str | None:
    """The API that the user gave Prefect, by a variable, a profile or a project file."""
    if "PREFECT_API_URL" in os.environ:
        return os.environ["PREFECT_API_URL"] or None
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    hints = {
        Path(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml")): b"prefect_api_url",
        Path(".env"): b"prefect_api_url",
        Path("prefect.toml"): b"url",
        Path("pyproject.toml"): b"tool.prefect",
    }
    if not any(
        path.is_file() and hint in path.read_bytes().lower() for path, hint in hints.items()
    ):
        return None
    # Prefect knows how those files combine. Ask it elsewhere: importing it fixes its settings.
    ask = "from prefect.settings import get_current_settings as get; print(get().api.url or '')"
    answer = subprocess.run([sys.executable, "-P", "-c", ask], capture_output=True, text=True)
    return answer.stdout.strip() or None


def require_reachable(url: str) -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        fault = client.api_healthcheck()
    if fault:
        reason = str(fault).partition("\n")[0] or type(fault).__name__
        raise OnnxmillError(
            f"Prefect's API at {url} does not answer ({reason}). "
            "Start it, or set PREFECT_API_URL to an empty value to run without it."
        )


def _not_set_by_user(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in os.environ}


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port), backlog=512)
    except OSError as error:
        raise BadInputError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another with "
            "--port, or set PREFECT_API_URL to use a Prefect server that is running already."
        ) from None


def _server_environment(home: Path, url: str, temporary: bool) -> dict[str, str]:
    if temporary:
        # Settings meant for the user's own server, such as its database, must not reach this one.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        return inherited | _TEMPORARY_SERVER | {"PREFECT_HOME": str(home)}
    defaults = {
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # A slot is freed when its lease runs out, so the lease must outlast a restart as it does.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": _LEASES_ON_DISK,
    }
    # The UI calls this URL. An empty one would send it to Prefect's default port.
    own = {"PREFECT_API_URL": url, "PREFECT_HOME": str(home)}
    return {**os.environ, **_not_set_by_user(defaults), **own}


def _send_what_is_queued() -> None:
    """Prefect would do this as Python exits, when a private server is gone."""
    if events := sys.modules.get("prefect.events.worker"):
        events.EventsWorker.drain_all(timeout=30)
    if logs := sys.modules.get("prefect.logging.handlers"):
        logs.APILogWorker.drain_all(timeout=30)
