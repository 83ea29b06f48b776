"""A job settles its kernels when it is planned, and keeps them."""

import json
from pathlib import Path

import pytest

from onnxmill.batch.folder import JobConflictError
from onnxmill.batch.plan import plan_job
from onnxmill.batch.shards import run_shard
from onnxmill.batch.status import job_status
from onnxmill.batch.workers import resident
from onnxmill.errors import OnnxmillError
from tests.support.jobs import changed, mixed_rows, order_for, outcomes, run_job, write_rows
from tests.support.missing_library import without_library


@pytest.fixture
def order(tiny_int8, tmp_path):
    """Log-probabilities tell the two paths apart."""
    input = write_rows(tmp_path / "a.jsonl", mixed_rows(8))
    return order_for(input, tiny_int8, tmp_path / "out", logprobs=0)


def begin(order):
    plan_job(order)
    run_shard(order, range(3))


def answers_on(kernels, order):
    other = changed(order, output=f"{order.output}-{kernels}", kernels=kernels)
    run_job(other)
    return outcomes(other.output)


def test_a_job_begun_without_the_library_stays_on_stock(order, caplog):
    with without_library():
        begin(changed(order, limit=5))
    assert caplog.text.count("stock operators") == 1
    run_job(changed(order, limit=5, overwrite=True))
    assert "on stock kernels" in run_job(order).text()
    assert outcomes(order.output) == answers_on("stock", order) != answers_on("auto", order)


def test_other_kernels_make_another_job(order):
    begin(order)
    assert job_status(order.output).kernels == "onnxmill"
    with pytest.raises(JobConflictError, match=r"--kernels \(was 'onnxmill'\)"):
        plan_job(changed(order, kernels="stock"))
    assert not plan_job(changed(order, kernels="onnxmill")).just_planned

    assert plan_job(changed(order, kernels="stock", overwrite=True)).kernels == "stock"
    run_job(order)
    assert json.loads(Path(order.output, "summary.json").read_text())["kernels"] == "stock"
    assert plan_job(changed(order, overwrite=True)).kernels == "onnxmill"


def test_a_worker_without_the_library_refuses_and_loses_nothing(order, tmp_path):
    begin(order)
    resident.release()
    with without_library(tmp_path / "installed"):
        with pytest.raises(OnnxmillError, match=r"this machine cannot.*cannot be loaded"):
            run_job(order)
        with pytest.raises(OnnxmillError, match="set `kernels` to stock"):
            plan_job(changed(order, output=str(tmp_path / "new"), kernels="onnxmill"))
    assert job_status(order.output).done == 3 and not (tmp_path / "new").exists()
    run_job(order)
    assert outcomes(order.output) == answers_on("onnxmill", order)
