"""Create a bucket unless it exists, and grant the roles in policies/ in its policy."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from string import Template, digits
from typing import TYPE_CHECKING, Any

from botocore.exceptions import ClientError

from onnxmill.errors import OnnxmillError
from onnxmill.store.s3_connection import connection, is_directory_bucket

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

ROLES = {path.stem: path for path in sorted(Path(__file__).with_name("policies").glob("*.json"))}
SEAWEEDFS_ACTIONS = {
    "s3:PutObject": ("s3:CreateMultipartUpload", "s3:UploadPart", "s3:CompleteMultipartUpload"),
}

Statement = dict[str, Any]


def statements(bucket: str, principals: Mapping[str, Sequence[str]]) -> list[Statement]:
    """Each role's statements, once for each ARN that has the role."""
    found = []
    for role, arns in principals.items():
        for number, arn in enumerate(arns, start=1):
            text = Template(ROLES[role].read_text()).substitute(
                BUCKET=json.dumps(bucket)[1:-1], PRINCIPAL=json.dumps(arn)[1:-1]
            )
            found += [s | {"Sid": f"{s['Sid']}{number}"} for s in json.loads(text)["Statement"]]
    return found


def for_seaweedfs(statement: Statement) -> Statement:
    """SeaweedFS takes a principal only as a bare ARN, and has its own names for some actions."""
    actions = statement["Action"]
    implied = [more for action in actions for more in SEAWEEDFS_ACTIONS.get(action, ())]
    changes = {"Principal": statement["Principal"]["AWS"], "Action": actions + implied}
    # It also judges a listing by the prefix, as if that were an object.
    if "s3:ListBucket" in actions:
        changes["Resource"] = [arn + below for arn in statement["Resource"] for below in ("", "/*")]
    return statement | changes


def policy(granted: list[Statement]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": granted}, indent=2)


def others_statements(s3: "S3Client", bucket: str) -> list[Statement]:
    """The statements of the bucket's policy that this script did not put there."""
    try:
        present = json.loads(s3.get_bucket_policy(Bucket=bucket)["Policy"])["Statement"]
    except ClientError as error:
        if error.response["Error"]["Code"] != "NoSuchBucketPolicy":
            raise
        return []
    ours = {s["Sid"] for path in ROLES.values() for s in json.loads(path.read_text())["Statement"]}
    # A policy with one statement need not put it in a list.
    listed = present if isinstance(present, list) else [present]
    return [s for s in listed if s.get("Sid", "").rstrip(digits) not in ours]


def create_bucket(s3: "S3Client", bucket: str, granted: list[Statement]) -> None:
    region = s3.meta.region_name
    # AWS wants every region named but its first.
    where: dict[str, Any] = {"CreateBucketConfiguration": {"LocationConstraint": region}}
    with suppress(s3.exceptions.BucketAlreadyOwnedByYou, s3.exceptions.BucketAlreadyExists):
        s3.create_bucket(Bucket=bucket, **({} if region in ("us-east-1", "aws-global") else where))
    kept = others_statements(s3, bucket)
    try:
        s3.put_bucket_policy(Bucket=bucket, Policy=policy(kept + granted))
    except ClientError as error:
        if error.response["Error"]["Code"] != "MalformedPolicy":
            raise
        try:
            translated = list(map(for_seaweedfs, granted))
            s3.put_bucket_policy(Bucket=bucket, Policy=policy(kept + translated))
        except ClientError:
            raise error from None


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bucket")
    for role in ROLES:
        parser.add_argument(f"--{role}", dest=role, action="append", default=[], metavar="ARN")
    parser.add_argument("--print", action="store_true", help="print the policy, change nothing")
    options = parser.parse_args(arguments)
    granted = statements(options.bucket, {role: getattr(options, role) for role in ROLES})
    if not granted:
        parser.error("give at least one role")
    if is_directory_bucket(options.bucket):
        parser.error(
            "a directory bucket cannot limit a role to some prefixes. Create it yourself, and "
            "grant s3express:CreateSession on it"
        )
    if options.print:
        print(policy(granted))
        return
    uri = f"s3://{options.bucket}"
    try:
        connection().call(uri, lambda s3: create_bucket(s3, options.bucket, granted))
    except OnnxmillError as error:
        sys.exit(f"Error: {error}")
    print(f"{uri} is ready.")


if __name__ == "__main__":
    main()
