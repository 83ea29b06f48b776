"""Work that is done stays done when the clearing up after it fails."""

from datetime import timedelta

import pytest

from onnxmill.store.documents import now
from onnxmill.store.prune import PrunePolicy, prune
from onnxmill.store.registry import Registry
from tests.support.registry import publish


@pytest.fixture(params=[(403, "AccessDenied"), (501, "NotImplemented"), "outage"], ids=str)
def fail(request, faulty_s3, monkeypatch):
    monkeypatch.setenv("ONNXMILL_OUTAGE_SECONDS", "0")
    yield lambda **which: faulty_s3.inject(request.param, times=None, **which)
    assert faulty_s3.injected[request.param]


@pytest.fixture
def registry(s3_uri):
    return Registry(s3_uri)


def test_a_model_is_published_and_tagged_though_its_pins_stay(registry, fail, caplog):
    fail(method="DELETE")
    manifest = publish(registry)
    registry.pin("tiny", manifest.version, "/jobs/a")
    registry.unpin("tiny", manifest.version, "/jobs/a")
    assert registry.resolve("tiny") == manifest
    assert f"away from {manifest.ref} for a day" in caplog.text


def test_a_tag_moves_though_its_history_is_not_written(registry, fail, faulty_s3):
    first, second = publish(registry, b"one", tag=None), publish(registry, b"two", tag=None)
    fail(method="PUT", path="/history/")
    registry.set_tag(first, "prod")
    faulty_s3.clear()
    registry.set_tag(second, "prod")
    assert registry.tags_of("tiny").previous("prod") == first.version


def test_prune_reports_what_it_removed_though_uploads_and_pins_stay(registry, fail, caplog):
    old, new = publish(registry, b"one"), publish(registry, b"two")
    registry.pins.add("tiny", new.version, "a publisher that died", "writer")
    fail(path="?uploads")
    fail(method="DELETE", path="/pins/")
    outcome = prune(registry, PrunePolicy(now() + timedelta(days=31)), apply=True)
    assert [verdict.version for verdict in outcome.versions if verdict.remove] == [old.version]
    assert len(caplog.records) == 2
