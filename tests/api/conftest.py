import threading
from contextlib import ExitStack

import openai
import pytest

from onnxmill.api.server import open_server
from onnxmill.config.api import KEY_VARIABLE, ApiConfig
from onnxmill.engine.generation import Generation
from onnxmill.engine.model import Model


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@pytest.fixture(scope="module")
def model(tiny_int8):
    return Model(tiny_int8, threads=1)


@pytest.fixture
def serve(tiny_int8):
    """Starts a server on a free loopback port, and gives the official client for it."""
    with ExitStack() as stack:

        def start(model=tiny_int8, **keys):
            config = ApiConfig(model=str(model), port=0, threads=1, **keys)
            server = stack.enter_context(open_server(config))
            thread = threading.Thread(target=server.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server.http, "should_exit", True)
            key = keys.get("api_key", "unused")
            return stack.enter_context(
                openai.OpenAI(base_url=server.url, api_key=key, max_retries=0)
            )

        yield start


class Steps:
    """Counts the engine's steps, and holds it back when it has made the `allowed` number."""

    def __init__(self):
        self.made = 0
        self.generation = None
        self._allowed = float("inf")
        self._changed = threading.Condition()

    def allow(self, total=float("inf")):
        with self._changed:
            self._allowed = total
            self._changed.notify_all()

    def enter(self, generation):
        with self._changed:
            self.generation = generation
            self._changed.wait_for(lambda: self.made < self._allowed)
            self.made += 1


@pytest.fixture
def steps(serve, monkeypatch):
    """Needs `serve` so that it lets go of the engine before the server is stopped."""
    counter, step = Steps(), Generation.step
    monkeypatch.setattr(Generation, "step", lambda self: counter.enter(self) or step(self))
    yield counter
    counter.allow()
