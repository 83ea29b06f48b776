"""`prefect.yaml` and `up --pool`, with a real worker."""

import os
import subprocess
from datetime import timedelta

import httpx
import pytest
import yaml

from onnxmill.flows import automations
from onnxmill.flows.deployments import deployments
from onnxmill.store.registry import Registry
from tests.flows.helpers import (
    PREFECT,
    REPOSITORY,
    Api,
    StallingModel,
    background,
    kill_with_children,
    write_recipe,
)
from tests.support.prefect_server import run_cli, run_json, wait_until

DEPLOY = [*PREFECT, "--no-prompt", "deploy", "--prefect-file", REPOSITORY / "prefect.yaml"]
EXPORT = "export/smollm2-135m"


@pytest.fixture(scope="module")
def api(prefect_api):
    create = [*PREFECT, "--no-prompt", "work-pool", "create", "--type", "process", "onnxmill"]
    subprocess.run(create, check=True)
    return Api(prefect_api)


def deploy(tmp_path, store, *which, webhook=""):
    env = os.environ | {"ONNXMILL_STORE": store, "ONNXMILL_WEBHOOK": webhook}
    return subprocess.run([*DEPLOY, *which], env=env, cwd=tmp_path, capture_output=True, text=True)


def worker(log):
    command = [*PREFECT, "worker", "start", "--pool", "onnxmill", "--install-policy", "never"]
    return background(command, log, env=os.environ | {"PREFECT_WORKER_QUERY_SECONDS": "1"})


def test_prefect_yaml_lists_what_up_serves():
    listed = yaml.safe_load((REPOSITORY / "prefect.yaml").read_text())["deployments"]
    assert [
        (d["entrypoint"], d["name"], d["parameters"], d["concurrency_limit"], d["tags"], [])
        for d in listed
    ] == [
        (d.entrypoint, d.name, d.parameters, d.concurrency_limit, d.tags, d.schedules)
        for d in deployments("{{ prepared.store }}")
    ]


def test_a_pool_needs_an_explicit_store(api, tmp_path):
    done = deploy(tmp_path, "", "--name", "smollm2-135m")
    assert done.returncode != 0
    assert "needs an explicit store" in " ".join((done.stdout + done.stderr).split())
    done = run_cli("up", "--pool", "onnxmill", "--store", "relative", expect=2)
    assert "needs an explicit store" in done.stderr


def test_up_deploys_a_teams_recipes_to_a_pool(api, tmp_path):
    recipe = write_recipe(tmp_path / "bot.yaml", "team/bot")
    options = ["--pool", "onnxmill", "--configs", tmp_path, "--store", tmp_path / "store"]
    assert "export/bot" in run_json("up", *options)["deployments"]
    deployment = api.deployment("export/bot")
    assert (deployment["work_pool_name"], deployment["parameters"]["source"]) == (
        "onnxmill",
        recipe,
    )


def test_installing_the_automations_again_changes_only_what_differs(api, webhook):
    def installed():
        return {each["name"]: each for each in api.post("automations/filter")}

    automations.install(webhook.url)
    first = installed()
    automations.install(webhook.url)
    assert installed() == first

    alert = first["onnxmill: alert on failure"]["id"]
    httpx.patch(f"{api.url}/automations/{alert}", json={"enabled": False}).raise_for_status()
    automations.install(webhook.url)
    assert [each["enabled"] for each in installed().values()] == [True, True]


def test_a_killed_workers_run_crashes_and_the_next_resumes(api, webhook, tmp_path):
    store = str(tmp_path / "store")
    done = deploy(tmp_path, store, "--all", webhook=webhook.url)
    assert done.returncode == 0, done.stdout + done.stderr
    triggers = {each["name"]: each["trigger"] for each in api.post("automations/filter")}
    assert triggers["onnxmill: crash silent runs"]["within"] + 30 < 300
    # The shortest wait that is still longer than the 30 seconds between heartbeats.
    automations.watch_heartbeats(timedelta(seconds=50))
    model = StallingModel(tmp_path)
    recipe = write_recipe(tmp_path / "bot.yaml", model.folder, trust_remote_code=True)

    killed = api.start(EXPORT, source=recipe)
    with worker(tmp_path / "first.log") as first:
        model.stalled_process()
        kill_with_children(first)
    model.release()
    with worker(tmp_path / "second.log"):
        resumed = api.start(EXPORT, source=recipe)
        vanishing = api.start("generate/batch", input="/in", model="bot", output="answers")
        assert "`output` must be s3://" in api.final_state(vanishing)["message"]

        crash = api.final_state(killed)
        assert (crash["name"], crash["message"].startswith("No heartbeat")) == ("Crashed", True)
        alerts = wait_until(
            lambda: [alert for alert in webhook.received if alert["run_id"] == killed], "the alert"
        )
        assert [alert["reason"] for alert in alerts] == [crash["message"]]
        assert api.final_state(resumed)["type"] == "COMPLETED"
        # The deployment has one slot, which the dead run held until then.
        assert api.get(f"flow_runs/{resumed}")["start_time"] > crash["timestamp"]
        assert "quantize" not in api.stages(resumed, last="tag")
    assert list(Registry(store).tags("bot")) == ["latest"]
