"""A proxy that lets through only what a bucket policy grants by AWS's rules."""

import json
import re
from string import Template
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.faults import FaultProxy, refusal

# By method, whether a key is named, and the sub-resource. Any other operation is denied.
_ACTIONS = {
    ("GET", True, None): "s3:GetObject",
    ("HEAD", True, None): "s3:GetObject",
    ("PUT", True, None): "s3:PutObject",
    ("DELETE", True, None): "s3:DeleteObject",
    ("POST", True, "uploads"): "s3:PutObject",
    ("PUT", True, "uploadId"): "s3:PutObject",
    ("POST", True, "uploadId"): "s3:PutObject",
    ("DELETE", True, "uploadId"): "s3:AbortMultipartUpload",
    ("GET", True, "uploadId"): "s3:ListMultipartUploadParts",
    ("HEAD", False, None): "s3:ListBucket",
    ("GET", False, "list-type"): "s3:ListBucket",
    ("GET", False, "uploads"): "s3:ListBucketMultipartUploads",
}
_PLAIN_PARAMETERS = {
    *("prefix", "delimiter", "encoding-type", "max-keys", "continuation-token"),
    *("key-marker", "upload-id-marker", "partNumber"),
}


class Need(NamedTuple):
    action: str
    resource: str
    # The condition key s3:prefix, which only a listing of objects has.
    prefix: str | None = None


def read_policy(path, bucket):
    return json.loads(Template(path.read_text()).substitute(BUCKET=bucket, PRINCIPAL=""))[
        "Statement"
    ]


def allows(statements, need):
    effects = {statement["Effect"] for statement in statements if _applies(statement, need)}
    return effects == {"Allow"}


def _applies(statement, need):
    conditions = statement.get("Condition", {})
    assert all((test, *keys) == ("StringLike", "s3:prefix") for test, keys in conditions.items())
    return (
        _matches(statement["Action"], need.action)
        and _matches(statement["Resource"], need.resource)
        and all(_matches(keys["s3:prefix"], need.prefix) for keys in conditions.values())
    )


def _matches(patterns, text):
    expressions = (re.escape(pattern).replace(r"\*", ".*") for pattern in patterns)
    return text is not None and any(re.fullmatch(each, text) for each in expressions)


class PolicyProxy(FaultProxy):
    """`needs` lists the permissions that requests took, and `denied` those that were lacking."""

    def __init__(self, server, statements):
        super().__init__(server.endpoint)
        self.statements, self.needs, self.denied = statements, [], []
        self._admin = server.client()

    def answer(self, request, body):
        needs = list(self._needs_of(request))
        self.needs += needs
        lacking = [need for need in needs if not allows(self.statements, need)]
        self.denied += lacking
        return refusal(403, "AccessDenied") if lacking else None

    def _needs_of(self, request):
        url = urlsplit(request.path)
        query = parse_qs(url.query, keep_blank_values=True)
        bucket, _, key = unquote(url.path).removeprefix("/").partition("/")
        sub_resource = "&".join(sorted(query.keys() - _PLAIN_PARAMETERS)) or None
        operation = request.command, bool(key), sub_resource
        action, arn = _ACTIONS.get(operation, str(operation)), f"arn:aws:s3:::{bucket}"
        prefix = query.get("prefix", [""])[0] if action == "s3:ListBucket" else None
        yield Need(action, f"{arn}/{key}" if key else arn, prefix)
        # Only who may list the bucket is told that a key is missing. Others get a 403.
        if action == "s3:GetObject" and not self._exists(bucket, key):
            yield Need("s3:ListBucket", arn)

    def _exists(self, bucket, key):
        try:
            return bool(self._admin.head_object(Bucket=bucket, Key=key))
        except self._admin.exceptions.ClientError:
            return False
