"""With its default limits, the gate passes each newer family and refuses each planted fault."""

import pytest

from onnxmill.artifact import ENGINE_GRAPH, GENAI_CONFIG, GENAI_GRAPH, LOGITS_GRAPH, ModelSpec
from onnxmill.config.gate import GateSettings
from onnxmill.exporting.native import exporter as native
from onnxmill.gate import metrics, verdict
from onnxmill.gate import validation as gate
from onnxmill.gate.engine_graph import follow, run_engine
from onnxmill.gate.figures import OUR_KERNELS, worst_layers
from onnxmill.gate.reference import reference_logits
from onnxmill.gate.traces import TEXT
from onnxmill.graph.interfaces import engine_graph
from onnxmill.progress import silent
from tests.gate.editing import edit_tensor
from tests.support.models import NEWER, build, tiny_model
from tests.support.quirks import QUIRKS

SETTINGS = GateSettings(prompt_count=2, positions=16)


def planted(source, fault, out, precision="fp32"):
    native.write_artifact(fault(native.export(source)), out, precision)
    return out


def only_the_engine(architecture, index, provider):
    return {ENGINE_GRAPH: engine_graph(architecture, index)}


@pytest.fixture
def generated(monkeypatch):
    """Runs the gate in this process, and gathers the rows that its engine wrote."""
    rows = []

    def run(job, *args, **kwargs):
        result = job(*args, **kwargs)
        if job is run_engine:
            rows.extend(trace for trace in result if trace.kind != TEXT)
        return result

    monkeypatch.setattr(gate, "run_isolated", run)
    return rows


@pytest.mark.parametrize("name", NEWER)
def test_a_sound_artifact_passes_and_each_fault_is_refused(tmp_path, monkeypatch, generated, name):
    source = tiny_model(tmp_path / "source", name)
    report = gate.validate(build(source, tmp_path / "sound", "fp32"), source, SETTINGS, tmp_path)

    assert report.reasons == []
    assert set(report.graphs) == {ENGINE_GRAPH, OUR_KERNELS, GENAI_GRAPH, LOGITS_GRAPH}
    assert worst_layers(report.layers)[0].severity < 1e-4

    # The faulty artifacts are held to the same tokens, so that one pass of PyTorch serves all.
    expected = reference_logits(source, [trace.tokens for trace in generated])
    monkeypatch.setattr(native, "build_graphs", only_the_engine)
    for number, (quirk, fault) in enumerate(QUIRKS.get(name, {}).items()):
        faulty = planted(source, fault, tmp_path / str(number))
        traces = follow(faulty, generated, "stock", faulty, silent)
        scores = [
            metrics.score(trace, logits[trace.first :])
            for trace, logits in zip(traces, expected, strict=True)
        ]
        assert verdict.breaches(ENGINE_GRAPH, metrics.summarize(scores), report.limits), quirk


def test_without_model_onnx_the_damaged_layer_is_still_named(tmp_path, in_process):
    source = tiny_model(tmp_path / "source", "Qwen3.5-35B-A3B")
    artifact = planted(source, QUIRKS["Qwen3.5-35B-A3B"]["shared expert"], tmp_path / "artifact")
    graphs = {"graphs": (ENGINE_GRAPH, LOGITS_GRAPH)}
    ModelSpec.read(artifact).model_copy(update=graphs).write(artifact)
    for file in (GENAI_GRAPH, GENAI_CONFIG):
        (artifact / file).unlink()

    report = gate.validate(artifact, source, SETTINGS, tmp_path)

    assert set(report.graphs) == {ENGINE_GRAPH, OUR_KERNELS, LOGITS_GRAPH}
    assert [layer.name for layer in report.layers if layer.severity > 1e-4] == ["layer 0"]
    assert "by their own error, are layer 0 (" in report.summary()


def test_a_description_that_contradicts_the_weights_is_a_refusal(tmp_path, in_process):
    source = tiny_model(tmp_path / "source", "LFM2-1.2B")
    artifact = planted(source, QUIRKS["LFM2-1.2B"]["head norms"], tmp_path / "artifact")

    summary = gate.validate(artifact, source, SETTINGS, tmp_path).summary()

    assert f"{OUR_KERNELS} failed: {artifact} is damaged" in summary


def test_experts_pass_at_int8_and_wrong_ones_do_not(tmp_path, in_process):
    name, settings = "granite-3.1-1b-a400m-instruct", GateSettings(prompt_count=4, positions=256)
    source = tiny_model(tmp_path / "source", name)
    # Random experts are wholly unlike, so at their full size one for another costs too much.
    for layer in range(2):
        down = f"model.layers.{layer}.block_sparse_moe.output_linear.weight"
        edit_tensor(source, down, lambda weight: weight / 2)
    faulty = planted(source, QUIRKS[name]["gate half first"], tmp_path / "faulty", "int8")
    sound = build(source, tmp_path / "sound", "int8")

    assert gate.validate(sound, source, settings, tmp_path).reasons == []
    assert "mean KL" in gate.validate(faulty, source, settings, tmp_path).reasons[0]
