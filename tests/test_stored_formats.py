"""What earlier releases stored still opens. The fixtures are never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import onnxmill
from onnxmill.batch.status import job_status
from onnxmill.errors import BadInputError
from onnxmill.parity.report import PARITY_JSON, Report
from onnxmill.recipe import load_recipe
from onnxmill.store.registry import Registry
from tests.export.running import mean_kl, padded_logits
from tests.support.jobs import lines_of, order_for, outcomes, run_job
from tests.support.prefect_server import run_cli

TOKENS = list(range(3, 19))


@pytest.fixture(params=sorted((Path(__file__).parent / "fixtures").iterdir()), ids=lambda p: p.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("tag", ["latest", "int4"])
def test_an_artifact_gives_the_logits_that_it_gave(stored, tmp_path, tag):
    run_cli("pull", f"tiny:{tag}", tmp_path / "pulled", "--store", stored / "store")
    expected = [np.load(stored / "logits.npz")[tag]]
    # Another CPU may round some activations to the neighbouring code.
    assert mean_kl(expected, [onnxmill.load(tmp_path / "pulled").logits(TOKENS)]) < 0.005
    assert mean_kl(expected, padded_logits(tmp_path / "pulled", [TOKENS], "left")) < 0.005


def test_reports_open(stored):
    registry = Registry(str(stored / "store"))
    manifest = registry.latest_published("tiny")
    assert Report.parse(registry.read_report(manifest, PARITY_JSON)).passed
    assert registry.tags("tiny")["int4"] == manifest.version


def test_a_recipe_opens_and_a_newer_one_asks_for_an_upgrade(stored):
    recipe = stored / "tiny.yaml"
    assert load_recipe(recipe).schedule.timezone == "Europe/Paris"
    recipe.write_text("format_version: 99\nsource: a/b")
    with pytest.raises(BadInputError, match="Upgrade onnxmill"):
        load_recipe(recipe)


def test_a_finished_job_stays_as_it_is_and_an_interrupted_one_resumes(stored):
    def run(name):
        store = str(stored / "store")
        return run_job(order_for(stored / "prompts.jsonl", "tiny", stored / name, store=store))

    before = lines_of(str(stored / "finished"))
    assert run("finished").answered == 7
    assert lines_of(str(stored / "finished")) == before

    assert job_status(str(stored / "interrupted")).done == 5
    assert run("interrupted").answered == 7
    finished, resumed = (outcomes(str(stored / name)) for name in ("finished", "interrupted"))
    assert resumed[:4] == finished[:4]
    assert [id for id, _ in resumed] == [id for id, _ in finished]
