"""Each role does its real work while only its policy's permissions are let through."""

from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from typer.testing import CliRunner

from onnxmill.artifact import WEIGHTS
from onnxmill.cli.main import app
from onnxmill.errors import GateRefusalError, OnnxmillError
from onnxmill.flows.export import export
from onnxmill.flows.generate import generate
from onnxmill.flows.inbox import inbox
from onnxmill.store import AccessError, open_storage
from onnxmill.store import prune as pruning
from onnxmill.store.documents import now
from onnxmill.store.prune import is_published_name, is_refusal_file
from onnxmill.store.registry import Registry
from onnxmill.store.s3 import PART_BYTES
from tests.flows.helpers import write_recipe
from tests.support import jobs
from tests.support.policy import Need, PolicyProxy, allows, read_policy
from tests.support.registry import publish, write_report
from tests.support.s3 import BUCKET

POLICIES = Path(__file__).parents[2] / "infra" / "policies"


@pytest.fixture
def bucket(s3_uri):
    """The policies name folders at a bucket's root, where no other test writes."""
    bucket = open_storage(f"s3://{BUCKET}")
    yield bucket
    for folder in ("sources", "store", "inbox", "outbox"):
        for entry in bucket.list(folder):
            bucket.delete(entry.key)


@pytest.fixture
def acting_as(s3_server, bucket):
    """Fails if a request is denied, or if the policy grants an action that nothing needed."""

    @contextmanager
    def act(role):
        statements = read_policy(POLICIES / f"{role}.json", BUCKET)
        with PolicyProxy(s3_server, statements) as proxy, pytest.MonkeyPatch.context() as patch:
            for name, value in proxy.environment.items():
                patch.setenv(name, value)
            yield proxy
        assert proxy.denied == []
        for statement in statements:
            for action in statement["Action"]:
                fewer = [without(action, s) if s is statement else s for s in statements]
                missed = [need for need in proxy.needs if not allows(fewer, need)]
                assert missed, f"{statement['Sid']} has no use for {action}"

    return act


def without(action, statement):
    return statement | {"Action": [each for each in statement["Action"] if each != action]}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_the_publisher(acting_as, bucket, tiny_source, tmp_path, prefect_api):
    publish(Registry(tmp_path / "staging"), name="staged")
    for file in tiny_source.iterdir():
        bucket.upload(f"sources/tiny/{file.name}", file)
    store, source = bucket.uri("store"), bucket.uri("sources/tiny")
    recipe = write_recipe(tmp_path / "bot.yaml", source)
    with acting_as("publisher") as proxy:
        first = export(recipe, store=store)
        assert export(recipe, store=store).version == first.version
        with pytest.raises(GateRefusalError):
            export(write_recipe(tmp_path / "bot.yaml", source, {"max_kl": 1e-30}), store=store)
        command("models", "tag", "bot", "prod", "--store", store)
        command("models", "tag", "bot:prod", "--remove", "--store", store)
        command("models", "copy", "staged", store, "--store", tmp_path / "staging")
        command("models", "copy", "bot", tmp_path / "staging", "--store", store)
        command("models", "verify", "--store", store)
        command("pull", "bot", tmp_path / "pulled", "--store", store)

        # Real weights go in parts, and a failed upload is aborted.
        proxy.inject("full", path="partNumber=2")
        with pytest.raises(OnnxmillError, match="server is full"):
            publish(Registry(store), bytes(PART_BYTES + 1))
        publish(Registry(store), bytes(PART_BYTES + 1))

    # `prune` knows what an export writes by these names.
    assert all(map(is_published_name, Registry(store).resolve("bot").objects))
    refusals = [entry.key for entry in bucket.child("store").list("refusals")]
    assert refusals and all(map(is_refusal_file, refusals))


def test_the_batch_worker(acting_as, bucket, tiny_fp32, s3_server, prefect_api):
    store, output = bucket.uri("store"), bucket.uri("outbox/job")
    jobs.publish(store, tiny_fp32)
    prompts = jobs.write_rows(bucket.uri("inbox/a.jsonl"), jobs.mixed_rows(3))
    order = {"model": "tiny", "store": store, "threads": 1}
    with acting_as("batch-worker"):
        generate(input=prompts, output=output, **order)
        generate(input=prompts, output=output, **order)
        killed_write = f"outbox/job/parts/{'0' * 16}/answers/killed"
        s3_server.client().create_multipart_upload(Bucket=BUCKET, Key=killed_write)
        generate(input=prompts, output=output, overwrite=True, format="csv", **order)
        command("status", output)
        inbox(inbox=bucket.uri("inbox"), outbox=bucket.uri("outbox/inbox"), **order)
    results = [entry.key for entry in bucket.list("outbox") if "results.jsonl" in entry.key]
    assert len(results) == 2
    assert list(bucket.list("store/pins")) == list(bucket.unfinished_uploads("outbox")) == []


def test_the_pruner(acting_as, bucket, s3_server, tmp_path, monkeypatch):
    registry = Registry(bucket.uri("store"))
    _, wanted, latest = (publish(registry, bytes([number])) for number in range(3))
    registry.keep_refusal("tiny", write_report(tmp_path / "report", "refused"))
    registry.pin("tiny", latest.version, "/jobs/abandoned")
    key = f"store/models/tiny/{'a' * 16}/{WEIGHTS}"
    s3_server.client().create_multipart_upload(Bucket=BUCKET, Key=key)
    remove = pruning._remove

    def tag_first(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in s3_server.environment.items():
                patch.setenv(name, value)
            registry.set_tag(wanted, "prod")
        return remove(*arguments)

    monkeypatch.setattr(pruning, "_remove", tag_first)
    with acting_as("pruner"):
        command("models", "list", "--store", bucket.uri("store"))
        command("models", "prune", "--store", bucket.uri("store"))
        policy = pruning.PrunePolicy(
            now() + timedelta(days=31), released=frozenset({"/jobs/abandoned"})
        )
        pruning.prune(registry, policy, apply=True)
    assert set(registry.versions("tiny")) == {wanted.version, latest.version}
    assert registry.pins.of("tiny") == []
    assert list(bucket.list("store/refusals")) == list(bucket.unfinished_uploads("store")) == []


def test_a_denial_that_the_product_tolerates_is_noticed(acting_as, bucket):
    action = "s3:ListBucketMultipartUploads"
    with pytest.raises(AssertionError, match=action), acting_as("pruner") as proxy:
        proxy.statements = [without(action, statement) for statement in proxy.statements]
        command("models", "prune", "--store", bucket.uri("store"))
    assert proxy.denied == [Need(action, f"arn:aws:s3:::{BUCKET}")]


def test_a_condition_on_the_prefix_would_deny_more_than_listings(s3_server, bucket, monkeypatch):
    narrowed = [
        s | {"Condition": {"StringLike": {"s3:prefix": ["store/*"]}}} if "Lists" in s["Sid"] else s
        for s in read_policy(POLICIES / "pruner.json", BUCKET)
    ]
    with PolicyProxy(s3_server, narrowed) as proxy, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
        assert list(bucket.list("store")) == []
        with pytest.raises(AccessError):
            list(bucket.unfinished_uploads("store"))
        with pytest.raises(AccessError):
            bucket.stat("store/absent")
