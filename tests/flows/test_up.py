"""`onnxmill up --configs`, with its own server, a bucket and a webhook on loopback."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnxmill.errors import BadInputError
from onnxmill.flows.deployments import deployments
from onnxmill.pipeline.server import QUICK_START
from onnxmill.store.registry import Registry
from tests.flows.helpers import PREFECT, Api, StallingModel, background, is_gone, write_recipe
from tests.support.manual import blocks_left_to
from tests.support.models import tiny_model
from tests.support.prefect_server import ONNXMILL, run_cli, wait_until

SERVE, SECOND_TERMINAL = blocks_left_to(__file__, "operations.md")
# Not due during the test, and yet within the 100 days for which Prefect schedules runs.
MONTHLY = {"cron": f"0 3 {(date.today().day + 13) % 28 + 1} * *", "timezone": "Europe/Paris"}


@pytest.fixture(scope="module")
def team(tmp_path_factory, s3_server, webhook):
    folder = tmp_path_factory.mktemp("team")
    configs, store, log = folder / "configs", str(folder / "store"), folder / "up.log"
    s3_server.client().create_bucket(Bucket="fine-tunes")
    write_recipe(configs / "bot.yaml", "s3://fine-tunes/bot", schedule=MONTHLY)
    strict = {"precision": "int8", "gate": {"max_kl": 1e-9}}
    write_recipe(configs / "strict.yaml", tiny_model(folder / "model"), **strict)
    stalling = StallingModel(folder / "stalling")
    write_recipe(configs / "stalling.yaml", stalling.folder, trust_remote_code=True)
    (folder / "in").mkdir()
    (folder / "in/questions.txt").write_text("One?\nTwo?\n")
    (configs / "mail.yaml").write_text(
        f"inbox: {folder}/in\noutbox: {folder}/out\nmodel: bot\ndefaults: {{max_tokens: 4}}\n"
        "schedule: {cron: '0 4 29 2 *'}"
    )

    def upload_weights(seed):
        for file in tiny_model(folder / f"weights-{seed}", seed=seed).iterdir():
            s3_server.client().upload_file(str(file), "fine-tunes", f"bot/{file.name}")

    upload_weights(0)
    stand_ins = {"recipes/": configs, "s3://team-models/registry": store}
    # By its path, as where the environment is not activated: `up` must then say where `prefect` is.
    stand_ins["onnxmill up"] = f"{shlex.join(ONNXMILL)} up"
    [serve] = SERVE.using(stand_ins | {"https://hooks.example.com/T0": webhook.url}).steps()
    env = os.environ | QUICK_START | s3_server.environment
    env |= {"PREFECT_API_URL": "", "PREFECT_HOME": str(folder / "prefect")}
    with background(serve.plus("--port 0").command, log, env=env, cwd=folder) as up:
        wait_until(lambda: "Ctrl-C" in log.read_text() or up.poll() is not None, "`up`")
        assert up.poll() is None, log.read_text()
        lines = re.findall(r"^  (\S.*)", log.read_text(), re.MULTILINE)
        api = Api(re.search(r"PREFECT_API_URL=(\S+)", log.read_text())[1])
        yield SimpleNamespace(
            folder=folder,
            api=api,
            lines=lines,
            registry=Registry(store),
            stalling=stalling,
            upload_weights=upload_weights,
        )
        os.killpg(up.pid, signal.SIGINT)
        assert up.wait(600) == 0


@pytest.fixture(scope="module")
def published(team):
    """Does what `up` printed, in a shell that knows nothing else."""
    (team.folder / "prompts.jsonl").write_text('{"prompt": "Hello", "max_tokens": 4}\n')
    env = {"PATH": os.environ["PATH"], "HOME": str(team.folder), "DO_NOT_TRACK": "1"}
    command = ["sh", "-ec", "\n".join(team.lines)]
    team.said = subprocess.check_output(command, env=env, text=True, timeout=900)
    return team.registry.resolve("bot")


def test_the_printed_lines_export_and_generate(team, published):
    answer = json.loads((team.folder / "answers/results.jsonl").read_text())
    assert answer["response"]["status_code"] == 200
    assert published.provenance.source == "s3://fine-tunes/bot"
    assert f"Published: {published.ref}" in team.said
    assert team.registry.report_uri(published) in team.said
    ours = {"http://127.0.0.1:4200/api": team.api.url, "smollm2-135m": "bot", "/data": team.folder}
    assert set(SECOND_TERMINAL.using(ours).text.splitlines()) <= set(team.lines)


def test_parameters_are_taken_as_people_type_them(team, published):
    # As pydantic writes it. Prefect has a meaning of its own for `$ref`.
    schema = {"$defs": {"Flag": {"type": "boolean"}}, "type": "object", "required": ["ok"]}
    schema |= {"properties": {"ok": {"$ref": "#/$defs/Flag"}}, "additionalProperties": False}
    typed = {"input": team.folder / "in", "output": team.folder / "typed", "model": "bot"}
    typed |= {"stop": r"END\n", "response_format": json.dumps(schema), "logit_bias": '{"42": -100}'}
    typed |= {"memory": 10**9, "max_tokens": 4}
    command = [*PREFECT, "deployment", "run", "generate/batch", "--watch", "--watch-interval", "1"]
    command += [word for name, value in typed.items() for word in ("-p", f"{name}={value}")]
    env = {"HOME": str(team.folder), "DO_NOT_TRACK": "1", "PREFECT_API_URL": team.api.url}
    subprocess.run(command, env=env, check=True, timeout=900)
    settings = json.loads((team.folder / "typed/job.json").read_text())["settings"]
    assert settings["stop"] == ["END\n"] and json.loads(settings["logit_bias"]) == {"42": -100}
    assert json.loads(settings["response_format"]) == schema


def test_up_warns_of_a_missing_bucket_and_refuses_a_typo_before_it_serves(tmp_path, s3_server):
    env = s3_server.environment | {"PREFECT_API_URL": "", "PREFECT_HOME": tmp_path / "prefect"}
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that it ends there
        command = ["up", "--store", "s3://no-such-bucket/x", "--port", taken.getsockname()[1]]
        said = run_cli(*command, env=env, expect=2).stderr
        assert re.search("Warning: Runs cannot .*no-such-bucket", said)
        (tmp_path / "a.yaml").write_text("sorce: team/a")
        said = run_cli(*command, "--configs", tmp_path, env=env, expect=2).stderr
        assert "Did you mean `source`" in said and "Starting" not in said


def test_the_ui_calls_this_server_on_any_port(team):
    assert Api(team.api.url.removesuffix("/api")).get("ui-settings")["api_url"] == team.api.url


def test_every_deployment_has_a_limit_and_a_described_form(team):
    served = team.api.post("deployments/filter")
    assert sorted(d["name"] for d in served) == [
        "batch",
        "batch",
        "batch",
        "bot",
        "mail",
        "stalling",
        "strict",
    ]
    for deployment in served:
        assert deployment["global_concurrency_limit"]["limit"] >= 1
        form = deployment["parameter_openapi_schema"]["properties"]
        assert "store" in form
        for name, field in form.items():
            assert field.get("description"), name
            assert field.keys() & {"type", "anyOf", "$ref", "allOf"}, name


def test_scheduled_runs_notice_overwritten_weights(team, published):
    api = team.api
    bot = api.deployment("export/bot")
    [schedule] = [entry["schedule"] for entry in bot["schedules"] if entry["active"]]
    assert schedule.items() >= MONTHLY.items()

    def next_scheduled_run():
        """Brings it forward, since we cannot wait for it."""
        where = {"deployment_id": {"any_": [bot["id"]]}, "state": {"type": {"any_": ["SCHEDULED"]}}}
        run = wait_until(lambda: api.post("flow_runs/filter", flow_runs=where), "the scheduler")[0]
        assert run["auto_scheduled"]
        now = {"type": "SCHEDULED", "state_details": {"scheduled_time": bot["created"]}}
        api.post(f"flow_runs/{run['id']}/set_state", state=now, force=True)
        assert api.final_state(run["id"])["type"] == "COMPLETED"
        return api.stages(run["id"], last="tag")

    assert next_scheduled_run() == ["inspect", "tag"]
    team.upload_weights(1)
    assert "validate" in next_scheduled_run()
    assert team.registry.resolve("bot").version != published.version


def test_the_chain_publishes_and_answers(team):
    recipe = write_recipe(team.folder / "new.yaml", team.folder / "model")
    job = {"input": str(team.folder / "in"), "output": str(team.folder / "chained")}
    run = team.api.start("export-and-generate/batch", source=recipe, max_tokens=4, **job)
    assert team.api.final_state(run)["type"] == "COMPLETED"
    answers = (team.folder / "chained/results.jsonl").read_text().splitlines()
    assert len(answers) == 2
    assert team.registry.resolve("new").version in (team.folder / "chained/job.json").read_text()


def test_an_evaluation_ends_with_its_scores(team, published):
    (rows := team.folder / "labelled.csv").write_text("prompt,truth\nHi,on\nHi,no\n")
    task = {"input": str(rows), "output": str(team.folder / "scores"), "expected": "truth"}
    state = team.api.final_state(
        team.api.start("evaluate/batch", model="bot", labels="on,no", **task)
    )
    assert state["type"] == "COMPLETED" and "50.0%" in state["message"]


def test_an_inbox_is_served(team, published):
    assert team.api.final_state(team.api.start("inbox/mail"))["type"] == "COMPLETED"
    [results] = (team.folder / "out").rglob("results.jsonl")
    assert len(results.read_text().splitlines()) == 2


def test_a_refusal_reaches_the_webhook_once(team, webhook):
    job = {"input": str(team.folder / "in"), "output": str(team.folder / "never")}
    run = team.api.start("export-and-generate/batch", source="strict", **job)
    state = team.api.final_state(run)
    assert state["name"] == "Refused"
    assert Path(state["message"].rpartition("Report: ")[2]).is_file()
    assert team.registry.versions("strict") == []

    hostile = team.api.start("export/strict", source='/no/such "<!channel>" {{ 7 * 7 }}\\')
    wait_until(lambda: any(alert["run_id"] == hostile for alert in webhook.received), "the alerts")
    refused, bad_input = webhook.received
    assert (refused["run_id"], refused["state"], refused["reason"]) == (
        run,
        "Refused",
        state["message"],
    )
    assert bad_input["reason"] == team.api.state(hostile)["message"]
    assert "&lt;!channel&gt;" in bad_input["text"]


def test_cancelling_stops_the_runs_children(team):
    run = team.api.start("export/stalling")
    child = team.stalling.stalled_process()
    team.api.post(f"flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    assert team.api.final_state(run)["type"] == "CANCELLED"
    wait_until(lambda: is_gone(child), "the gate's child to end")
    assert team.registry.versions("stalling") == []


def test_all_mistakes_in_a_folder_are_reported_together(tmp_path):
    (tmp_path / "a.yaml").write_text("source: team/a\nprecison: int8")
    (tmp_path / "b.yaml").write_text("source: team/b\nschedule: {cron: nightly}")
    with pytest.raises(BadInputError) as refusal:
        deployments("/store", tmp_path)
    first, second = str(refusal.value).splitlines()
    assert first == f"{tmp_path}/a.yaml: unknown key `precison`. Did you mean `precision`?"
    assert second.startswith(f"{tmp_path}/b.yaml: `schedule.cron` cannot be 'nightly'")
