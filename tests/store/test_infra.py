"""The bucket policies as a real server enforces them, and the compose file's promises."""

import json
import re
import runpy
from datetime import timedelta
from pathlib import Path

import pytest
import yaml

from onnxmill.artifact import WEIGHTS
from onnxmill.store import AccessError, open_storage
from onnxmill.store.cache import open_model
from onnxmill.store.documents import now
from onnxmill.store.prune import PrunePolicy, prune
from onnxmill.store.registry import Registry
from onnxmill.store.s3 import PART_BYTES
from tests.support.registry import publish, write_report
from tests.support.s3 import ACCESS_KEY, ROLES, SECRET_KEY

INFRA = Path(__file__).parents[2] / "infra"
STORE = "s3://policed/store"


@pytest.fixture
def act_as(s3_server, s3_uri, monkeypatch):
    if not s3_server.is_real:
        pytest.skip("moto enforces no bucket policy")
    grants = [f"--{role}=arn:aws:iam::000000000000:user/{role}" for role in ROLES]
    runpy.run_path(str(INFRA / "create_bucket.py"))["main"](["policed", *grants])

    def switch(role):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", role)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)

    return switch


def test_each_role_can_do_its_work(act_as, tmp_path, caplog):
    registry, large = Registry(STORE), bytes(PART_BYTES + 1)
    act_as("publisher")
    old, new = publish(registry, b"old"), publish(registry, large)
    assert registry.find("tiny", "build") in (old, new)
    registry.keep_refusal("tiny", write_report(tmp_path / "report", "refused"))

    act_as("batch-worker")
    registry.pin("tiny", old.version, "s3://policed/outbox/job")
    with open_model("tiny", STORE) as model:
        open_storage("s3://policed/outbox/job").upload("results", model.folder / WEIGHTS)
    registry.unpin("tiny", old.version, "s3://policed/outbox/job")
    assert not caplog.records

    act_as("pruner")
    prune(registry, PrunePolicy(now() + timedelta(days=31)), apply=True)
    assert registry.versions("tiny") == [new.version]


@pytest.mark.parametrize(
    ("role", "reads", "writes", "deletes"),
    [
        ("publisher", {"sources", "store/models"}, {"store/models", "store/pins"}, {"store/pins"}),
        (
            "batch-worker",
            {"inbox", "outbox", "store/models"},
            {"outbox", "store/pins"},
            {"outbox", "store/pins"},
        ),
        ("pruner", {"store/models", "store/pins"}, set(), {"store/models", "store/pins"}),
    ],
)
def test_no_role_can_do_more(act_as, role, reads, writes, deletes):
    bucket = open_storage("s3://policed")
    folders = ("sources", "inbox", "outbox", "store/models", "store/pins", "elsewhere")
    act_as(ACCESS_KEY)
    for folder in folders:
        bucket.write(f"{folder}/probe", b".")
    act_as(role)

    def allowed(action):
        found = set()
        for folder in folders:
            try:
                action(f"{folder}/probe")
                found.add(folder)
            except AccessError:
                pass
        return found

    assert allowed(bucket.read) == reads
    assert allowed(lambda key: bucket.write(key, b"!")) == writes
    assert allowed(bucket.delete) == deletes


def test_a_buckets_own_statements_stay_in_its_policy(s3_server, act_as):
    s3, create = s3_server.client(), runpy.run_path(str(INFRA / "create_bucket.py"))["main"]
    s3.create_bucket(Bucket="shared")
    theirs = {
        "Sid": "NobodyDeletesAudits",
        "Effect": "Deny",
        "Principal": "*",
        "Action": ["s3:DeleteObject", "s3:PutObject"],
        "Resource": ["arn:aws:s3:::shared/audits/*", "arn:aws:s3:::shared/logs/*"],
    }
    s3.put_bucket_policy(
        Bucket="shared", Policy=json.dumps({"Version": "2012-10-17", "Statement": [theirs]})
    )
    for role in ("publisher", "pruner"):
        create(["shared", f"--{role}=arn:aws:iam::000000000000:user/{role}"])
    kept, *ours = json.loads(s3.get_bucket_policy(Bucket="shared")["Policy"])["Statement"]
    assert kept == theirs
    assert {statement["Sid"][:6] for statement in ours} == {"Pruner"}


def test_compose_keeps_prefects_leases_on_a_volume():
    compose = yaml.safe_load((INFRA / "compose.yaml").read_text())
    [(volume, home)] = (mount.split(":") for mount in compose["services"]["prefect"]["volumes"])
    assert volume in compose["volumes"]
    assert home == "/home/onnxmill/.prefect"
    assert home in (INFRA / "Dockerfile").read_text()


def test_compose_publishes_on_loopback_only_and_has_no_default_secret():
    text = (INFRA / "compose.yaml").read_text()
    services = yaml.safe_load(text)["services"].values()
    ports = [port for service in services for port in service.get("ports", ())]
    assert ports
    assert all(port.startswith("127.0.0.1:") for port in ports)
    secrets = re.findall(r"^(\w+)=(.*)$", (INFRA / ".env.example").read_text(), re.MULTILINE)
    assert len(secrets) == 4
    for name, value in secrets:
        assert not value
        assert f"${{{name}:?" in text
        assert f"${{{name}:-" not in text
