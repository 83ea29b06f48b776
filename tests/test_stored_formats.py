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

FIXTURES = Path(__file__).with_name("fixtures")
TOKENS = list(range(3, 19))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")


@pytest.mark.parametrize("tag", ["latest", "int4"])
def test_an_artifact_gives_the_logits_that_it_gave(stored, tmp_path, tag):
    run_cli("pull", f"tiny:{tag}", tmp_path / "pulled", "--store", stored / "store")
    expected = [np.load(stored / "logits.npz")[tag]]
    # Another CPU may round some activations to the neighbouring code.
    assert mean_kl(expected, [onnxmill.load(tmp_path / "pulled").logits(TOKENS)]) < 0.005
    assert mean_kl(expected, padded_logits(tmp_path / "pulled", [TOKENS], "left")) < 0.005


def test_an_artifact_with_an_int8_cache_prefills_and_decodes_as_it_did():
    model = onnxmill.load(FIXTURES / "format-2/artifact")
    expected, decoded = np.load(FIXTURES / "format-2/logits.npz"), []
    assert mean_kl([expected["prefilled"]], [model.logits(TOKENS)]) < 0.005

    # A near tie might fall the other way on another CPU.
    forced = {"logit_bias": {str(expected["answer"][0]): 100}}
    request = onnxmill.parse_request({"prompt": TOKENS, "max_tokens": 2, "temperature": 0} | forced)
    list(model.run([(0, request)], observe=lambda key, at, logits: decoded.append(logits.copy())))
    assert mean_kl([expected["decoded"][:2]], [np.array(decoded)]) < 0.005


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
