"""A quick subset of `benchmarks/faults.py`."""

import pytest

from benchmarks import faults
from tests.support.s3 import BUCKET


@pytest.fixture(scope="module")
def bench(prefect_api, s3_server, tiny_source, tiny_int8, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        for name, value in s3_server.environment.items():
            patch.setenv(name, value)
        folder, root = tmp_path_factory.mktemp("faults"), f"s3://{BUCKET}/faults"
        yield faults.Bench(folder, s3_server, root, tiny_source, tiny_int8, rows=700)


@pytest.mark.parametrize(
    ("scenario", "amount"),
    [
        (faults.kill_jobs, [3]),
        (faults.flaky_storage, []),
        (faults.revoked_credentials, []),
        (faults.two_runs, [1]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_row_comes_out_once_with_its_undisturbed_answer(bench, scenario, amount):
    assert scenario(bench, *amount)
