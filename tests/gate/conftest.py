import pytest

from onnxmill.gate import validation as gate


@pytest.fixture
def in_process(monkeypatch):
    """The gate without child processes, since each would spend seconds importing torch."""
    monkeypatch.setattr(gate, "run_isolated", lambda job, *args, **kwargs: job(*args, **kwargs))
