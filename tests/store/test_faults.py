"""Storage when the network, the server or the disk misbehaves."""

import io
import random
import resource
from contextlib import contextmanager

import pytest
from boto3.s3.transfer import TransferConfig

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.store import AccessError, DamagedObjectError, ObjectChangedError, open_storage
from onnxmill.store.s3 import PART_BYTES
from tests.support.s3 import BUCKET

DATA = random.Random(0).randbytes(3 << 20)


@pytest.fixture
def storage(s3_uri, faulty_s3):
    return open_storage(s3_uri)


@pytest.fixture
def real_server(s3_server):
    if not s3_server.is_real:
        pytest.skip("moto checks no credentials or checksums")


@pytest.fixture
def large_file(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(random.Random(1).randbytes(PART_BYTES + 1000))
    return path


@contextmanager
def files_limited_to(size):
    """The kernel then fails a write half-way, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("fault", ["500", "503", "outage", "lost-reply"])
def test_passing_faults_are_waited_out(storage, faulty_s3, fault):
    for method in ("PUT", "GET", "HEAD", "DELETE"):
        faulty_s3.inject(fault, method=method)
    faulty_s3.inject(fault, path="list-type")
    storage.write("a", b"data")
    assert storage.read("a") == b"data"
    assert [entry.size for entry in storage.list()] == [storage.stat("a").size] == [4]
    storage.delete("a")
    assert storage.stat("a") is None
    assert faulty_s3.injected[fault] == 5


@pytest.mark.parametrize(
    "refusal",
    [
        (400, "KMS.ThrottlingException"),
        (400, "ThrottlingException"),
        (400, "Throttling"),
        (400, "RequestLimitExceeded"),
        (403, "RequestThrottled"),
        (400, "ClientDisconnect"),
        (429, "TooManyRequests"),
        (503, "SlowDownWrite"),
    ],
    ids=str,
)
def test_throttling_is_waited_out(storage, faulty_s3, refusal):
    for method in ("PUT", "GET"):
        faulty_s3.inject(refusal, method=method)
    storage.write("a", b"data")
    assert storage.read("a") == b"data"
    assert faulty_s3.injected[refusal] == 2


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [((400, "KMS.DisabledException"), "KMS.Disabled"), ((403, "QuotaExceeded"), "server is full")],
)
def test_a_lasting_refusal_is_named_at_once(storage, faulty_s3, refusal, cause):
    faulty_s3.inject(refusal)
    with pytest.raises(OnnxmillError, match=cause):
        storage.write("a", b"data")


def test_a_creator_whose_reply_was_lost_knows_that_it_won(storage, faulty_s3):
    faulty_s3.inject("lost-reply", method="PUT")
    assert storage.create("a", b"mine")
    assert faulty_s3.injected["lost-reply"] == 1


def test_a_cut_off_download_goes_on_where_it_stopped(storage, faulty_s3):
    storage.write("a", DATA)
    faulty_s3.inject("cut", times=3)
    with storage.open("a") as stream:
        assert stream.read() == DATA
    assert faulty_s3.injected["cut"] == 3


def test_an_object_replaced_in_mid_read_is_not_mixed(storage, faulty_s3):
    storage.write("a", DATA)
    faulty_s3.inject("cut")
    with storage.open("a") as stream:
        stream.read(10)
        storage.write("a", DATA[::-1])
        with pytest.raises(ObjectChangedError):
            stream.read()


@pytest.mark.parametrize("writer", ["onnxmill", "one put", "multipart"])
def test_a_flipped_byte_in_a_download_is_fetched_again(
    storage, faulty_s3, s3_server, tmp_path, writer
):
    data = DATA * 3
    if writer == "onnxmill":
        storage.write("a", data)
    else:
        config = TransferConfig() if writer == "multipart" else TransferConfig(1 << 30)
        key = f"{storage.prefix}/a"
        s3_server.client().upload_fileobj(io.BytesIO(data), BUCKET, key, Config=config)
    assert storage.read("a") == data
    assert [method for method, _ in faulty_s3.requests].count("GET") == 1

    faulty_s3.inject("flip")
    storage.download("a", tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == data
    faulty_s3.inject("flip")
    with storage.open("a") as stream, pytest.raises(PassingFaultError, match="on its way"):
        stream.read()
    assert faulty_s3.injected["flip"] == 2


def test_an_object_damaged_at_rest_is_reported(storage, s3_server):
    key, metadata = f"{storage.prefix}/a", {"onnxmill-sha256": "0" * 64}
    s3_server.client().put_object(Bucket=BUCKET, Key=key, Body=b"rot", Metadata=metadata)
    with pytest.raises(DamagedObjectError, match="is damaged"):
        storage.read("a")


@pytest.mark.usefixtures("real_server")
def test_a_flipped_byte_in_an_upload_is_sent_again(storage, faulty_s3, large_file):
    faulty_s3.inject("flip", method="PUT", path="small")
    faulty_s3.inject("flip", method="PUT", path="partNumber=2")
    storage.write("small", DATA)
    storage.upload("large", large_file)
    assert faulty_s3.injected["flip"] == 2
    assert storage.read("small") == DATA
    assert storage.read("large") == large_file.read_bytes()


def test_a_multipart_upload_survives_lost_replies(storage, faulty_s3, large_file):
    faulty_s3.inject("lost-reply", path="partNumber=1")
    faulty_s3.inject("lost-reply", method="POST", path="uploadId")
    storage.upload("large", large_file)
    assert faulty_s3.injected["lost-reply"] == 2
    assert storage.read("large") == large_file.read_bytes()


def test_a_full_server_is_named_and_the_upload_is_dropped(storage, faulty_s3, large_file):
    faulty_s3.inject("full", path="partNumber=2")
    with pytest.raises(OnnxmillError, match="server is full"):
        storage.upload("large", large_file)
    assert storage.stat("large") is None
    assert list(storage.unfinished_uploads()) == []


def test_an_outage_that_lasts_is_a_passing_fault(storage, faulty_s3, monkeypatch):
    monkeypatch.setenv("ONNXMILL_OUTAGE_SECONDS", "0.2")
    faulty_s3.inject("outage", times=None)
    with pytest.raises(PassingFaultError, match="AWS_ENDPOINT_URL"):
        storage.write("a", b"a")


def test_credentials_that_stop_working_are_not_retried(storage, faulty_s3):
    storage.write("a", b"a")
    faulty_s3.inject("expired", times=None)
    for attempt in (storage.read, storage.stat, lambda key: storage.write(key, b"b")):
        with pytest.raises(AccessError, match="renew AWS_ACCESS_KEY_ID"):
            attempt("a")
    assert faulty_s3.injected["expired"] == 3


@pytest.mark.usefixtures("real_server")
def test_wrong_credentials_are_named(storage, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(AccessError, match="SignatureDoesNotMatch"):
        storage.write("a", b"a")


@pytest.mark.usefixtures("s3_uri")
def test_wrong_settings_are_named(monkeypatch):
    with pytest.raises(BadInputError, match=r"bucket .* does not exist"):
        open_storage("s3://absent-bucket").read("a")
    with pytest.raises(BadInputError, match="not a valid S3 address"):
        open_storage("s3://no spaces").read("a")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(BadInputError, match="AWS_PROFILE"):
        open_storage(f"s3://{BUCKET}").read("a")


def test_a_full_disk_leaves_the_old_object_and_nothing_else(tmp_path):
    storage = open_storage(tmp_path)
    storage.write("a", b"old")
    with files_limited_to(1 << 20), pytest.raises(OnnxmillError, match="Free some disk space"):
        storage.write("a", DATA)
    assert storage.read("a") == b"old"
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInputError, match="where a folder should be"):
        open_storage(tmp_path / "file").create("a", b"a")
