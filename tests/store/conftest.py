import pytest

from onnxmill.store.registry import Registry


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def registry(any_uri):
    return Registry(any_uri)


@pytest.fixture
def folder_registry(tmp_path):
    return Registry(tmp_path / "store")
