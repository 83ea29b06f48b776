"""Keys in an AWS credentials file are replaced, and the old ones die, while work goes on."""

import random
import re

import pytest

from onnxmill.store import AccessError, open_storage, s3, s3_connection
from tests.support.faults import FaultProxy, refusal
from tests.support.s3 import ACCESS_KEY, SECOND_ACCESS_KEY, SECRET_KEY

DATA = random.Random(0).randbytes(6 << 20)
EXPIRED, DELETED = (400, "ExpiredToken"), (403, "InvalidAccessKeyId")


def profile(key):
    return f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET_KEY}\n"


class Rotation(FaultProxy):
    """Refuses the first key from the moment that `dies_at` is in a request's path."""

    def __init__(self, upstream, file):
        super().__init__(upstream)
        self.file, self.dies_at, self.refused = file, None, 0
        file.write_text(profile(ACCESS_KEY))

    def rotate(self, how, at="", text=None):
        self.how, self.dies_at = how, at
        self.file.write_text(profile(SECOND_ACCESS_KEY) if text is None else text)

    def answer(self, request, body):
        key = re.search(r"Credential=([^/]+)", request.headers["Authorization"])[1]
        if key == ACCESS_KEY and self.dies_at is not None and self.dies_at in request.path:
            self.dies_at = ""
            self.refused += 1
            return refusal(*self.how)
        return None


@pytest.fixture(params=["AWS_SHARED_CREDENTIALS_FILE"])
def keys(request, s3_server, s3_uri, tmp_path, monkeypatch):
    with Rotation(s3_server.endpoint, tmp_path / "keys") as proxy:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        for name, value in (proxy.environment | {request.param: str(proxy.file)}).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def storage(keys, s3_uri):
    storage = open_storage(s3_uri)
    storage.write("a", b"a")
    return storage


@pytest.mark.parametrize("how", [EXPIRED, DELETED], ids=str)
@pytest.mark.parametrize(
    "work",
    [
        lambda storage: storage.read("a") == b"a",
        lambda storage: storage.stat("a").size == 1,
        lambda storage: storage.write("b", b"b") or storage.read("b") == b"b",
    ],
    ids=["read", "stat", "write"],
)
def test_the_next_request_uses_the_new_keys(keys, storage, how, work):
    keys.rotate(how)
    assert work(storage)
    assert keys.refused


@pytest.mark.parametrize("keys", ["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"], indirect=True)
def test_a_stream_goes_on_with_the_new_keys(keys, storage):
    storage.write("a", DATA)
    keys.inject("cut")
    with storage.open("a") as stream:
        start = stream.read(10)
        keys.rotate(EXPIRED)
        assert start + stream.read() == DATA
    assert keys.refused == 1


def test_an_upload_in_parts_goes_on_with_the_new_keys(keys, storage, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    (tmp_path / "large").write_bytes(DATA)
    keys.rotate(DELETED, at="partNumber=2")
    storage.upload("large", tmp_path / "large")
    assert storage.read("large") == DATA
    assert keys.refused
    assert sum(path.endswith("?uploads") for _, path in keys.requests) == 1


@pytest.mark.parametrize(
    ("how", "meanwhile"),
    [(EXPIRED, profile(ACCESS_KEY)), (DELETED, ""), (DELETED, profile("half")[:35])],
    ids=["late", "emptied", "half written"],
)
def test_a_slow_rotation_is_waited_for(keys, storage, monkeypatch, how, meanwhile):
    keys.rotate(how, text=meanwhile)
    monkeypatch.setattr(s3_connection.time, "sleep", lambda _: keys.rotate(how))
    assert storage.read("a") == b"a"


@pytest.mark.parametrize("how", [EXPIRED, DELETED], ids=str)
def test_keys_that_nobody_renews_are_named(keys, storage, monkeypatch, how):
    monkeypatch.setenv("ONNXMILL_OUTAGE_SECONDS", "0.1")
    keys.rotate(how, text=profile(ACCESS_KEY))
    with pytest.raises(AccessError, match=how[1]):
        storage.read("a")


def test_keys_that_never_worked_are_not_waited_for(keys, s3_uri):
    keys.rotate(EXPIRED, text=profile(ACCESS_KEY))
    with pytest.raises(AccessError, match="ExpiredToken"):
        open_storage(s3_uri).read("a")
    assert keys.refused == 1
