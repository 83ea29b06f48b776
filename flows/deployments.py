"""The deployments that `onnxmill up` serves. `prefect.yaml` lists the shipped ones for a pool."""

import functools
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.objects import (
    ConcurrencyLimitConfig,
    ConcurrencyLimitStrategy,
    DeploymentSchedule,
)
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Schedule as PrefectSchedule
from prefect.types.entrypoint import EntrypointType

from onnxmill.batch.inbox_config import InboxConfig
from onnxmill.config.files import read_keys
from onnxmill.config.names import default_name
from onnxmill.config.recipe import SHIPPED, config_files, load_recipe
from onnxmill.config.schedule import Schedule
from onnxmill.errors import BadInputError
from onnxmill.flows import automations
from onnxmill.flows.evaluate import evaluate
from onnxmill.flows.export import export
from onnxmill.flows.export_and_generate import export_and_generate
from onnxmill.flows.generate import generate
from onnxmill.flows.inbox import inbox
from onnxmill.tasks.common import is_lasting

# A run sizes its threads and memory to the whole machine, so further ones wait their turn.
_ONE_AT_A_TIME = ConcurrencyLimitConfig(limit=1)
# A second run takes new files while the first is busy with a large one; a third would only queue.
_INBOX_LIMIT = ConcurrencyLimitConfig(
    limit=2, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
)
# Tells the schedule of a recipe or an inbox from those that people add in the UI.
_SCHEDULE_SLUG = "onnxmill"


def deployments(store: str, configs: Path | None = None) -> list[RunnerDeployment]:
    """One per file in `configs`, or else per shipped recipe, and those for batches."""
    found, mistakes = [], []
    for name, path in config_files(configs or SHIPPED).items():
        try:
            if "inbox" in read_keys(path):
                found.append(_inbox_deployment(path, store))
            else:
                # A shipped recipe goes by its name, which holds on any machine.
                found.append(_export_deployment(path, str(path) if configs else name, store))
        except BadInputError as mistake:
            mistakes.append(str(mistake))
    if mistakes:
        raise BadInputError("\n".join(mistakes))
    if not found:
        raise BadInputError(f"{configs} holds no .yaml files. Put a recipe or an inbox there.")
    flows = (generate, export_and_generate, evaluate)
    return found + [_deployment(flow, "batch", {"store": store}) for flow in flows]


def spare_users_work(served: Sequence[RunnerDeployment]) -> None:
    """Before deploying, which replaces by name: refuse to replace a deployment that is not ours,
    and carry over the schedules that people have added to ours."""
    with get_client(sync_client=True) as client:
        existing = []
        for deployment in served:
            with suppress(ObjectNotFound):
                existing.append((deployment, client.read_deployment_by_name(deployment.full_name)))
        if taken := [new.full_name for new, old in existing if not _runs_our_flow(old)]:
            raise BadInputError(
                f"Prefect's server has a deployment of another program named {', '.join(taken)}. "
                "Rename or delete it there, rename the recipe, or use another server."
            )
        for new, old in existing:
            ours = list(new.schedules or ())
            added = [each for each in old.schedules if not _is_from_a_file(each, ours)]
            new.schedules = [*ours, *map(_copy_of, added)]
            for each in old.schedules:
                # Prefect leaves a schedule that has a slug, even if the update omits it.
                if each.slug == _SCHEDULE_SLUG and not ours:
                    client.delete_deployment_schedule(old.id, each.id)


def deploy_to_pool(served: Sequence[RunnerDeployment], pool: str, env: dict[str, str]) -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:
            raise BadInputError(
                f"There is no work pool named {pool!r}. "
                f"Make one: prefect work-pool create --type process {shlex.quote(pool)}"
            ) from None
    for deployment in served:
        deployment.work_pool_name = pool
        deployment.job_variables = {"env": env}
        deployment.paused = False
        deployment.apply()


def prepare_pool(store: str = "") -> dict[str, str]:
    """The build step of `prefect.yaml`: insists on a store, and installs the automations."""
    store = require_store(store)
    _install_automations_once()
    return {"store": store}


def require_store(store: str | None) -> str:
    if not store or not is_lasting(store):
        raise BadInputError(
            "A work pool needs an explicit store, because a worker's own disk may vanish. Set "
            "ONNXMILL_STORE to s3://bucket/prefix, or to an absolute path that all workers share."
        )
    return store


def _runs_our_flow(deployment: DeploymentResponse) -> bool:
    return (deployment.entrypoint or "").startswith("onnxmill.")


def _is_from_a_file(stored: DeploymentSchedule, ours: Sequence[Any]) -> bool:
    """Release 0.2 gave its schedules no slug, so those are known by their timing."""
    if stored.slug or stored.parameters:
        return stored.slug == _SCHEDULE_SLUG
    timing = {"cron", "interval"}
    return any(
        stored.schedule.model_dump(include=timing) == each.schedule.model_dump(include=timing)
        for each in ours
    )


def _copy_of(stored: DeploymentSchedule) -> DeploymentScheduleCreate:
    fields = {"schedule", "active", "max_scheduled_runs", "parameters", "slug"}
    return DeploymentScheduleCreate(**{name: getattr(stored, name) for name in fields})


@functools.cache
def _install_automations_once() -> None:
    automations.install(os.environ.get("ONNXMILL_WEBHOOK"))


def _export_deployment(path: Path, source: str, store: str) -> RunnerDeployment:
    recipe = load_recipe(path)
    description = recipe.description or f"Export {recipe.source} as {recipe.name}:{recipe.tag}."
    parameters = {"source": source, "store": store}
    schedules = _schedules(path, recipe.schedule)
    return _deployment(
        export, default_name(path.stem), parameters, schedules, description=description
    )


def _inbox_deployment(path: Path, store: str) -> RunnerDeployment:
    config = InboxConfig.load(path)
    parameters = config.parameters()
    parameters["store"] = parameters.get("store") or store
    return _deployment(
        inbox, config.name, parameters, _schedules(path, config.schedule), _INBOX_LIMIT
    )


def _deployment(
    flow: Flow[..., Any],
    name: str,
    parameters: dict[str, Any],
    schedules: Sequence[PrefectSchedule] = (),
    limit: ConcurrencyLimitConfig = _ONE_AT_A_TIME,
    description: str | None = None,
) -> RunnerDeployment:
    return RunnerDeployment.from_flow(
        flow,
        name=name,
        parameters=parameters,
        schedules=list(schedules),
        description=description or (flow.description or "").partition("\n")[0],
        concurrency_limit=limit,
        tags=[automations.TAG],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _schedules(path: Path, schedule: Schedule | None) -> list[PrefectSchedule]:
    if schedule is None:
        return []
    interval = timedelta(seconds=schedule.interval) if schedule.interval else None
    try:
        return [
            PrefectSchedule(
                cron=schedule.cron,
                interval=interval,
                timezone=schedule.timezone,
                slug=_SCHEDULE_SLUG,
            )
        ]
    except ValueError:
        raise BadInputError(
            f"{path}: `schedule.cron` cannot be {schedule.cron!r}. Give minute, hour, day, month "
            'and weekday, such as "0 3 * * *" for 03:00 every day.'
        ) from None
