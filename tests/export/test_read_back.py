"""What is read back from an artifact is what was written, and nothing else is accepted."""

import json
import shutil
from dataclasses import astuple, replace
from functools import reduce
from operator import getitem

import numpy as np
import onnx
import pytest

from onnxmill.artifact import ENGINE_GRAPH, WEIGHTS, ModelSpec
from onnxmill.errors import BadInputError
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.weights_file import Rounded
from onnxmill.families.architecture import BlockSparsity, DenseMlp
from onnxmill.graph.index import cache_scale_names
from onnxmill.graph.interfaces import engine_graph
from onnxmill.graph.read_back import UnknownGraphError, read_back
from onnxmill.quantize.blocks import BlockScheme, quantize_blocks
from tests.export.running import source_model
from tests.export.test_families import MODELS
from tests.export.test_unlike_layers import with_second_layer
from tests.support.models import NEWER, tiny_model
from tests.test_stored_formats import FIXTURES

WITH_SUBGRAPHS = FIXTURES / "format-2-int4/artifact"
DESCRIBED = FIXTURES / "format-3-artifact/artifact"
NOTHING_NEW = ("granite-3.3-8b-instruct", "ministral", "qwen3-yarn")


def read(folder):
    return read_back(folder, ModelSpec.read(folder))


def flat(value):
    return [x for part in value for x in flat(part)] if isinstance(value, tuple) else [value]


def any_cache_scales(architecture, *_):
    return {
        name: np.ones(size, np.float32)
        for layer, mixer in architecture.attentions.items()
        for name, size in zip(
            cache_scale_names(layer), (sum(mixer.qkv_sizes), mixer.qkv_sizes[0]), strict=True
        )
    }


@pytest.fixture
def round_trip(tmp_path, monkeypatch):
    def check(exported, precision, int8_cache, encoding=None):
        written = []

        def engine_only(architecture, index, provider):
            written.append(index)
            return {ENGINE_GRAPH: engine_graph(architecture, index)}

        monkeypatch.setattr(native, "build_graphs", engine_only)
        fit = any_cache_scales if int8_cache else None
        native.write_artifact(exported, tmp_path, precision, encoding=encoding, fit_cache=fit)
        architecture, index = read(tmp_path)
        assert [index] == written
        assert flat(astuple(architecture)) == [
            pytest.approx(x, rel=1e-6, abs=0) if isinstance(x, float) else x
            for x in flat(astuple(exported.architecture))
        ]
        return index

    return check


@pytest.mark.parametrize("name", MODELS)
def test_every_family_precision_and_cache(tmp_path, round_trip, name):
    exported = native.export(source_model(tmp_path / "source", name))
    for precision in ("fp32", "int8", "int4"):
        for int8_cache in (False, True):
            round_trip(exported, precision, int8_cache)


@pytest.mark.parametrize("name", NEWER)
def test_a_newer_family_has_the_oldest_format_that_holds_it(tmp_path, round_trip, name):
    round_trip(native.export(tiny_model(tmp_path / "source", name)), "int8", int8_cache=False)
    stated = onnx.load(tmp_path / ENGINE_GRAPH, load_external_data=False).metadata_props
    expected = (1, 0) if name in NOTHING_NEW else (3, 1)
    assert (ModelSpec.read(tmp_path).format_version, len(stated)) == expected


@pytest.mark.parametrize("mlp", [("gelu",), ("gegelu",), ("gegelu", 3.0)])
def test_layers_that_differ(tiny_source, round_trip, mlp):
    def change(layer):
        mixer = {"scale": 0.4, "window": 9, "softcap": 3.0, "sparsity": BlockSparsity(8, 2, 4, 3)}
        return replace(layer.with_mixer(**mixer), mlp=DenseMlp(layer.mlp.size, *mlp))

    exported = native.export(tiny_source)
    architecture = replace(exported.architecture, logit_scale=0.5, logit_softcap=7.0)
    exported = replace(exported, architecture=with_second_layer(architecture, change))
    round_trip(exported, "int8", int8_cache=False)
    round_trip(exported, "int4", int8_cache=True)


@pytest.mark.parametrize("int8_cache", [False, True])
def test_mixed_blocks_and_balances_that_matrices_share(tmp_path, round_trip, int8_cache):
    exported = native.export(source_model(tmp_path / "source", "Mistral-7B-v0.1"))
    random = np.random.default_rng(0)

    def encoding(name):
        weight = exported.weights[name].read()
        bits = int(random.choice([4, 8])) if "layers" in name else 8
        scheme = BlockScheme(bits, int(random.choice([16, 32])))
        if name == "embedding" or random.random() < 0.3:
            return scheme
        balance = np.full(weight.shape[1], random.choice([1, 2]), np.float32)
        return Rounded(quantize_blocks(weight, scheme), bits, balance)

    matrices = round_trip(exported, "int4", int8_cache, encoding).matrices
    assert any(m.balance and not m.balance.name.startswith(n) for n, m in matrices.items())


def test_what_earlier_releases_wrote():
    first, second = (graph.parent for graph in (FIXTURES / "format-1").rglob(ENGINE_GRAPH))
    for folder in (first, second, WITH_SUBGRAPHS):
        architecture, index = read(folder)
        assert len(index.matrices) == 5 * len(architecture.layers) + 2 - architecture.tied_head


def edited(artifact, folder, edit):
    shutil.copytree(artifact, folder, dirs_exist_ok=True)
    model = onnx.load(folder / ENGINE_GRAPH, load_external_data=False)
    edit(model.graph)
    (folder / ENGINE_GRAPH).write_bytes(model.SerializeToString())
    return folder


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


@pytest.mark.parametrize("change", ["operator", "input", "attribute"])
def test_an_edit_to_any_node_is_noticed(tmp_path, change):
    def edit(graph):
        node = random.choice(list(nodes_of(graph)))
        if change == "operator":
            node.op_type = "Unheard"
        elif change == "input":
            node.input[0] = "past_lengths" if node.input[0] == "input_ids" else "input_ids"
        else:
            node.attribute.append(onnx.helper.make_attribute("unheard", 1))

    random = np.random.default_rng(0)
    read(edited(WITH_SUBGRAPHS, tmp_path, lambda graph: None))
    for _ in range(20):
        with pytest.raises(UnknownGraphError, match="Export the model again"):
            read(edited(WITH_SUBGRAPHS, tmp_path, edit))


def test_a_changed_constant_is_noticed(tiny_int8, tmp_path):
    def edit(graph):
        rotation = next(t for t in graph.initializer if len(t.dims) == 2 and t.raw_data)
        rotation.raw_data = bytes(4) + rotation.raw_data[4:]

    with pytest.raises(UnknownGraphError):
        read(edited(tiny_int8, tmp_path, edit))


@pytest.mark.parametrize(
    ("field", "value"),
    [("offset", -64), ("offset", 0), ("offset", 2**62), ("length", 4), ("dims", None)],
)
def test_a_tensor_out_of_place_or_shape_is_damage(tiny_int8, tmp_path, field, value):
    def edit(graph):
        tensor = next(t for t in graph.initializer if t.name == "layers.1.down")
        if field == "dims":
            tensor.dims.reverse()
        for entry in tensor.external_data:
            if entry.key == field:
                entry.value = str(value)

    with pytest.raises(BadInputError, match=r"is damaged: .* Pull the model again"):
        read(edited(tiny_int8, tmp_path, edit))


@pytest.mark.parametrize("name", [WEIGHTS, ENGINE_GRAPH])
@pytest.mark.parametrize("kept", [None, 0, 1000])
def test_a_file_that_is_missing_or_cut_short_is_damage(tiny_int8, tmp_path, name, kept):
    file = shutil.copytree(tiny_int8, tmp_path / "copy") / name
    file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(BadInputError, match=r"is damaged: .* Pull the model again"):
        read(file.parent)


def redescribed(folder, edit):
    shutil.copytree(DESCRIBED, folder, dirs_exist_ok=True)
    model = onnx.load(folder / ENGINE_GRAPH, load_external_data=False)
    [entry] = model.metadata_props
    entry.value = edit(entry.value)
    (folder / ENGINE_GRAPH).write_bytes(model.SerializeToString())
    return folder


def setting(path, value):
    """None removes the key."""

    def edit(text):
        *way, last = (int(key) if key.isdigit() else key for key in path.split("/"))
        holder = reduce(getitem, way, description := json.loads(text))
        holder.pop(last) if value is None else holder.update({last: value})
        return json.dumps(description)

    return edit


LAYERS, EXPERTS = "architecture/layers", "weights/experts/layers.1.experts"


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda text: "", "no readable description"),
        (lambda text: text[:-9], "no readable description"),
        (setting(f"{LAYERS}/0/mixer/unheard", 1), "no readable description"),
        (setting("architecture/norm_epsilon", float("nan")), "no readable description"),
        (setting(f"{LAYERS}/1/mixer/window", -3), "impossible window of -3"),
        (setting(f"{LAYERS}/1/mixer/window", 2**31), "impossible window"),
        (setting(f"{LAYERS}/1/mixer/heads", 3), "impossible layer 1"),
        (setting(f"{LAYERS}/1/mixer/rope/frequencies", [1.0] * 99), "impossible layer 1"),
        (setting(f"{LAYERS}/1/mlp/active", 99), "impossible layer 1"),
        (setting(f"{LAYERS}/0/mixer/key_heads", 3), "impossible layer 0"),
        (setting(f"{LAYERS}/4/mixer/reads_layer", 0), "impossible layer 4"),
        (setting(f"{LAYERS}/4/mixer/reads_layer", 1), "impossible layer 4"),
        (setting(f"{LAYERS}/4/mixer/reads_layer", 4), "impossible layer 4"),
        (setting(f"{LAYERS}/2/mixer/taps", 9), "describe different models"),
        (setting("architecture/context_length", 9), "describe different models"),
        (setting("weights/tensors/layers.1.sinks", None), "there is a layers.1.sinks"),
        (setting(f"{LAYERS}/1/mixer/sinks", False), "there is a layers.1.sinks"),
        (setting(f"{EXPERTS}.up", None), "there is a layers.1.experts.up"),
        (setting(f"{EXPERTS}.up/count", 2), "shape of layers.1.experts.up"),
        (setting(f"{LAYERS}/1/mlp/each/size", 64), "shape of layers.1.experts.gate"),
        (setting("weights/tensors/rotary.1.sin/shape", [1, 4]), "shape of rotary.1.sin"),
        (setting(f"{EXPERTS}.down/stacked/scales/offset", 2**30), "hold layers.1.experts.down"),
        (setting(f"{EXPERTS}.down/stacked/codes/length", 4), "hold layers.1.experts.down"),
    ],
)
def test_a_description_that_the_kernels_could_not_trust_is_damage(tmp_path, edit, problem):
    with pytest.raises(BadInputError, match=f"is damaged: .*{problem}.* Pull the model again"):
        read(redescribed(tmp_path, edit))


def test_a_newer_description_asks_for_an_upgrade(tmp_path):
    with pytest.raises(BadInputError, match=r"The description in .* Upgrade onnxmill"):
        read(redescribed(tmp_path, setting("format_version", 2)))
