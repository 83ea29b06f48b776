"""What earlier releases stored still opens. The fixtures are never written again."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import onnxmill
from onnxmill.batch import plan
from onnxmill.batch.job import JobIdentity
from onnxmill.batch.status import job_status
from onnxmill.config.recipe import load_recipe
from onnxmill.errors import BadInputError
from onnxmill.gate.report import PARITY_JSON, Report
from onnxmill.prompts.rows import read_rows
from onnxmill.store.registry import Registry
from tests.export.running import mean_kl, padded_logits
from tests.support.jobs import changed, lines_of, order_for, outcomes, run_job, write_rows
from tests.support.prefect_server import run_cli

FIXTURES = Path(__file__).with_name("fixtures")
TOKENS = list(range(3, 19))


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "stored")


def logits_on_both_paths(artifact):
    return [onnxmill.load(artifact, kernels=path).logits(TOKENS) for path in ("stock", "onnxmill")]


@pytest.mark.parametrize("tag", ["latest", "int4"])
def test_an_artifact_gives_the_logits_that_it_gave(stored, tmp_path, tag):
    run_cli("pull", f"tiny:{tag}", tmp_path / "pulled", "--store", stored / "store")
    expected = [np.load(stored / "logits.npz")[tag]]
    # Another CPU may round some activations to the neighbouring code.
    for logits in logits_on_both_paths(tmp_path / "pulled"):
        assert mean_kl(expected, [logits]) < 0.005
    assert mean_kl(expected, padded_logits(tmp_path / "pulled", [TOKENS], "left")) < 0.005


def test_an_int4_artifact_with_an_int8_cache_runs_on_both_paths():
    expected = np.load(FIXTURES / "format-2-int4/logits.npz")["prefilled"]
    for logits in logits_on_both_paths(FIXTURES / "format-2-int4/artifact"):
        assert mean_kl([expected], [logits]) < 0.005


@pytest.mark.parametrize("kernels", ["onnxmill", "stock"])
@pytest.mark.parametrize("fixture", ["format-2", "format-3-artifact"])
def test_an_artifact_of_a_later_format_prefills_and_decodes_as_it_did(fixture, kernels):
    model = onnxmill.load(FIXTURES / fixture / "artifact", kernels=kernels)
    expected, decoded = np.load(FIXTURES / fixture / "logits.npz"), []
    assert mean_kl([expected["prefilled"]], [model.logits(TOKENS)]) < 0.005

    # A near tie might fall the other way on another CPU.
    forced = {"logit_bias": {str(expected["answer"][0]): 100}}
    request = onnxmill.parse_request({"prompt": TOKENS, "max_tokens": 2, "temperature": 0} | forced)
    list(model.run([(0, request)], observe=lambda key, at, logits: decoded.append(logits.copy())))
    assert mean_kl([expected["decoded"][:2]], [np.array(decoded)]) < 0.005


def test_reports_open(stored):
    registry = Registry(str(stored / "store"))
    manifest = registry.latest_published("tiny")
    report = Report.parse(registry.read_report(manifest, PARITY_JSON))
    assert report.passed and report.kernels == {"stock": report.figures}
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
    summary = run("interrupted")
    assert (summary.answered, summary.kernels) == (7, "stock")
    finished, resumed = (outcomes(str(stored / name)) for name in ("finished", "interrupted"))
    assert resumed[:4] == finished[:4]
    assert [id for id, _ in resumed] == [id for id, _ in finished]


def test_a_job_keeps_format_1_until_it_is_overwritten(stored):
    output, store = stored / "finished", str(stored / "store")
    order = order_for(stored / "prompts.jsonl", "tiny", output, store=store)
    assert "results.csv" in run_job(changed(order, format="csv")).files
    assert json.loads((output / "job.json").read_text())["format_version"] == 1
    run_job(changed(order, overwrite=True))
    assert json.loads((output / "job.json").read_text())["format_version"] == 4


def test_an_overwrite_keeps_a_copy_of_what_format_1_wrote(stored):
    output = stored / "finished"
    before = (output / "results.jsonl").read_bytes()
    store = str(stored / "store")
    run_job(order_for(stored / "prompts.jsonl", "tiny", output, store=store, overwrite=True))
    (copy,) = output.glob("kept/*/results.jsonl")
    assert copy.read_bytes() == before


def begin_as_format_1(order, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plan, "JobIdentity", partial(JobIdentity, format_version=1))
        return plan.plan_job(order)


def test_a_job_of_format_1_finishes_as_it_began(stored, tmp_path, monkeypatch):
    def prompt_tokens(output):
        return [line["response"]["body"]["usage"]["prompt_tokens"] for line in lines_of(output)]

    input = write_rows(tmp_path / "a.jsonl", [{"prompt": "a<|im_end|>b"}] * 3)
    order = order_for(input, "tiny", tmp_path / "old", store=str(stored / "store"), stop=["\n"])
    begin_as_format_1(changed(order, limit=2, stop=["\\n"]), monkeypatch)
    run_job(changed(order, limit=2))
    run_job(order)
    run_job(changed(order, output=str(tmp_path / "parsed"), parse_special_tokens=True))
    run_job(changed(order, output=str(tmp_path / "new")))
    old, parsed, new = (prompt_tokens(tmp_path / name) for name in ("old", "parsed", "new"))
    assert old == parsed and min(new) > max(old)


def test_answers_to_rows_that_format_1_misread_go_to_no_other_row(stored, tmp_path, monkeypatch):
    input = write_rows(tmp_path / "a.jsonl", [{"id": id, "prompt": id} for id in "ab"])
    order = order_for(input, "tiny", tmp_path / "out", store=str(stored / "store"), limit=1)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "read_rows", lambda *given: list(read_rows(*given[:2]))[1:])
        begin_as_format_1(order, monkeypatch)
    run_job(order)
    with pytest.raises(BadInputError, match="the rows that this release reads"):
        run_job(changed(order, limit=None))


def test_an_interrupted_replacement_of_format_3_resumes(stored):
    output = shutil.copytree(FIXTURES / "format-3/job", stored / "job")
    before, store = outcomes(output), str(stored / "store")
    assert (job_status(str(output)).state, job_status(str(output)).done) == ("idle", 5)
    order = order_for(stored / "prompts.jsonl", "tiny", output, store=store, format="csv")
    summary = run_job(order)
    assert (summary.answered, summary.kernels) == (7, "stock")
    assert outcomes(output)[:2] == before and not (output / "kept").exists()


def test_an_interrupted_job_of_format_4_resumes_on_our_kernels(stored):
    output = shutil.copytree(FIXTURES / "format-4/job", stored / "job")
    assert (job_status(str(output)).kernels, job_status(str(output)).done) == ("onnxmill", 4)
    order = order_for(stored / "prompts.jsonl", "tiny", output, store=str(stored / "store"))
    summary = run_job(order)
    assert (summary.answered, summary.kernels) == (7, "onnxmill")


def test_an_interrupted_job_of_format_4_ends_in_a_table_with_its_inputs_types(stored):
    folder = shutil.copytree(FIXTURES / "format-4-table", stored / "table")
    options = {"store": str(stored / "store"), "format": "parquet", "id_column": "key"}
    order = order_for(folder / "prompts.parquet", "tiny", folder / "job", **options)
    assert job_status(order.output).done == 1
    run_job(order)
    given = pyarrow.parquet.read_table(order.input)
    table = pyarrow.parquet.read_table(folder / "job/results.parquet")
    assert table.select(given.column_names).equals(given)
    assert [line["columns"]["key"] for line in lines_of(order.output)] == [7, 8]
