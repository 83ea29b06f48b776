"""Deploying again leaves alone what people have made or edited on Prefect's server."""

from datetime import timedelta

import pytest
from prefect.blocks.webhook import Webhook

from onnxmill.errors import BadInputError
from onnxmill.flows import automations
from onnxmill.flows.deployments import deployments, spare_users_work
from tests.flows.helpers import Api, write_recipe


@pytest.fixture
def api(prefect_api):
    """Other tests share the server, so what a test leaves there is removed."""
    api = Api(prefect_api)

    def clear():
        for kind in ("automations", "deployments"):
            for each in api.post(f"{kind}/filter"):
                api.request("DELETE", f"{kind}/{each['id']}")

    clear()
    yield api
    clear()


def deploy(folder, **keys):
    write_recipe(folder / "bot.yaml", "team/bot", **keys)
    served = deployments("/store", folder)
    spare_users_work(served)
    for deployment in served:
        deployment.apply()


def add_schedule(api, name, cron, **keys):
    path = f"deployments/{api.deployment(name)['id']}/schedules"
    api.request("POST", path, [{"schedule": {"cron": cron}, **keys}])


def crons(api, name):
    return sorted(each["schedule"]["cron"] for each in api.deployment(name)["schedules"])


def test_another_programs_deployment_is_not_replaced(api, tmp_path):
    flow = api.post("flows/", name="generate")["id"]
    theirs = api.post("deployments/", flow_id=flow, name="batch", entrypoint="reports.py:generate")
    with pytest.raises(BadInputError, match="another program named generate/batch"):
        deploy(tmp_path)
    assert [each["entrypoint"] for each in api.post("deployments/filter")] == [theirs["entrypoint"]]


@pytest.mark.parametrize("slug", [None, "mine"])
def test_only_the_schedule_from_the_file_is_replaced(api, tmp_path, slug):
    deploy(tmp_path)
    nightly = {"input": "/in", "model": "bot", "output": "/out"}
    add_schedule(api, "generate/batch", "0 1 29 2 *", parameters=nightly, active=False, slug=slug)
    add_schedule(api, "export/bot", "0 2 29 2 *", slug=slug)
    for cron in ("0 3 29 2 *", "0 4 29 2 *"):
        deploy(tmp_path, schedule={"cron": cron})
        assert crons(api, "export/bot") == ["0 2 29 2 *", cron]
    deploy(tmp_path)
    assert crons(api, "export/bot") == ["0 2 29 2 *"]
    [kept] = api.deployment("generate/batch")["schedules"]
    assert (kept["parameters"], kept["active"]) == (nightly, False)


def test_a_schedule_that_an_earlier_release_made_is_not_doubled(api, tmp_path):
    deploy(tmp_path)
    add_schedule(api, "export/bot", "0 3 29 2 *")
    deploy(tmp_path, schedule={"cron": "0 3 29 2 *"})
    assert crons(api, "export/bot") == ["0 3 29 2 *"]


def test_an_automation_is_updated_until_somebody_edits_it(api, caplog):
    automations.watch_heartbeats(timedelta(minutes=3))
    automations.install(None)
    [ours] = api.post("automations/filter")
    assert ours["trigger"]["within"] == automations.SILENCE.total_seconds()

    edited = {key: ours[key] for key in ("name", "description", "trigger", "actions")}
    edited["trigger"]["within"] = 600
    api.request("PUT", f"automations/{ours['id']}", edited)
    automations.install(None)
    assert [each["trigger"]["within"] for each in api.post("automations/filter")] == [600]
    assert "stays as it is" in caplog.text


def test_headers_added_to_the_webhook_stay_with_its_url(api, webhook):
    token = {"Authorization": "Bearer token"}
    Webhook(url=webhook.url, headers=token).save("onnxmill-alerts", overwrite=True)
    automations.install(webhook.url)
    assert Webhook.load("onnxmill-alerts").headers.get_secret_value() == token
    automations.install(f"{webhook.url}/other")
    assert "Authorization" not in Webhook.load("onnxmill-alerts").headers.get_secret_value()
