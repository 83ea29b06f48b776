"""Experts in the stored graphs, and how they are written and calibrated."""

import tracemalloc
from itertools import pairwise

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from safetensors.numpy import load_file, save_file

from onnxmill.artifact import ENGINE_GRAPH, LOGITS_GRAPH, ModelSpec
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.calibration import experts
from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.fitting import fit_step
from onnxmill.exporting.native.calibration.int4 import layer_schemes
from onnxmill.exporting.native.calibration.workbench import Batch, open_workbench
from onnxmill.exporting.native.weights_file import WeightsWriter
from onnxmill.graph.engine_linear import EngineProducts
from onnxmill.graph.expert_linear import ExpertProducts
from onnxmill.graph.experts import ExpertBranch
from onnxmill.graph.parts import Parts
from onnxmill.graph.read_back import read_back
from onnxmill.graph.steps import LayerStep
from onnxmill.graph.tape import Tape
from onnxmill.quantize.blocks import quantize_blocks
from onnxmill.quantize.rotation import rotate
from tests.export.running import matrix_of
from tests.export.test_quantize import correlated_inputs
from tests.support.models import build, tiny_model

STEP = LayerStep(0, "experts")
WIDTH = 256  # more than the 128 inputs that MLAS sums at once


def one_layer(folder, **overrides):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 192, "num_hidden_layers": 1}
    return tiny_model(
        folder, "gpt-oss-20b", **sizes | {"layer_types": ["full_attention"]} | overrides
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return one_layer(tmp_path_factory.mktemp("experts"))


def runnable(artifact, record, threads=1):
    """What `record(parts, x)` gives, as a function of x."""
    tape, x = Tape(), ir.val("x", ir.DataType.FLOAT, ["tokens", WIDTH])
    parts = Parts(tape, *read_back(artifact, ModelSpec.read(artifact)), EngineProducts(tape))
    ir.save(tape.model([x], record(parts, x)), artifact / "piece.onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(artifact / "piece.onnx", options)
    return lambda x: session.run(None, {"x": x})


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_a_tokens_bits_do_not_depend_on_its_batch(source, tmp_path, precision):
    artifact = build(source, tmp_path, precision)
    run = runnable(artifact, lambda parts, x: [ExpertBranch(parts, 0)(x, x)], threads=16)
    x = np.random.default_rng(0).standard_normal((700, WIDTH), np.float32)
    batches = (run(x[start:end])[0] for start, end in pairwise([0, 0, 1, 3, 20, 150, 700]))
    np.testing.assert_array_equal(np.concatenate(list(batches)), run(x)[0])


def test_int8_products_cannot_overflow_and_lose_nothing_to_their_activations(source, tmp_path):
    def record(parts, x):
        stack = parts.weights.experts["layers.0.experts.up"]
        products = ExpertProducts(parts.tape, parts.tape.value(5), stack.count, standard=False)
        exact = ExpertProducts(parts.tape, parts.tape.value(5), stack.count, standard=True)
        outputs = [products(x, stack.stacked), exact(x, stack.stacked)]
        [integers] = (n for n in parts.tape.nodes if n.op_type == "MatMulIntegerToFloat")
        return [*outputs, integers.inputs[0]]

    x = np.random.default_rng(0).standard_t(3, (50, WIDTH)).astype(np.float32)
    product, exact, codes = runnable(build(source, tmp_path, "int8"), record)(x)
    # Without VNNI, two of these times a weight's code are summed in 16 bits.
    assert 2 * int(codes.max()) * 127 < 2**15
    assert np.linalg.norm(product - exact) < 3e-4 * np.linalg.norm(exact)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def test_graphs_do_not_grow_with_the_experts_and_logits_keeps_to_standard_operators(tmp_path):
    def nodes(count):
        source = one_layer(tmp_path / f"{count}", num_local_experts=count)
        artifact = build(source, tmp_path / f"built-{count}", "int8")
        models = (artifact / name for name in (ENGINE_GRAPH, LOGITS_GRAPH))
        return [list(all_nodes(onnx.load(m, load_external_data=False).graph)) for m in models]

    few, many = nodes(4), nodes(16)
    assert list(map(len, few)) == list(map(len, many))
    assert {node.domain for node in many[1]} == {""}


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_writing_and_calibrating_hold_one_expert_at_a_time(tmp_path):
    inner = 768

    def peaks(count):
        folder = tmp_path / str(count)
        sizes = {"intermediate_size": inner, "num_local_experts": count, "num_experts_per_tok": 2}
        exported = native.export(one_layer(folder, **sizes))
        name, saved = STEP.matrices[0], Checkpoints(folder / "saved")
        x = np.random.default_rng(0).standard_normal((64, WIDTH), np.float32)
        batches = [Batch(x, x, {})]

        def calibrate():
            schemes = layer_schemes(exported)
            bench.advance(STEP, batches, fit_step(exported, bench, STEP, schemes, saved, batches))

        with (folder / "stack").open("wb") as file, open_workbench(exported, folder) as bench:
            writer, stack = WeightsWriter(file), exported.experts(name)
            return peak_memory(lambda: writer.experts(name, stack, "int8")), peak_memory(calibrate)

    # Holding only their codes would take a byte a weight: one stack's to write, three to calibrate.
    more_codes = 3 * WIDTH * inner * np.array([1, 3])
    assert (np.subtract(peaks(5), peaks(2)) < more_codes / 2).all()


def test_experts_that_the_text_seldom_or_never_reaches_are_rounded_well(tmp_path, monkeypatch):
    source = one_layer(tmp_path / "source", num_local_experts=4, num_experts_per_tok=1)
    weights = load_file(source / "model.safetensors")
    weights["model.layers.0.mlp.router.weight"][:2] = 0
    weights["model.layers.0.mlp.router.bias"][:2] = [-100, -2]
    save_file(weights, source / "model.safetensors")
    exported = native.export(source)
    schemes, (gate, up, down) = layer_schemes(exported), STEP.matrices
    x = correlated_inputs(np.random.default_rng(0), WIDTH, 2000)
    seen, unseen = np.split(x / x.std(), 2)
    batches = [Batch(seen, seen, {})]

    def errors(expert, rounded):
        """Of each matrix's outputs, as a share of those that plain rounding has."""
        [inner] = bench.through_expert(STEP, expert, [unseen], {}, quick=False, whole=False)
        for name, x in ((gate, unseen), (up, unseen), (down, inner)):
            weight = exported.experts(name)[expert].read()
            plain = rotate(quantize_blocks(weight, schemes[name]).values())
            ours = matrix_of(rounded[name])
            yield np.mean((x @ (ours - weight).T) ** 2) / np.mean((x @ (plain - weight).T) ** 2)

    def fitted():
        fits = experts.fit_experts(exported, bench, STEP, schemes, batches)
        return np.array([list(errors(*fit)) for fit in enumerate(fits)])

    with open_workbench(exported, tmp_path) as bench:
        [routes] = bench.routes(STEP, batches)
        never, seldom, *often = (len(routes.to(expert)[0]) for expert in range(4))
        blended = fitted()
        monkeypatch.setattr(experts, "_BORROWED_TOKENS_PER_INPUT", 0)
        alone = fitted()

    assert never == 0 < seldom < 30 < min(often)
    assert (blended < [0.1, 0.1, 0.7]).all()
    assert (blended[:2] < 0.9 * alone[:2]).all()
