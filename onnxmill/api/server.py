"""From a config to a listening socket, a loaded model and the server between them."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import uvicorn

from onnxmill.api.app import create_app
from onnxmill.api.engine_thread import EngineThread
from onnxmill.config.api import ApiConfig
from onnxmill.engine.model import Model
from onnxmill.errors import BadInputError
from onnxmill.progress import Progress, silent
from onnxmill.store.cache import LocalModel, open_model
from onnxmill.store.loosened import warn_if_loosened

# How long open requests may go on after Ctrl-C or SIGTERM.
_DRAIN_SECONDS = 25


@dataclass(frozen=True)
class ApiServer:
    model: LocalModel
    listener: socket.socket
    http: uvicorn.Server

    @property
    def url(self) -> str:
        host, port, *_ = self.listener.getsockname()
        return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"

    def run(self) -> None:
        """Until a signal comes, or `http.should_exit` is set."""
        self.http.run(sockets=[self.listener])


@contextmanager
def open_server(config: ApiConfig, progress: Progress = silent) -> Iterator[ApiServer]:
    # The port comes first, because a model can take minutes to fetch.
    with _listen(config) as listener, open_model(config.model, config.store, progress) as local:
        warn_if_loosened(local.manifest)
        model = Model(local.folder, runtime=config.runtime)
        with closing(EngineThread(model)) as engine:
            settings = uvicorn.Config(
                create_app(engine, local, config),
                log_level="critical",  # We log failures ourselves, without tracebacks.
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
            yield ApiServer(local, listener, uvicorn.Server(settings))


def _listen(config: ApiConfig) -> socket.socket:
    host = "127.0.0.1" if config.host.lower() == "localhost" else config.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, config.port), family=family)
    except (OSError, TypeError) as error:  # The second is for a name that cannot be encoded.
        raise BadInputError(
            f"Cannot listen on {config.host}, port {config.port}: {error}. "
            "Choose another `host` or `port`."
        ) from None
    # Connections inherit it. asyncio would not set it for a socket made this way, and a small
    # response would wait some 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
