"""`prefect.yaml` and `up --pool`, with a real worker."""

import json
import os
import shutil
import subprocess
from datetime import timedelta
from types import SimpleNamespace

import pytest
import yaml

from onnxmill.flows import automations
from onnxmill.flows.deployments import deployments
from onnxmill.store.registry import Registry
from tests.flows.helpers import (
    REPOSITORY,
    Api,
    StallingModel,
    background,
    kill_with_children,
    write_recipe,
)
from tests.support.manual import OUR_PATH, blocks_left_to
from tests.support.prefect_server import run_cli, wait_until

EXPORT = "export/smollm2-135m"


def manuals_steps(api_url, store, configs="."):
    [block] = blocks_left_to(__file__, "operations.md")
    ours = {"http://prefect.internal:4200/api": api_url, "s3://team-models/registry": store}
    create, deploy, up, worker = block.using(ours | {"/srv/recipes": configs}).steps()
    return SimpleNamespace(create=create, deploy=deploy, up=up, worker=worker)


@pytest.fixture(scope="module")
def api(prefect_api, tmp_path_factory):
    manuals_steps(prefect_api, "").create.run(tmp_path_factory.mktemp("pool"))
    return Api(prefect_api)


def worker(steps, log):
    env = os.environ | OUR_PATH | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    return background(steps.worker.plus("--install-policy never").command, log, env=env)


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
    shutil.copy(REPOSITORY / "prefect.yaml", tmp_path)
    deploy = manuals_steps(api.url, "").deploy.using({"--all": "--name smollm2-135m"})
    env = os.environ | OUR_PATH | {"ONNXMILL_WEBHOOK": ""}
    done = subprocess.run(deploy.command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "needs an explicit store" in " ".join((done.stdout + done.stderr).split())
    done = run_cli("up", "--pool", "onnxmill", "--store", "relative", expect=2)
    assert "needs an explicit store" in done.stderr


def test_up_deploys_a_teams_recipes_to_a_pool(api, tmp_path):
    recipe = write_recipe(tmp_path / "bot.yaml", "team/bot")
    up = manuals_steps(api.url, tmp_path / "store", configs=tmp_path).up
    assert "export/bot" in json.loads(up.plus("--json").run(tmp_path).stdout)["deployments"]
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
    api.request("PATCH", f"automations/{alert}", {"enabled": False})
    automations.install(webhook.url)
    assert [each["enabled"] for each in installed().values()] == [True, True]


def test_a_killed_workers_run_crashes_and_the_next_resumes(api, webhook, tmp_path):
    store = str(tmp_path / "store")
    steps = manuals_steps(api.url, store)
    shutil.copy(REPOSITORY / "prefect.yaml", tmp_path)
    steps.deploy.run(tmp_path, {"ONNXMILL_WEBHOOK": webhook.url})
    triggers = {each["name"]: each["trigger"] for each in api.post("automations/filter")}
    assert triggers["onnxmill: crash silent runs"]["within"] + 30 < 300
    # The shortest wait that is still longer than the 30 seconds between heartbeats.
    automations.watch_heartbeats(timedelta(seconds=50))
    model = StallingModel(tmp_path)
    recipe = write_recipe(tmp_path / "bot.yaml", model.folder, trust_remote_code=True)

    killed = api.start(EXPORT, source=recipe)
    with worker(steps, tmp_path / "first.log") as first:
        model.stalled_process()
        kill_with_children(first)
    model.release()
    with worker(steps, tmp_path / "second.log"):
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
