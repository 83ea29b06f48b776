"""AWS's directory buckets, played by a proxy that holds the test server to their rules."""

import base64
import random
import zlib
from urllib.parse import parse_qs, urlsplit

from onnxmill.artifact import WEIGHTS
from onnxmill.store import s3
from onnxmill.store.cache import open_model
from onnxmill.store.registry import Registry
from onnxmill.store.s3_connection import connection
from tests.support.faults import FaultProxy, refusal
from tests.support.registry import publish

NAME = "team--use1-az4--x-s3"


class DirectoryBucket(FaultProxy):
    def answer(self, request, body):
        if "Content-MD5" in request.headers:
            return refusal(501, "NotImplemented")
        if request.command == "PUT" and body:
            crc = base64.b64encode(zlib.crc32(body).to_bytes(4)).decode()
            if request.headers["x-amz-checksum-crc32"] != crc:
                return refusal(400, "InvalidRequest")
        opens = request.command == "POST" and request.path.endswith("?uploads")
        if opens and request.headers["x-amz-checksum-algorithm"] != "CRC32":
            return refusal(400, "InvalidRequest")
        if body.count(b"<PartNumber>") != body.count(b"<ChecksumCRC32>"):
            return refusal(400, "InvalidRequest")
        prefix = parse_qs(urlsplit(request.path).query).get("prefix", ["/"])[0]
        return None if prefix.endswith("/") else refusal(400, "InvalidRequest")


def test_a_directory_bucket_holds_a_registry(s3_server, s3_uri, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    weights, store = random.Random(0).randbytes(6 << 20), f"s3://{NAME}/store"
    with DirectoryBucket(s3_server.endpoint) as proxy:
        # The test server has no sessions, which boto3 would otherwise open by itself.
        monkeypatch.setenv("AWS_S3_DISABLE_EXPRESS_SESSION_AUTH", "true")
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        connection().call(store, lambda client: client.create_bucket(Bucket=NAME))
        registry = Registry(store)
        publish(registry, weights)
        assert registry.storage.create("job.json", b"{}")
        assert list(registry.storage.unfinished_uploads("models")) == []
        assert registry.names() == ["tiny"]
        with open_model("tiny", store) as model:
            assert (model.folder / WEIGHTS).read_bytes() == weights
