import pytest

from onnxmill.batch.workers import resident
from tests.support.jobs import mixed_rows, order_for, outcomes, run_job, write_rows


@pytest.fixture(scope="module", autouse=True)
def _release_engine():
    """The engine stays loaded from test to test, as it does from job to job."""
    yield
    resident.release()


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    """600 rows, which fill two blocks."""
    return write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", mixed_rows(600))


@pytest.fixture(scope="session")
def undisturbed(prompts, tiny_int8, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    run_job(order_for(prompts, tiny_int8, output))
    return outcomes(output)
