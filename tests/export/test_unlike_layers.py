"""A model whose layers differ in more than any family's do."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import transformers

import onnxmill
from onnxmill.artifact import GENAI_CONFIG, GENAI_GRAPH
from onnxmill.config.calibration import CalibrationSettings
from onnxmill.errors import UnsupportedModelError
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.calibration.cache import CacheFitter
from onnxmill.exporting.native.calibration.text import starting_prompts
from onnxmill.families import llama
from onnxmill.families.architecture import (
    Attention,
    BlockSparsity,
    Convolution,
    DenseMlp,
    Layer,
    LongRope,
    QueryGrowth,
)
from onnxmill.families.catalog import FAMILIES, describe
from onnxmill.families.config import Config
from onnxmill.families.rope import as_rope, frequencies
from onnxmill.graph.providers import check_provider
from tests.export.running import cached_logits, engine_logits, mean_kl, padded_logits, random_rows
from tests.export.test_int8_cache import chunked_then_decoded
from tests.support.made_up import architecture_of, made_up
from tests.support.models import build, real_config, tiny_model

MLP_SIZE, SCALE = 32, 0.4

USUAL = Attention(4, 2, 16, as_rope(frequencies(1e4, 16), amplitude=1.3), scale=0.25)
WIDE = Attention(2, 1, 32, as_rope(frequencies(100.0, 8)), scale=0.2)
GROWTH = QueryGrowth(0.5, 16)
LONG = LongRope(48, as_rope(frequencies(1e5, 8), amplitude=1.1))
OWN_KEYS = (
    replace(USUAL, rope=None, window=24, sinks=True),
    replace(WIDE, long_rope=LONG, query_growth=GROWTH),
    replace(USUAL, query_growth=GROWTH, sinks=True),
)
SHARED_KEYS = (
    *OWN_KEYS,
    replace(OWN_KEYS[0], reads_layer=0),
    replace(OWN_KEYS[1], heads=4, reads_layer=1),
)


def of_mixers(*mixers):
    return architecture_of(*(Layer(mixer, DenseMlp(64, "silu")) for mixer in mixers))


def fitter(required):
    return CacheFitter(starting_prompts(CalibrationSettings(), []), required)


def with_second_layer(architecture, change):
    first, second, *rest = architecture.layers
    return replace(architecture, layers=(first, change(second), *rest))


def test_each_layer_is_built_from_its_own_mixer_and_mlp(tmp_path, monkeypatch):
    source, rows = tiny_model(tmp_path / "source"), random_rows(40, 70)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    attention, mlp = model.model.layers[1].self_attn, model.model.layers[1].mlp
    attention.scaling, mlp.act_fn = SCALE, torch.nn.GELU()
    for weight in (mlp.gate_proj.weight, mlp.up_proj.weight):
        weight.data = weight.data[:MLP_SIZE].clone()
    mlp.down_proj.weight.data = mlp.down_proj.weight.data[:, :MLP_SIZE].clone()
    with torch.no_grad():
        expected = [model(torch.tensor([row])).logits[0].numpy() for row in rows]
    model.save_pretrained(source)

    def unlike(config):
        architecture = with_second_layer(
            llama.read_architecture(config),
            lambda layer: replace(layer.with_mixer(scale=SCALE), mlp=DenseMlp(MLP_SIZE, "gelu")),
        )
        return architecture, llama.read_layout(architecture)

    monkeypatch.setitem(FAMILIES, "llama", unlike)
    exact = build(source, tmp_path / "exact", "fp32")
    assert mean_kl(expected, padded_logits(exact, rows, "right")) < 1e-8
    assert mean_kl(expected, cached_logits(exact, rows)) < 1e-8
    for logits in engine_logits(exact, rows):
        assert mean_kl(expected, logits) < 1e-8
    fitted = build(source, tmp_path / "fitted", "fp32", kv_cache="int8")
    for logits in engine_logits(fitted, rows):
        assert 0 < mean_kl(expected, logits) < 0.01


def test_three_implementations_agree_on_layers_with_nothing_in_common(tiny_source, tmp_path):
    """Each feature meets transformers in some family. Here they meet each other."""
    exported, rows = (
        made_up(of_mixers(*SHARED_KEYS), tiny_source, tmp_path / "in"),
        random_rows(40, 70),
    )
    spec = native.write_artifact(exported, tmp_path, "fp32", fit_cache=fitter(required=False))
    assert (spec.format_version, spec.kv_type, spec.query_period) == (3, "float32", GROWTH.period)
    assert spec.kv_shapes == {0: (2, 16), 1: (1, 32), 2: (2, 16)}
    for graph in spec.graphs:
        onnx.checker.check_model(tmp_path / graph, full_check=True)
    expected = padded_logits(tmp_path, rows, "left")
    assert mean_kl(expected, cached_logits(tmp_path, rows)) < 1e-8
    for logits in engine_logits(tmp_path, rows):
        assert mean_kl(expected, logits) < 1e-8
    with pytest.raises(UnsupportedModelError, match="Set kv_cache to auto or float32"):
        native.write_artifact(exported, tmp_path, "int8", fit_cache=fitter(required=True))


def test_an_int8_cache_costs_them_less_than_int8_products_do(tiny_source, tmp_path):
    exported, [row] = made_up(of_mixers(*OWN_KEYS), tiny_source, tmp_path / "in"), random_rows(150)

    def logits(name, precision, fit=None):
        native.write_artifact(exported, tmp_path / name, precision, fit_cache=fit)
        return chunked_then_decoded(tmp_path / name, row)

    exact, rounded = logits("exact", "fp32"), logits("rounded", "int8")
    cached = logits("cached", "fp32", fitter(required=True))
    for part in (slice(70), slice(70, None)):
        assert 0 < mean_kl([exact[part]], [cached[part]]) < mean_kl([exact[part]], [rounded[part]])


@pytest.mark.parametrize("mixers", [OWN_KEYS, SHARED_KEYS], ids=["int8 cache", "float cache"])
def test_their_bits_on_the_stock_operators_do_not_depend_on_the_batch(
    tiny_source, tmp_path, mixers
):
    exported = made_up(of_mixers(*mixers), tiny_source, tmp_path / "in")
    native.write_artifact(exported, tmp_path, "int8", fit_cache=fitter(mixers is OWN_KEYS))
    model = onnxmill.load(tmp_path, threads=1, kernels="stock")
    settings = {"max_tokens": 6, "temperature": 0}
    requests = [
        onnxmill.parse_request({"prompt": row} | settings) for row in random_rows(9, 30, 45, 70)
    ]

    def logits(keyed):
        seen = {}
        list(model.run(keyed, observe=lambda key, at, row: seen.update({(key, at): row.copy()})))
        return seen

    together = logits(list(enumerate(requests)))
    for one in enumerate(requests):
        for place, alone in logits([one]).items():
            np.testing.assert_array_equal(together.pop(place), alone)
    assert not together


def test_states_that_onnxruntime_genai_cannot_hold_mean_no_graph_for_it(tiny_source, tmp_path):
    architecture = of_mixers(Convolution(32, 3), USUAL, Convolution(64, 3))
    spec = native.write_artifact(
        made_up(architecture, tiny_source, tmp_path / "in"), tmp_path, "fp32"
    )
    assert GENAI_GRAPH not in spec.graphs
    assert not any((tmp_path / name).exists() for name in (GENAI_GRAPH, GENAI_CONFIG))


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("gpt-oss-20b", "attention sinks"),
        ("gemma-4-E2B-it", "shared keys and values and heads wider than 256"),
        ("Qwen3-30B-A3B", "experts"),
        ("LFM2-1.2B", "layers with a state"),
    ],
)
def test_what_only_the_cpu_honours_is_refused_for_a_gpu(name, feature):
    architecture, _ = describe(Config(real_config(name)))
    check_provider(architecture, "cpu")
    for provider in ("cuda", "dml"):
        with pytest.raises(UnsupportedModelError, match=f"{feature}.* {provider} .* for cpu, "):
            check_provider(architecture, provider)


def test_two_lengths_for_long_rope_are_refused():
    mixers = (replace(WIDE, long_rope=replace(LONG, switch=switch)) for switch in (48, 64))
    with pytest.raises(UnsupportedModelError, match="at different lengths"):
        check_provider(of_mixers(*mixers), "cpu")


def test_cudas_sparse_operator_is_not_left_to_ignore_a_window():
    plain, _ = describe(Config(real_config("SmolLM2-135M-Instruct")))
    architecture = plain.with_mixers(window=128, sparsity=BlockSparsity(64, 2, 8, 1))
    check_provider(architecture, "cpu")
    with pytest.raises(UnsupportedModelError, match="in a block-sparse layer"):
        check_provider(architecture, "cuda")
