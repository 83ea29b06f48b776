"""Damage gives an error or a wrong number, and never a crash."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from onnxmill.artifact import WEIGHTS, ModelSpec
from onnxmill.engine.runners.fused import FusedGraph
from onnxmill.engine.runners.interface import Chunk
from onnxmill.engine.runners.session import with_threads
from onnxmill.errors import BadInputError
from onnxmill.graph.read_back import read_back
from onnxmill.graph.rotary import COS, SIN
from tests.kernels.cases import gated_call
from tests.kernels.damage import REFUSALS, check_refusals, sound_call
from tests.kernels.machines import INPUTS, Refused, Runtime, every_target
from tests.kernels.matrices import INT4, random_matrix
from tests.support.models import VOCAB_SIZE, build, tiny_model


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("operator", INPUTS)
def test_the_undamaged_call_runs(random, operator):
    assert Runtime().run(operator, sound_call(Runtime(), operator, random)).size


@pytest.mark.parametrize(("operator", "complaint", "damages"), REFUSALS)
def test_a_wrong_call_is_refused(operator, complaint, damages):
    check_refusals(Runtime(), operator, f"{operator}: .*{complaint}", damages)


@pytest.mark.parametrize(
    ("complaint", "damages"),
    [
        ("cannot run that target", [{"target": -1}, {"target": 99}]),
        ("thread count", [{"threads": 0}, {"threads": 1 << 62}]),
        ("no vector or matrix", [{"x": lambda x: x[None]}, {"gain": np.ones((), np.float32)}]),
    ],
)
def test_a_wrong_node_is_refused(complaint, damages):
    check_refusals(Runtime(), "AddNorm", complaint, damages)


def test_a_table_of_four_bits_is_refused(random):
    with pytest.raises(Refused, match="8 bits or more"):
        Runtime().run("LookUp", sound_call(Runtime(), "LookUp", random, INT4))


@pytest.mark.parametrize("shape", [(44, 192), (45, 128)])
def test_gate_and_up_must_be_of_one_shape(random, shape):
    call = gated_call(random, INT4, INT4) | {"up_matrix": random_matrix(random, INT4, *shape)}
    with pytest.raises(Refused, match="differ in shape"):
        Runtime().run("Linear", call)


def test_a_matrix_packed_for_another_target_is_refused(random):
    first, *others = every_target()
    if not others:
        pytest.skip("This CPU runs only one target.")
    for machine in others:
        with pytest.raises(Refused, match="no whole matrix"):
            machine.run("Linear", sound_call(first, "Linear", random))


@pytest.mark.parametrize("part", ["codes", "zeros", "scales", "units", "bias"])
def test_a_matrix_with_a_short_part_is_not_packed(random, part):
    matrix = random_matrix(random, INT4, 8, 64, bias=True)
    matrix.parts[part] = matrix.parts[part][:-1]
    with pytest.raises(ValueError, match="does not fit its matrix"):
        Runtime().pack({"matrix": matrix})


@pytest.mark.parametrize("block", [8, 128])
def test_a_block_size_that_no_export_writes_is_not_packed(random, block):
    matrix = random_matrix(random, "8-bit blocks of 16", 8, 64)
    matrix.parts["codes"] = np.zeros((8, 4, block), np.uint8)
    with pytest.raises(ValueError, match="no export writes"):
        Runtime().pack({"matrix": replace(matrix, block=block)})


@pytest.fixture(scope="module", params=["fp32", "int8", "int4", "experts and states"])
def artifact(request, tiny_source, tmp_path_factory):
    if request.param == "experts and states":
        source = tiny_model(tmp_path_factory.mktemp("source"), "Qwen3.5-35B-A3B")
        return build(source, tmp_path_factory.mktemp("artifact"), "int4")
    kv_cache = "int8" if request.param == "int8" else "float32"
    return build(tiny_source, tmp_path_factory.mktemp("artifact"), request.param, kv_cache=kv_cache)


def logits_of(folder):
    graph = FusedGraph(folder, ModelSpec.read(folder), with_threads(None, 2))
    chunk = Chunk(SimpleNamespace(long_rope=False), range(20), past=0, scored=20, is_prompt=True)
    cache, states = np.zeros((2, graph.page_bytes), "u1"), np.zeros((1, graph.state_floats), "f4")
    return graph.run(cache, [chunk], [[1, 0]], states, [0])


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_weights_that_are_cut_short_are_refused(artifact, tmp_path, kept):
    file = shutil.copytree(artifact, tmp_path / "copy") / WEIGHTS
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(BadInputError, match=r"is damaged.*Pull the model again"):
        logits_of(file.parent)


def test_garbage_for_weights_only_spoils_the_logits(artifact, tmp_path, random):
    """Nothing in the file is a size or an address."""
    file = shutil.copytree(artifact, tmp_path / "copy") / WEIGHTS
    sound = file.read_bytes()
    garbage = bytearray(random.bytes(len(sound)))
    # Loading may refuse rotary tables that make no sense, and then no kernel would run.
    _, index = read_back(artifact, ModelSpec.read(artifact))
    for table in (index.tensors[COS], index.tensors[SIN]):
        place = slice(table.offset, table.offset + table.length)
        garbage[place] = sound[place]
    file.write_bytes(garbage)
    assert np.isfinite(logits_of(artifact)).all()
    logits = logits_of(file.parent)
    assert logits.shape == (20, VOCAB_SIZE)
    assert not np.isfinite(logits).any()
