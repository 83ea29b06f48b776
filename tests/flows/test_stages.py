"""Retries, time limits and states, on a real server."""

import time
from datetime import timedelta

import pytest
from prefect import flow

from onnxmill.errors import BadInputError, GateRefusalError, OnnxmillError, PassingFaultError
from onnxmill.tasks.common import run_progress, stage, with_failure_states
from tests.flows.helpers import Api

pytestmark = pytest.mark.usefixtures("prefect_api")


def run_as_stage(work, timeout=None):
    task = stage("trial", timeout)(work).with_options(retry_delay_seconds=0)

    @flow
    @with_failure_states
    def trial():
        return task()

    return trial(return_state=True)


def test_a_passing_fault_is_retried():
    faults = [PassingFaultError("The store is away.")] * 2

    def work():
        if faults:
            raise faults.pop()
        return "done"

    assert run_as_stage(work).result() == "done"


@pytest.mark.parametrize(
    ("kind", "state_name", "attempts"),
    [
        (GateRefusalError, "Refused", 1),
        (BadInputError, "BadInput", 1),
        (OnnxmillError, "Failed", 1),
        (PassingFaultError, "Failed", 4),
    ],
)
def test_the_state_gives_the_reason(kind, state_name, attempts):
    calls = []

    def work():
        calls.append(1)
        raise kind("The reason.")

    state = run_as_stage(work)
    assert state.is_failed()
    assert (state.name, state.message, len(calls)) == (state_name, "The reason.", attempts)
    with pytest.raises(kind):
        state.result()


@pytest.mark.parametrize(("usual", "variable"), [(timedelta(seconds=1), ""), (None, "1")])
def test_a_stage_that_hangs_is_stopped(monkeypatch, usual, variable):
    monkeypatch.setenv("ONNXMILL_STAGE_TIMEOUT", variable)
    state = run_as_stage(lambda: time.sleep(600), usual)
    assert state.name == "TimedOut"
    assert "The trial stage was stopped" in state.message


def test_progress_is_one_bar_in_the_ui(prefect_api):
    def work():
        progress = run_progress()
        for done in range(1001):
            progress("Counting", done, 1000)

    run = str(run_as_stage(work).state_details.flow_run_id)
    bars = Api(prefect_api).post("artifacts/filter", artifacts={"flow_run_id": {"any_": [run]}})
    assert [(bar["type"], bar["data"], bar["description"]) for bar in bars] == [
        ("progress", 100, "Counting")
    ]
