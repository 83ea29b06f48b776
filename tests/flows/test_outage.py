"""A run goes on while Prefect's server is away, and when it has lost its concurrency slot."""

import threading
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
from prefect import flow
from prefect._internal.concurrency.cancellation import CancelledError
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.concurrency import _leases
from prefect.context import FlowRunContext
from prefect.deployments.runner import RunnerDeployment
from prefect.flow_engine import run_flow_sync
from prefect.states import Pending
from prefect.types.entrypoint import EntrypointType

from onnxmill.flows import inbox as inbox_module
from onnxmill.tasks import common, outage
from tests.flows.helpers import Api
from tests.support.prefect_server import wait_until


@pytest.fixture(autouse=True)
def quick_renewals(prefect_api, monkeypatch):
    monkeypatch.setattr(outage, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(_leases, "_RENEWAL_FRACTION", 0.05 / 300)
    monkeypatch.setattr(_leases, "_RENEWAL_MAX_ATTEMPTS", 1)


@pytest.fixture
def renewals(monkeypatch):
    """Counts the attempts, and fails them for as long as `down` is set."""
    seen = SimpleNamespace(down=False, count=0)
    renew = SyncPrefectClient.renew_concurrency_lease

    def renew_unless_down(*args, **kwargs):
        seen.count += 1
        if seen.down:
            raise httpx.ConnectError("The server is away.")
        return renew(*args, **kwargs)

    monkeypatch.setattr(SyncPrefectClient, "renew_concurrency_lease", renew_unless_down)
    return seen


def run_with_a_slot(the_flow, name, **parameters):
    """As a worker does: going to Pending takes the deployment's one slot."""
    deployment = RunnerDeployment.from_flow(
        the_flow, name=name, concurrency_limit=1, entrypoint_type=EntrypointType.MODULE_PATH
    ).apply()
    with get_client(sync_client=True) as client:
        try:
            run = client.create_flow_run_from_deployment(deployment, parameters=parameters)
            client.set_flow_run_state(run.id, Pending())
            with suppress(CancelledError):
                run_flow_sync(
                    the_flow, client.read_flow_run(run.id), parameters, return_type="state"
                )
            return client.read_flow_run(run.id).state
        finally:
            client.delete_deployment(deployment)


def test_a_run_outlasts_an_outage_and_the_loss_of_its_lease(
    prefect_api, renewals, monkeypatch, tmp_path, caplog
):
    def answer_for_a_long_time(_):
        run = FlowRunContext.get().flow_run
        renewals.down, start = True, renewals.count
        wait_until(lambda: renewals.count > start + 3, "renewals to fail")
        renewals.down = False
        limit = Api(prefect_api).get(f"deployments/{run.deployment_id}")["global_concurrency_limit"]
        assert limit["active_slots"] == 1
        # What the server does to a lease that has run out.
        lease = run.state.state_details.deployment_concurrency_lease_id
        FlowRunContext.get().client.release_concurrency_slots_with_lease(lease)
        wait_until(lambda: "The run goes on" in caplog.text, "the warning")
        return {}

    monkeypatch.setattr(inbox_module, "answer_new_files", answer_for_a_long_time)
    places = {name: str(tmp_path / name) for name in ("inbox", "outbox")}
    assert run_with_a_slot(inbox_module.inbox, "outage", model="tiny", **places).is_completed()


work = []  # A deployed flow must stand at the top of its module.


@flow
def somebody_elses():
    work.pop()()


def test_other_flows_are_still_cancelled_as_prefect_has_it(renewals):
    def lose_the_server():
        # No sooner: cancelled while it logs its start, this thread could keep the log's lock.
        renewals.down = True
        wait_until(lambda: False, "Prefect to cancel the run", timeout=120)

    work.append(lose_the_server)
    assert run_with_a_slot(somebody_elses, "outage").is_crashed()
    assert renewals.down


def test_work_does_not_wait_for_a_progress_bar_that_is_stuck(monkeypatch):
    back, drawn = threading.Event(), []

    def create_once_back(percent, description):
        drawn.append(percent)
        back.wait()

    monkeypatch.setattr(common, "create_progress_artifact", create_once_back)
    monkeypatch.setattr(outage, "_LONGEST_WAIT_FOR_THE_UI_SECONDS", 0.01)
    progress = common.run_progress()
    progress("Answering", 1, 2)
    progress("Answering", 2, 2)
    wait_until(lambda: drawn, "the first update")
    assert drawn == [50]
    back.set()
    wait_until(lambda: progress("Answering", 2, 2) or 100 in drawn, "a later update")
