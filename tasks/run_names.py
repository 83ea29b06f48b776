"""Names the current flow run as its team knows it, for a tag's history."""

from contextlib import suppress

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from onnxmill.store.actors import Run
from onnxmill.tasks.outage import BestEffortSender


def current_run() -> Run | None:
    """None where the server gets no logs, as a command's temporary one: nobody can look it up."""
    context = FlowRunContext.get()
    if not (
        context and (run := context.flow_run) and get_current_settings().logging.to_api.enabled
    ):
        return None
    named = Run(id=str(run.id), name=run.name)

    def ask_the_server() -> None:
        nonlocal named
        with suppress(ObjectNotFound):
            named = _deployed_run(run) or named

    BestEffortSender().send(ask_the_server)  # A tag does not wait for a server that is away.
    return named


def _deployed_run(run: FlowRun) -> Run | None:
    """The run of a deployment that `run` is, or is a subflow of."""
    with get_client(sync_client=True) as client:
        while run.deployment_id is None:
            caller = run.parent_task_run_id and client.read_task_run(run.parent_task_run_id)
            if not (caller and caller.flow_run_id):
                return None
            run = client.read_flow_run(caller.flow_run_id)
        flow, deployment = client.read_flow(run.flow_id), client.read_deployment(run.deployment_id)
    return Run(id=str(run.id), name=run.name, deployment=f"{flow.name}/{deployment.name}")
