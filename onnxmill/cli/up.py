"""`onnxmill up`"""

import os
import shlex
import shutil
import sysconfig
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_data_path
from typer import Option

from onnxmill.cli.output import JsonOption, StoreOption, print_note, print_result
from onnxmill.errors import BadInputError
from onnxmill.pipeline.server import (
    HEARTBEAT,
    configured_api_url,
    local_server,
    prefect_settings,
    require_reachable,
)
from onnxmill.store.probe import storage_fault
from onnxmill.system.paths import default_store

_SECONDS_BETWEEN_POLLS = 2
# Each one doubles the wait for a server that is away: Prefect's 5 last a minute, 8 last eight.
_RETRIES = "PREFECT_CLIENT_MAX_RETRIES"
# Without these, `prefect deployment run --watch` shows none of a run's logs.
_STREAMED_LOGS = {
    "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
    "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
}


def up(
    configs: Annotated[
        Path | None,
        Option(
            help="A folder of recipes and inboxes, to serve in place of the shipped recipes.",
            envvar="ONNXMILL_CONFIGS",
        ),
    ] = None,
    store: StoreOption = None,
    webhook: Annotated[
        str | None,
        Option(help="A URL to tell of refusals, failures and crashes.", envvar="ONNXMILL_WEBHOOK"),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The server's port, on loopback.")] = 4200,
    pool: Annotated[
        str | None, Option(help="Deploy to this work pool and exit; its workers do the runs.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Serve the export, generate, evaluate and inbox deployments until stopped.

    It starts a Prefect server with its UI, unless PREFECT_API_URL names one.
    """
    url = configured_api_url()
    if pool and not url:
        raise BadInputError("--pool needs PREFECT_API_URL: the server that the workers use.")
    run_environment = dict(HEARTBEAT)
    if url:
        run_environment[_RETRIES] = os.environ.get(_RETRIES, "8")
    if configs:
        run_environment["ONNXMILL_CONFIGS"] = str(configs.expanduser().absolute())

    from onnxmill.flows import automations
    from onnxmill.flows.deployments import (
        deploy_to_pool,
        deployments,
        require_store,
        spare_users_work,
    )

    store = require_store(store) if pool else _absolute(store or default_store())
    served = deployments(store, configs)
    if webhook:
        automations.check_webhook(webhook)
    _warn_of_storage([deployment.parameters for deployment in served])

    with ExitStack() as stack:
        if not url:
            print_note("Starting Prefect's server. The first start takes longest.")
            stack.enter_context(prefect_settings(_STREAMED_LOGS))
            url = stack.enter_context(local_server(_server_home(), port=port))
            # Its first answer comes once it has brought its database up to date.
            stack.enter_context(prefect_settings({"PREFECT_API_REQUEST_TIMEOUT": "600"}))
        stack.enter_context(prefect_settings(run_environment | {"PREFECT_API_URL": url}))

        import asyncio

        from prefect.runner import Runner

        require_reachable(url)
        spare_users_work(served)
        automations.install(webhook)
        names = [deployment.full_name for deployment in served]
        result = {"api_url": url, "store": store, "deployments": names}
        if pool:
            deploy_to_pool(served, pool, run_environment)
            print_result(result, f"Deployed to the pool {pool}:\n  " + "\n  ".join(names), as_json)
            return

        runner = Runner(name="onnxmill", query_seconds=_SECONDS_BETWEEN_POLLS)
        for deployment in served:
            runner.add_deployment(deployment)
        print_result(result, _instructions(url, store, names), as_json)
        with suppress(KeyboardInterrupt):
            asyncio.run(runner.start())


def _warn_of_storage(parameters: list[dict[str, Any]]) -> None:
    """Only a warning: storage may come back, and a pool's workers have their own credentials."""
    places = {given.get(name) for given in parameters for name in ("store", "inbox", "outbox")}
    with ThreadPoolExecutor(8) as pool:
        faults = list(pool.map(storage_fault, sorted(filter(None, places))))
    for fault in dict.fromkeys(filter(None, faults)):
        print_note(f"Warning: Runs cannot do their work until this is mended. {fault}")


def _instructions(url: str, store: str, names: list[str]) -> str:
    from prefect.settings import get_current_settings

    scripts = sysconfig.get_path("scripts")
    ours_is_on_path = shutil.which("prefect") == str(Path(scripts) / "prefect")
    shown = "export/smollm2-135m" if "export/smollm2-135m" in names else names[0]
    model = shown.partition("/")[2] if shown.startswith("export/") else "NAME"
    example = Path("examples/prompts.jsonl")
    prompts = (example if example.is_file() else Path("prompts.jsonl")).absolute()
    batch = {"input": prompts, "model": model, "output": Path("answers").absolute()}
    commands = [
        *([] if ours_is_on_path else [f'export PATH={shlex.quote(scripts)}:"$PATH"']),
        f"export PREFECT_API_URL={shlex.quote(url)}",
        f"export ONNXMILL_STORE={shlex.quote(store)}",
        "export PREFECT_CLI_WRAP_LINES=false",  # or it breaks a report's path in two
        f"prefect deployment run {shlex.quote(shown)} --watch",
        "prefect deployment run generate/batch --watch"
        + "".join(f" -p {shlex.quote(f'{key}={value}')}" for key, value in batch.items()),
    ]
    return "\n".join(
        [
            textwrap.fill(f"Serving {', '.join(names)}.", 100, break_on_hyphens=False),
            f"The UI is at {get_current_settings().ui_url}. In a second terminal:\n",
            *(f"  {command}" for command in commands),
            "\nCtrl-C stops serving, and pauses the schedules until the next `onnxmill up`.",
        ]
    )


def _server_home() -> Path:
    chosen = os.environ.get("PREFECT_HOME")
    return (
        Path(chosen).expanduser().absolute() if chosen else user_data_path("onnxmill") / "prefect"
    )


def _absolute(store: str) -> str:
    return store if "://" in store else str(Path(store).expanduser().absolute())
