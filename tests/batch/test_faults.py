"""A quick subset of `benchmarks/faults.py`.

Each scenario asserts that every row comes out once, with its undisturbed answer. The tests add
that its faults really took place, and check what it reports.
"""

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


def test_killed_jobs_resume(bench):
    seen = faults.kill_jobs(bench, 3)
    assert sum(seen["killed_while"].values()) == 3
    assert seen["killed_while"].keys() - {"done"}, "every kill came too late to disturb a job"


def test_one_run_gets_through_flaky_storage(bench):
    injected = faults.flaky_storage(bench)
    assert (injected.pop("cut"), injected.pop("flip")) == (5, 7)
    assert injected.keys() & {"500", "503", "lost-reply"}


def test_revoked_credentials_stop_a_job_with_the_remedy_and_it_resumes(bench):
    assert "renew AWS_ACCESS_KEY_ID" in faults.revoked_credentials(bench)


def test_two_runs_of_one_job_leave_one_set_of_answers(bench):
    assert faults.two_runs(bench, 1) == {"races": 1, "rows": [700]}
