"""The export flow with the real builder, gate and registry."""

import json
import pickle
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest

from onnxmill.batch.folder import JobConflictError, JobFolder
from onnxmill.config.recipe import resolve_recipe
from onnxmill.errors import BadInputError, GateRefusalError, OnnxmillError, UnsupportedModelError
from onnxmill.exporting import plan as exporting_plan
from onnxmill.exporting import stages
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native import steps
from onnxmill.flows.export import export
from onnxmill.flows.export_and_generate import export_and_generate
from onnxmill.gate import validation
from onnxmill.source.stored import StoredSource
from onnxmill.store import registry
from onnxmill.store.registry import Registry
from onnxmill.system.resources import parse_size
from tests.flows.helpers import Api, write_recipe
from tests.flows.test_outage import run_with_a_slot
from tests.support.jobs import lines_of, write_rows
from tests.support.models import tiny_model
from tests.support.prefect_server import run_cli, run_json
from tests.support.remote_model import tiny_remote_model

pytestmark = pytest.mark.usefixtures("prefect_api")


class Team:
    """A model's folder, its recipe and a store."""

    def __init__(self, folder):
        self.folder, self.model, self.store = folder, folder / "model", str(folder / "store")
        self.work = folder / "work"
        self.registry = Registry(self.store)

    def recipe(self, **keys):
        return write_recipe(self.folder / "bot.yaml", "./model", **keys)

    def export(self, keys=None, **parameters):
        recipe = self.recipe(**keys or {})
        return export(recipe, store=self.store, work_dir=str(self.work), **parameters)

    def plan(self, force=False, **keys):
        job = stages.ExportRun(
            resolve_recipe(self.recipe(**keys)), self.store, self.folder / "scratch"
        )
        return stages.inspect(job, force).plan


@pytest.fixture(scope="module")
def first(tmp_path_factory, prefect_api):
    team = Team(tmp_path_factory.mktemp("first"))
    tiny_model(team.model)
    return team, team.export(return_state=True)


@pytest.fixture
def team(first, tmp_path):
    """A copy of a team whose model is published."""
    return Team(shutil.copytree(first[0].folder, tmp_path / "team"))


@pytest.fixture
def forbid(monkeypatch):
    def patch(owner, name):
        def called(*args, **kwargs):
            raise AssertionError(f"{name} was called")

        monkeypatch.setattr(owner, name, called)

    return patch


def test_the_stages_run_in_order_and_publish(first, prefect_api):
    team, state = first
    result = state.result()
    ran = Api(prefect_api).stages(str(state.state_details.flow_run_id), last="tag")
    assert " ".join(ran) == "inspect download patch export quantize validate publish tag"
    manifest = team.registry.resolve("bot")
    assert (result.ref, result.work) == (manifest.ref, "build")
    assert result.parity.mean_kl == manifest.validation.figures["mean_kl"] < 1e-5
    stock, ours = (manifest.validation.kernels[path] for path in ("stock", "onnxmill"))
    assert stock == manifest.validation.figures != ours and ours["mean_kl"] < 1e-5
    assert manifest.validation.loosened
    assert "<title>bot at fp32: passed</title>" in Path(result.report).read_text()
    shown = Api(prefect_api).get("artifacts/parity-bot/latest")
    assert shown["data"] == Path(result.report).with_name("README.md").read_text()
    assert list(team.work.iterdir()) == []


def test_stages_hand_over_plain_data_and_patches_are_made_once(team, monkeypatch):
    calls = []

    def through_pickle(stage):
        def run(*given):
            calls.append(stage.__name__)
            # The one function that a stage gets is its progress bar.
            copies = [one if callable(one) else pickle.loads(pickle.dumps(one)) for one in given]
            return pickle.loads(pickle.dumps(stage(*copies)))

        return run

    names = [
        "inspect",
        "plan_patches",
        "download",
        "patch",
        "export",
        "quantize",
        "validate",
        "publish",
        "tag",
    ]
    for name in names:
        monkeypatch.setattr(stages, name, through_pickle(getattr(stages, name)))
    monkeypatch.setattr(
        validation, "run_isolated", lambda job, *args, **kwargs: job(*args, **kwargs)
    )
    result = team.export({"patches": [PATCH]})
    assert calls == names
    assert (
        b'"n": 1' in team.registry.published_code(team.registry.resolve(result.ref))["patches.diff"]
    )


def test_an_unchanged_rerun_does_no_work_and_says_why(team, forbid):
    forbid(StoredSource, "fetch_weights")
    result = team.export()
    assert result.work == "nothing"
    assert f"{result.ref} was made from revision {result.revision[:12]}" in result.reason


def test_a_deployments_run_tells_its_result_and_signs_the_tag(team, prefect_api):
    given = {"source": team.recipe(tag="nightly"), "store": team.store}
    state, manifest = run_with_a_slot(export, "signing", **given), team.registry.resolve("bot")
    kl = f"mean KL {manifest.validation.figures['mean_kl']:.2g}"
    for fact in (f"Up to date: {manifest.ref}", kl, team.registry.report_uri(manifest)):
        assert fact in state.message
    logs = Api(prefect_api).logs(state)
    assert logs.count(state.message) == sum("Finished in" in line for line in logs) == 1
    assert sum("passed a loosened gate" in line for line in logs) == 1
    run = team.registry.tags_of("bot").latest_move("nightly").who.run
    assert (run.id, run.deployment) == (str(state.state_details.flow_run_id), "export/signing")


def test_a_run_that_died_before_its_tag_is_completed(team):
    shutil.rmtree(Path(team.store, "models/bot/tags"))
    result = team.export()
    assert (result.work, team.registry.tags("bot")) == ("nothing", {"latest": result.version})


@pytest.mark.thorough
def test_a_chained_job_keeps_its_version_through_an_upgrade(team, monkeypatch):
    def chain(**keys):
        recipe, places = team.recipe(**keys), {"output": output, "store": team.store}
        return export_and_generate(recipe, prompts, max_tokens=2, limit=next(limits), **places)

    def with_new_bytes(folder):
        (folder / "release.txt").write_text(str(next(limits)))
        return files_of(folder)

    prompts = write_rows(team.folder / "prompts.jsonl", [{"prompt": "One"}, {"prompt": "Two"}])
    output, limits, files_of = str(team.folder / "job"), count(1), registry.artifact_files
    chain()
    begun = team.registry.resolve("bot").version

    monkeypatch.setattr(exporting_plan, "library_versions", lambda *of: dict.fromkeys(of, "99"))
    monkeypatch.setattr(registry, "artifact_files", with_new_bytes)
    chain()
    assert team.registry.resolve("bot").version != begun
    assert JobFolder(output).job().model.version == begun
    assert len(lines_of(output)) == 2
    with pytest.raises(JobConflictError, match="the model"):
        chain(patches=[PATCH])


PATCH = {
    "name": "note",
    "edits": [{"file": "config.json", "text": '"model_type"', "new": '"n": 1, "model_type"'}],
}


@pytest.mark.parametrize(
    ("change", "work", "reason"),
    [
        ({"tag": "prod", "schedule": {"interval": 60}}, "nothing", "was made from"),
        ({"gate": {"max_kl": 0.1}}, "validate", "gate's settings"),
        ({"precision": "int8"}, "build", "precision is now int8, not fp32"),
        ({"patches": [PATCH]}, "build", "patches"),
        ({"force": True}, "build", "forced"),
    ],
)
def test_what_a_change_redoes(team, change, work, reason):
    plan = team.plan(**change)
    assert plan.work == work
    assert reason in plan.reason


def test_a_missing_object_is_built_again(team):
    Path(team.registry.uri(team.registry.resolve("bot")), "weights.data").unlink()
    plan = team.plan()
    assert (plan.work, plan.reason.endswith("lacks weights.data")) == ("build", True)


def test_new_limits_and_prompts_validate_without_building(team, forbid):
    forbid(native, "write_artifact")
    prompts = team.folder / "checks.txt"
    prompts.write_text("Where is my parcel?\nCancel my order.\n")
    gate = {"max_kl": 1e-6, "prompts": "checks.txt"}
    before = team.registry.resolve("bot")
    result = team.export({"gate": gate})
    assert (result.work, result.version) == ("validate", before.version)
    assert "limit 1e-06" in result.verdict
    assert team.plan(gate=gate).work == "nothing"
    prompts.write_text("Where is my invoice?\nCancel my order.\n")
    assert team.plan(gate=gate).work == "validate"


def test_a_refusal_then_a_looser_limit(team, forbid):
    before = team.registry.tags("bot")
    recipe = team.recipe(gate={"max_kl": 1e-9})
    options = ["--precision", "int8", "--store", team.store, "--work-dir", team.work]
    refusal = run_json("export", recipe, *options, expect=3)
    assert "<title>bot at int8: refused</title>" in Path(refusal["report"]).read_text()
    assert refusal["error"].endswith(f"Nothing was published. Report: {refusal['report']}")
    assert (team.registry.tags("bot"), len(team.registry.versions("bot"))) == (before, 1)

    forbid(native, "write_artifact")
    with pytest.raises(GateRefusalError, match="Nothing has changed since this verdict"):
        team.export({"gate": {"max_kl": 1e-9}}, precision="int8")
    result = team.export({"gate": {"max_kl": 1}}, precision="int8")
    assert team.registry.tags("bot") == before | {"int8": result.version}


DIE_AFTER_A_LAYER = """
import os, signal, sys
from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.cli.main import main

def save_and_die(self, *args, save=Checkpoints.save_streams, folder=sys.argv.pop()):
    save(self, *args)
    if self.folder.name == folder:
        os.kill(os.getpid(), signal.SIGKILL)

Checkpoints.save_streams = save_and_die
main()
"""


@pytest.mark.thorough
def test_max_size_is_refused_or_kept_and_a_killed_run_resumes(tmp_path):
    team = Team(tmp_path)
    tiny_model(team.model)
    keys = {"gate": {"max_kl": 10}, "calibration": {"tokens": 1}, "precision": "int4"}
    with pytest.raises(BadInputError, match="smallest possible") as refusal:
        team.export(keys, max_size="1kB")
    smallest = re.search(r"is (\S+MB)", str(refusal.value))[1]

    command = ["export", team.recipe(**keys), "--max-size", smallest]
    command += ["--store", team.store, "--work-dir", team.work]
    for folder in ("sensitivity", "checkpoints"):
        dying = [sys.executable, "-P", "-c", DIE_AFTER_A_LAYER, *command, folder]
        killed = subprocess.run(dying, capture_output=True, text=True)
        assert killed.returncode == -signal.SIGKILL
    assert "Resuming the measure of sensitivity after layer 1 of 2" in killed.stderr
    assert "Resuming calibration after layer 1 of 2" in run_cli(*command).stderr
    assert team.registry.resolve("bot").size <= parse_size(smallest)
    assert list(team.work.iterdir()) == []
    assert team.plan(**keys, max_size=smallest).work == "nothing"
    assert "max_size is now 1GB" in team.plan(**keys, max_size="1GB").reason


def test_prompts_are_read_once_so_that_the_work_matches_its_fingerprint(team, monkeypatch):
    prompts = team.folder / "own.txt"
    prompts.write_text("Where is my parcel?\nCancel my order.\nI moved.\n")
    monkeypatch.setattr(steps, "check_room", lambda *_: prompts.unlink(missing_ok=True))
    gate = {"prompts": "own.txt", "max_kl": 10}
    keys = {"precision": "int4", "gate": gate, "calibration": {"prompts": "own.txt", "tokens": 1}}
    assert team.export(keys).parity.prompts == 2
    assert not prompts.exists()


def test_an_unchanged_rerun_keeps_a_rollback(team):
    old = team.registry.resolve("bot")
    shutil.rmtree(team.model)
    tiny_model(team.model, seed=1)
    new = team.export()
    assert "revision is now" in new.reason
    assert team.registry.resolve("bot").version == new.version != old.version

    run_cli("models", "tag", old.ref, "latest", "--store", team.store)
    rerun = team.export()
    assert team.registry.resolve("bot").version == rerun.tagged_version == old.version
    assert f"was moved to {old.version} by hand" in rerun.text()


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(team, forbid):
    forbid(StoredSource, "fetch_weights")
    config = team.model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "mamba"}))
    with pytest.raises(UnsupportedModelError, match="--exporter optimum"):
        team.export()


def test_weights_that_change_while_they_are_read_publish_nothing(team, monkeypatch):
    write_artifact = native.write_artifact

    def write_while_training_goes_on(*args, **kwargs):
        write_artifact(*args, **kwargs)
        newer = tiny_model(team.folder / "newer", seed=1)
        shutil.copytree(newer, team.model, dirs_exist_ok=True)

    monkeypatch.setattr(native, "write_artifact", write_while_training_goes_on)
    with pytest.raises(OnnxmillError, match="changed"):
        team.export(precision="int8")
    assert len(team.registry.versions("bot")) == 1
    assert list(team.work.iterdir()) == []


def test_changed_remote_code_stops_an_unpinned_recipe(tmp_path):
    team = Team(tmp_path)
    tiny_remote_model(team.model)
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        team.export()
    result = team.export(trust_remote_code=True)
    assert re.search('class="removed">-.*flash', Path(result.report).read_text())
    assert b"flash" in team.registry.published_code(team.registry.resolve("bot"))["patches.diff"]

    with (team.model / "modeling_phi3_small.py").open("a") as code:
        code.write("UNREVIEWED = True\n")
    with pytest.raises(BadInputError, match=r"\+UNREVIEWED = True") as stop:
        team.export(trust_remote_code=True, force=True)
    revision = str(stop.value).partition("--revision ")[2].partition(",")[0]
    assert team.plan(trust_remote_code=True, revision=revision).work == "build"


@pytest.mark.compat
def test_the_optimum_route_publishes_or_names_its_extra(team):
    if find_spec("optimum") is None:
        with pytest.raises(BadInputError, match=r"\[optimum\]"):
            team.export(exporter="optimum")
    else:
        result = team.export(exporter="optimum")
        assert team.registry.resolve("bot:optimum-fp32").version == result.version
        assert team.registry.resolve("bot").exporter == "native"
