"""Reading one S3 object as a file: cut-off replies are resumed, and damage is noticed."""

import hashlib
import io
import math
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from botocore.exceptions import IncompleteReadError

from onnxmill.store.disk import BLOCK_BYTES
from onnxmill.store.s3_connection import connection, is_directory_bucket
from onnxmill.store.storage import DamagedObjectError, ObjectChangedError, TransitDamageError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from botocore.response import StreamingBody
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import GetObjectOutputTypeDef, HeadObjectOutputTypeDef

# The user metadata in which our own writes record the object's SHA-256.
CHECKSUM_FIELD = "onnxmill-sha256"
# An ETag tells the number of parts, not their size. These are the defaults of common clients.
_USUAL_PART_BYTES = [mebibytes << 20 for mebibytes in (8, 5, 16, 50, 64)]


class Digest(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


class EtagDigest:
    """Computes what S3 usually gives as an ETag: the MD5, or the MD5 of the parts' MD5s."""

    def __init__(self, part_size: int | None) -> None:
        self._part_size = part_size
        self._parts = [hashlib.md5(usedforsecurity=False)]
        self._filled = 0

    def update(self, data: bytes) -> None:
        while self._part_size and self._filled + len(data) > self._part_size:
            room = self._part_size - self._filled
            self._parts[-1].update(data[:room])
            self._parts.append(hashlib.md5(usedforsecurity=False))
            data, self._filled = data[room:], 0
        self._parts[-1].update(data)
        self._filled += len(data)

    def hexdigest(self) -> str:
        if not self._part_size:
            return self._parts[0].hexdigest()
        joined = b"".join(part.digest() for part in self._parts)
        return f"{hashlib.md5(joined, usedforsecurity=False).hexdigest()}-{len(self._parts)}"


class ObjectReader(io.RawIOBase):
    """One version of one object. A read from the first byte to the last is checked."""

    def __init__(self, bucket: str, key: str, start: int = 0) -> None:
        self._bucket, self._key, self._uri = bucket, key, f"s3://{bucket}/{key}"
        self._body: StreamingBody | None = None
        self._position = start
        head: HeadObjectOutputTypeDef | GetObjectOutputTypeDef
        if start:
            head = connection().call(self._uri, lambda s3: s3.head_object(Bucket=bucket, Key=key))
        else:
            got = connection().call(self._uri, lambda s3: s3.get_object(Bucket=bucket, Key=key))
            head, self._body = got, got["Body"]
        self._size, self._etag = head["ContentLength"], head["ETag"]

        metadata = {name.lower(): value for name, value in head["Metadata"].items()}
        self._sha256 = metadata.get(CHECKSUM_FIELD)
        self._new_digest: Callable[[], Digest] | None = None
        if self._sha256:
            self._new_digest = hashlib.sha256
        elif "kms" not in head.get("ServerSideEncryption", "") and not is_directory_bucket(bucket):
            self._new_digest = _digest_for(self._etag, self._size)
        self._digest: Digest | None = None
        self._digested = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek to before the start of {self._uri}")
        if position != self._position:
            self._hang_up()
            self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        if not view.nbytes or self._position >= self._size:
            return 0
        start = self._position
        block = self._next_block(view.nbytes)
        view[: len(block)] = block
        self._check(start, block)
        return len(block)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(min(BLOCK_BYTES, self._size)), b""))

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _next_block(self, limit: int) -> bytes:
        block = connection().call(self._uri, lambda s3: self._receive(s3, limit))
        self._position += len(block)
        return block

    def _receive(self, s3: "S3Client", limit: int) -> bytes:
        if self._body is None:
            reply = s3.get_object(
                Bucket=self._bucket,
                Key=self._key,
                Range=f"bytes={self._position}-",
                IfMatch=self._etag,
            )
            self._body = reply["Body"]
            if reply["ETag"] != self._etag:  # Some servers ignore `IfMatch`.
                self._hang_up()
                raise ObjectChangedError(f"{self._uri} was replaced while it was being read.")
        try:
            if block := self._body.read(limit):
                return block
            raise IncompleteReadError(actual_bytes=self._position, expected_bytes=self._size)
        except Exception:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None

    def _check(self, start: int, block: bytes) -> None:
        if self._new_digest is None:
            return
        if start == 0:
            self._digest, self._digested = self._new_digest(), 0
        if self._digest is None or start != self._digested:
            return
        self._digest.update(block)
        self._digested += len(block)
        if self._digested < self._size:
            return
        received = self._digest.hexdigest()
        if received == (self._sha256 or self._etag.strip('"')):
            return
        # An ETag need not be a checksum, so only a second reading can tell what went wrong.
        if received != self._read_again(self._new_digest()):
            raise TransitDamageError(f"{self._uri} was damaged on its way here. Run again.")
        if self._sha256:
            raise DamagedObjectError(
                f"{self._uri} is damaged: it no longer has the SHA-256 that it was written with."
            )

    def _read_again(self, digest: Digest) -> str:
        self.seek(0)
        while self._position < self._size:
            digest.update(self._next_block(BLOCK_BYTES))
        return digest.hexdigest()


def _digest_for(etag: str, size: int) -> Callable[[], Digest] | None:
    """How to check an object that another program wrote, if its ETag looks like a checksum."""
    form = re.fullmatch(r'"?[0-9a-f]{32}(?:-(?P<parts>\d+))?"?', etag)
    if form is None:
        return None
    if form["parts"] is None:
        return partial(EtagDigest, None)
    fitting = [part for part in _USUAL_PART_BYTES if math.ceil(size / part) == int(form["parts"])]
    return partial(EtagDigest, fitting[0]) if fitting else None
