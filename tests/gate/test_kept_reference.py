"""PyTorch runs once for a source. What it left must prove as much as another run would."""

import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

import onnxmill
from onnxmill.artifact import ENGINE_GRAPH
from onnxmill.config.gate import GateSettings
from onnxmill.config.recipe import resolve_recipe
from onnxmill.errors import OnnxmillError
from onnxmill.exporting import stages
from onnxmill.gate import kept_reference, reference_file
from onnxmill.gate import validation as gate
from onnxmill.gate.figures import OUR_KERNELS
from onnxmill.gate.kept_reference import SourceIdentity
from onnxmill.gate.passes import Pass, Tie
from onnxmill.gate.prompts import shipped_prompts
from onnxmill.gate.reference_file import ReferenceIndex
from onnxmill.gate.traces import read_logits
from onnxmill.progress import silent
from tests.gate import test_gate as faults
from tests.gate import test_ties as ties
from tests.gate.editing import edit_tensor
from tests.support.missing_library import without_library
from tests.support.models import build, tiny_model

SOURCE = SourceIdentity("tiny", check_unchanged=lambda: None)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "reference-1.zip"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXMILL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "references"


@pytest.fixture
def judge(tmp_path, cache, in_process, tiny_source):
    """The report, and whether PyTorch ran for it."""

    def validate(artifact, model=tiny_source, source=SOURCE, **settings):
        seen, settings = set(), GateSettings(**{"prompt_count": 2, "positions": 32} | settings)
        report = gate.validate(
            artifact, model, settings, tmp_path, source=source, progress=lambda a, *_: seen.add(a)
        )
        return report, "Running PyTorch" in seen

    return validate


def texts(report):
    return {one.name: "".join(span.text for span in one.answer) for one in report.samples}


def test_the_same_artifact_gets_the_same_report_without_pytorch(judge, cache, tiny_int8):
    first, ran = judge(tiny_int8)
    assert ran and first.passed
    assert judge(tiny_int8) == (first, False)
    [file] = cache.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_another_precision_is_scored_on_the_kept_answers_and_shows_its_own(
    judge, tiny_source, tiny_fp32, tiny_int8, tmp_path
):
    int4 = build(tiny_source, tmp_path / "int4", "int4")
    earlier, _ = judge(tiny_int8)
    report, ran = judge(int4)
    alone, _ = judge(int4, source=None)
    with without_library():
        on_stock, _ = judge(int4)

    assert not ran and report.borrowed_answers and report.endings is None
    assert "those of an earlier int8 build" in report.markdown()
    assert texts(on_stock) == texts(alone) != texts(earlier)
    model, first = onnxmill.load(int4), shipped_prompts()[0]
    greedy = {"max_tokens": 20, "temperature": 0.0}
    [(_, answer)] = model.run([(0, first.request.model_copy(update=greedy))])
    own, kept = (texts(one)[first.name].removesuffix("<|im_end|>") for one in (report, earlier))
    assert own == answer.text != kept
    assert report.figures.mean_kl == pytest.approx(alone.figures.mean_kl, rel=0.5)
    exact, ran = judge(tiny_fp32)
    assert not ran and exact.passed and exact.peak_activation is None
    faults.assert_every_layer_is_right(exact)


def test_faults_are_refused_against_kept_results(judge, tiny_source, tiny_fp32, tmp_path):
    def refusal(artifact):
        report, ran = judge(artifact)
        assert not ran
        return report

    judge(tiny_fp32)
    faults.damage_layer(damaged := shutil.copytree(tiny_source, tmp_path / "damaged"))
    report = refusal(build(damaged, tmp_path / "layer", "int8"))
    assert faults.blamed(report) == faults.GRAPHS
    assert "by their own error, are layer 1 (" in report.summary()

    artifact = shutil.copytree(tiny_fp32, tmp_path / "decoding")
    faults.edit_graph(artifact / ENGINE_GRAPH, faults.write_over_the_last_token)
    assert faults.blamed(refusal(artifact)) == {ENGINE_GRAPH}

    artifact = shutil.copytree(tiny_fp32, tmp_path / "tokenizer")
    faults.edit_json(artifact / "tokenizer.json", faults.swap_tokens("ā", "Ă"))
    assert "2 tokens have another id" in refusal(artifact).summary()

    with pytest.MonkeyPatch.context() as patch:
        faults.decode_one_place_early(patch)
        assert faults.blamed(refusal(tiny_fp32)) == {OUR_KERNELS}


def test_a_kept_probe_crosses_the_rope_switch(judge, tmp_path):
    source = tiny_model(tmp_path / "source", "Phi-3-mini-128k-instruct")
    judge(build(source, tmp_path / "int8", "int8"), source)
    report, ran = judge(build(source, tmp_path / "fp32", "fp32"), source)
    assert not ran and report.passed and report.kinds["probe"].positions == 32


def test_a_run_at_int8_serves_the_overflow_check_at_fp16(judge, tiny_source, tmp_path):
    source = shutil.copytree(tiny_source, tmp_path / "source")
    for matrix, factor in (("up", 256), ("gate", 256), ("down", 1 / 256)):
        edit_tensor(source, f"model.layers.1.mlp.{matrix}_proj.weight", lambda w, f=factor: w * f)
    assert judge(build(source, tmp_path / "int8", "int8"), source)[0].passed
    report, ran = judge(build(source, tmp_path / "fp16", "fp16", "cuda"), source)
    assert not ran and "overflow on a GPU" in report.summary()


def test_a_run_at_int8_serves_the_search_for_ties_at_fp32(judge, cache, tmp_path):
    name = "Qwen3-30B-A3B"
    source = tiny_model(tmp_path / "source", name)
    theirs = ties.with_margin(source, name, 2e-4, tmp_path / "theirs")
    ours = ties.with_margin(source, name, -2e-4, tmp_path / "ours")
    judge(build(theirs, tmp_path / "int8", "int8"), theirs)
    [file] = cache.iterdir()
    written = file.stat().st_ino

    report, _ = judge(build(ours, tmp_path / "fp32", "fp32"), theirs)

    assert report.passed and "took the other expert" in report.markdown()
    assert file.stat().st_ino == written


def test_an_export_runs_pytorch_again_for_any_other_input(
    cache, in_process, tiny_source, tiny_fp32, tmp_path_factory, monkeypatch
):
    source = shutil.copytree(tiny_source, tmp_path_factory.mktemp("copy") / "bot")

    def runs_pytorch(force=False, patches=(), **keys):
        keys = {"gate": {"prompt_count": 1, "positions": 4} | keys, "patches": patches}
        folder, seen = tmp_path_factory.mktemp("run"), set()
        run = stages.ExportRun(resolve_recipe(str(source), **keys), str(folder / "store"), folder)
        found = stages.inspect(run, force)
        model = stages.patch(run, stages.download(found, silent), found.patches)
        stages.validate(run, found, tiny_fp32, model, lambda activity, *_: seen.add(activity))
        return "Running PyTorch" in seen

    edit = {"file": "config.json", "text": '"model_type"', "new": '"n": 1, "model_type"'}
    assert runs_pytorch() and not runs_pytorch(max_kl=0.5)
    assert runs_pytorch(positions=5)
    assert runs_pytorch(force=True)
    assert runs_pytorch(patches=[{"name": "note", "edits": [edit]}])
    with monkeypatch.context() as patch:
        patch.setattr(kept_reference, "library_versions", lambda *_: {"torch": "99"})
        assert runs_pytorch()
    faults.damage_layer(source)
    assert runs_pytorch()


def test_nothing_is_kept_of_a_broken_model_or_of_files_that_changed(
    judge, cache, tiny_source, tiny_fp32, tmp_path
):
    def changed():
        raise OnnxmillError("The files changed.")

    faults.damage_layer(damaged := shutil.copytree(tiny_source, tmp_path / "damaged"))
    assert judge(build(damaged, tmp_path / "artifact", "int8"), max_kl=1e6)[0].passed
    with pytest.raises(OnnxmillError, match="changed"):
        judge(tiny_fp32, source=replace(SOURCE, check_unchanged=changed))
    assert not cache.exists()


def test_a_damaged_file_is_replaced(judge, cache, tiny_fp32, warnings_logged):
    first, _ = judge(tiny_fp32)
    [file] = cache.iterdir()
    data = file.read_bytes()
    middle = len(data) // 2
    for damaged in (data[:middle], data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]):
        file.write_bytes(damaged)
        assert judge(tiny_fp32) == (first, True)
        assert "cannot be used, so PyTorch runs again" in warnings_logged.pop()
    assert judge(tiny_fp32) == (first, False)


def test_another_export_may_evict_the_file_in_use(judge, cache, tiny_fp32, monkeypatch):
    def evict_first(job, *args, **kwargs):
        shutil.rmtree(cache, ignore_errors=True)
        return job(*args, **kwargs)

    first, _ = judge(tiny_fp32)
    monkeypatch.setattr(gate, "run_isolated", evict_first)
    assert judge(tiny_fp32) == (first, False)


def test_a_cache_that_cannot_be_written_fails_no_export(judge, cache, tiny_fp32, warnings_logged):
    cache.parent.write_text("a file in the folder's place")
    assert judge(tiny_fp32)[0].passed
    assert "were not kept" in warnings_logged[-1]


def test_the_cache_keeps_its_bound_and_clears_a_killed_writers_files(cache, tmp_path, monkeypatch):
    def write(name, size=100_000, spare_disk=0):
        one = Pass([1], [0], tmp_path / "0.f32")
        one.file.write_bytes(bytes(size))
        index = ReferenceIndex(
            answers=[], answered_at="int8", passes=[], description="", peak_activation=None
        )
        reference_file.write(cache / f"{name}.zip", index, [one], spare_disk)
        return "".join(sorted(file.stem for file in cache.iterdir()))

    monkeypatch.setenv("ONNXMILL_CACHE_SIZE", "1MB")  # of which references get a quarter
    (killed := cache / "onnxmill-work-0123456789ab").mkdir(parents=True)
    (killed / "z.zip").write_bytes(b"PK")
    killed.with_suffix(".lock").touch()
    assert (write("a"), write("b")) == ("a", "ab")
    os.utime(cache / "b.zip", (0, 0))
    assert write("c") == "ac"
    assert write("d", size=300_000) == write("e", spare_disk=10**18) == "ac"


def test_a_file_of_format_1_is_read(tmp_path):
    one = Pass([5, 6, 7], [1, 2], tmp_path / "9.f32", stream_tokens=1)
    with ZipFile(FIXTURE) as archive:
        index = ReferenceIndex.read(archive)
        reference_file.extract(archive, 0, one)

    assert (index.answers, index.answered_at) == ([[7]], "int8")
    assert index.passes[0].serves(one) and index.passes[0].ties == [Tie(0, 2, 0.0005, (1, 3))]
    np.testing.assert_array_equal(read_logits(one.file, 2), [[0, 1, 2], [3, 4, 5]])
    np.testing.assert_array_equal(read_logits(one.stream_file, 2), [[0, 1], [2, 3]])


def test_an_infinite_peak_is_read_back(cache):
    index = ReferenceIndex(
        answers=[], answered_at="int8", passes=[], description="", peak_activation=(np.inf, "mlp")
    )
    reference_file.write(cache / "peak.zip", index, [], spare_disk=0)
    with ZipFile(cache / "peak.zip") as archive:
        assert ReferenceIndex.read(archive) == index
