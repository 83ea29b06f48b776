"""Storage under a prefix of an S3 bucket."""

import base64
import hashlib
import io
import math
import secrets
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from botocore.exceptions import ClientError

from onnxmill.errors import BadInputError, OnnxmillError, PassingFaultError
from onnxmill.store.disk import BLOCK_BYTES, atomic_file, copy_stream, explained, file_sha256
from onnxmill.store.s3_connection import connection, is_directory_bucket
from onnxmill.store.s3_errors import status_of
from onnxmill.store.s3_reader import CHECKSUM_FIELD, ObjectReader
from onnxmill.store.storage import (
    Entry,
    MissingObjectError,
    OnBytes,
    Storage,
    Upload,
    check_key,
    check_prefix,
    ignore_bytes,
    until_undamaged,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef, HeadObjectOutputTypeDef

T = TypeVar("T")

PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
_PARALLEL_PARTS = 4
# The user metadata by which a writer recognises its own object after a reply was lost.
_WRITER_FIELD = "onnxmill-writer"


@dataclass(frozen=True)
class S3Storage(Storage):
    bucket: str
    prefix: str = ""

    def __post_init__(self) -> None:
        if not self.bucket:
            raise BadInputError("An S3 address needs a bucket. Write s3://bucket/prefix.")
        check_prefix(self.prefix)

    def uri(self, key: str = "") -> str:
        return f"s3://{self.bucket}/{self._folder(key)}".removesuffix("/")

    def child(self, prefix: str) -> "S3Storage":
        return S3Storage(self.bucket, self._folder(prefix).removesuffix("/"))

    def read(self, key: str) -> bytes:
        def attempt() -> bytes:
            with ObjectReader(self.bucket, self._key(key)) as reader:
                return reader.readall()

        return until_undamaged(attempt)

    def open(self, key: str, start: int = 0) -> BinaryIO:
        return io.BufferedReader(ObjectReader(self.bucket, self._key(key), start), BLOCK_BYTES)

    def download(self, key: str, path: Path, on_bytes: OnBytes = ignore_bytes) -> None:
        def attempt() -> None:
            with self.open(key) as source, atomic_file(path) as target:
                copy_stream(source, target, on_bytes)

        until_undamaged(attempt)

    def write(self, key: str, data: bytes) -> None:
        arguments = self._put_arguments(key, data)
        self._call(key, lambda s3: s3.put_object(**arguments))

    def create(self, key: str, data: bytes) -> bool:
        # Some servers ignore the condition or lack it, so we look before and after as well.
        if self.stat(key):
            return False
        arguments = self._put_arguments(key, data)

        def put_if_absent(s3: "S3Client") -> None:
            try:
                s3.put_object(**arguments, IfNoneMatch="*")
            except ClientError as error:
                if status_of(error) == 501:
                    s3.put_object(**arguments)
                elif status_of(error) != 412:
                    raise

        self._call(key, put_if_absent)
        return self._holds(key, arguments["Metadata"])

    def upload(self, key: str, path: Path, on_bytes: OnBytes = ignore_bytes) -> None:
        with explained(path):
            if (size := path.stat().st_size) <= PART_BYTES:
                self.write(key, path.read_bytes())
                on_bytes(size)
            else:
                self._upload_in_parts(key, path, size, _metadata(file_sha256(path)), on_bytes)

    def delete(self, key: str) -> None:
        with suppress(MissingObjectError):
            self._call(key, lambda s3: s3.delete_object(**self._address(key)))

    def stat(self, key: str) -> Entry | None:
        head = self._head(key)
        if head is None:
            return None
        return Entry(key, head["ContentLength"], head["ETag"].strip('"'), head["LastModified"])

    def list(self, prefix: str = "", *, recursive: bool = True) -> Iterator[Entry]:
        root = self._folder()
        entries = [
            Entry(o["Key"].removeprefix(root), o["Size"], o["ETag"].strip('"'), o["LastModified"])
            for page in self._object_pages(prefix, recursive)
            for o in page.get("Contents", ())
            # Consoles and mounts mark a folder with an object whose key ends in a slash.
            if not o["Key"].endswith("/")
        ]
        # Not every server sorts as AWS does: SeaweedFS lists `a/x` before `a.txt`.
        return iter(sorted(entries, key=lambda entry: entry.key))

    def folders(self, prefix: str = "") -> Iterator[str]:
        pages = self._object_pages(prefix, recursive=False)
        # A directory bucket lists in no order at all.
        found = sorted(
            {item["Prefix"] for page in pages for item in page.get("CommonPrefixes", ())}
        )
        return (folder.removeprefix(self._folder(prefix)).removesuffix("/") for folder in found)

    def unfinished_uploads(self, prefix: str = "") -> Iterator[Upload]:
        markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        for page in self._pages("list_multipart_uploads", prefix, markers):
            for item in page.get("Uploads", ()):
                key = item["Key"].removeprefix(self._folder())
                yield Upload(key, item["UploadId"], item.get("Initiated"))

    def abort(self, upload: Upload) -> None:
        def abort_if_there(s3: "S3Client") -> None:
            with suppress(s3.exceptions.NoSuchUpload):
                s3.abort_multipart_upload(**self._address(upload.key), UploadId=upload.upload_id)

        self._call(upload.key, abort_if_there)

    def _upload_in_parts(
        self, key: str, path: Path, size: int, metadata: dict[str, str], on_bytes: OnBytes
    ) -> None:
        """boto3's transfer manager sends no MD5 and cannot wait out an outage between parts."""
        part_size = max(PART_BYTES, math.ceil(size / _MOST_PARTS))
        address = self._address(key)
        opening = {**address, "Metadata": metadata}
        if is_directory_bucket(self.bucket):
            opening["ChecksumAlgorithm"] = "CRC32"
        begun = self._call(key, lambda s3: s3.create_multipart_upload(**opening))
        upload = {**address, "UploadId": begun["UploadId"]}

        def send(number: int) -> "CompletedPartTypeDef":
            with path.open("rb") as file:
                file.seek((number - 1) * part_size)
                data = file.read(part_size)
            part = {**upload, "PartNumber": number, "Body": data, **self._checksum(data)}
            reply = self._call(key, lambda s3: s3.upload_part(**part))
            sent: CompletedPartTypeDef = {"PartNumber": number, "ETag": reply["ETag"]}
            if "ChecksumCRC32" in part:
                sent["ChecksumCRC32"] = part["ChecksumCRC32"]
            return sent

        pool = ThreadPoolExecutor(_PARALLEL_PARTS)
        try:
            parts = []
            for part in pool.map(send, range(1, math.ceil(size / part_size) + 1)):
                parts.append(part)
                on_bytes(min(size, len(parts) * part_size))
            whole = {**upload, "MultipartUpload": {"Parts": parts}}
            self._call(key, lambda s3: s3.complete_multipart_upload(**whole))
        except OnnxmillError as error:
            # A repeated completion fails if the first went through and only its reply was lost.
            if isinstance(error.__cause__, ClientError) and status_of(error.__cause__) == 404:
                if self._holds(key, metadata):
                    return
            elif not isinstance(error, PassingFaultError):
                with suppress(OnnxmillError):
                    self.abort(Upload(key, begun["UploadId"], None))
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def _object_pages(self, prefix: str, recursive: bool) -> Iterator[dict[str, Any]]:
        markers = {"ContinuationToken": "NextContinuationToken"}
        options = {} if recursive else {"Delimiter": "/"}
        return self._pages("list_objects_v2", prefix, markers, **options)

    def _pages(
        self, operation: str, prefix: str, markers: dict[str, str], **options: str
    ) -> Iterator[dict[str, Any]]:
        """Like boto3's paginators, which cannot go on after a page has failed."""
        arguments = {"Bucket": self.bucket, "Prefix": self._folder(prefix), **options}
        while True:
            page = self._call(prefix, partial(_invoke, operation, arguments))
            yield page
            if not page.get("IsTruncated"):
                return
            arguments |= {name: page[field] for name, field in markers.items() if page.get(field)}

    def _head(self, key: str) -> "HeadObjectOutputTypeDef | None":
        try:
            return self._call(key, lambda s3: s3.head_object(**self._address(key)))
        except MissingObjectError:
            return None

    def _holds(self, key: str, metadata: dict[str, str]) -> bool:
        head = self._head(key)
        return head is not None and metadata[_WRITER_FIELD] in head["Metadata"].values()

    def _put_arguments(self, key: str, data: bytes) -> dict[str, Any]:
        metadata = _metadata(hashlib.sha256(data).hexdigest())
        return {**self._address(key), "Body": data, "Metadata": metadata, **self._checksum(data)}

    def _checksum(self, data: bytes) -> dict[str, str]:
        """MD5 is the one that every S3 server verifies, except for AWS's directory buckets."""
        if is_directory_bucket(self.bucket):
            return {"ChecksumCRC32": base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()}
        md5 = hashlib.md5(data, usedforsecurity=False)
        return {"ContentMD5": base64.b64encode(md5.digest()).decode()}

    def _call(self, key: str, request: Callable[["S3Client"], T]) -> T:
        return connection().call(self.uri(key), request)

    def _address(self, key: str) -> dict[str, Any]:
        return {"Bucket": self.bucket, "Key": self._key(key)}

    def _key(self, key: str) -> str:
        return self._folder() + check_key(key)

    def _folder(self, prefix: str = "") -> str:
        """The bucket's prefix for one of our folders: empty, or ending in a slash."""
        return "".join(f"{part}/" for part in (self.prefix, check_prefix(prefix)) if part)


def _invoke(operation: str, arguments: dict[str, str], s3: "S3Client") -> dict[str, Any]:
    return dict(getattr(s3, operation)(**arguments))


def _metadata(sha256: str) -> dict[str, str]:
    return {CHECKSUM_FIELD: sha256, _WRITER_FIELD: secrets.token_hex(16)}
