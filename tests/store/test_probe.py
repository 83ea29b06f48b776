"""The quick look that `up` takes at a location."""

import socket

import pytest

from onnxmill.store import probe
from onnxmill.store.probe import storage_fault
from tests.support.s3 import BUCKET


def test_a_location_that_is_new_or_empty_is_fine(s3_uri, tmp_path):
    for uri in (s3_uri, f"s3://{BUCKET}", str(tmp_path), str(tmp_path / "new" / "store")):
        assert storage_fault(uri) is None
    assert list(tmp_path.iterdir()) == []


def test_what_cannot_be_a_store_is_named(s3_uri, tmp_path):
    (tmp_path / "file").touch()
    assert "where a folder should be" in storage_fault(str(tmp_path / "file" / "store"))
    assert "not supported" in storage_fault("gs://bucket/store")
    assert "does not exist" in storage_fault("s3://absent-bucket/store")


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [("outage", "Check the server"), ("503", "Check the server"), ("expired", "renew")],
)
def test_a_failing_server_is_asked_only_once(s3_uri, faulty_s3, fault, remedy):
    faulty_s3.inject(fault, times=None)
    assert remedy in storage_fault(s3_uri)
    assert len(faulty_s3.requests) == 1


def test_a_server_that_hangs_is_not_waited_for(s3_uri, monkeypatch):
    monkeypatch.setattr(probe, "_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert "does not answer" in storage_fault(s3_uri)
