"""A model whose layers differ in more than any family's do."""

from dataclasses import replace

import pytest
import torch
import transformers

from onnxmill.errors import UnsupportedModelError
from onnxmill.families import llama
from onnxmill.families.architecture import BlockSparsity, DenseMlp
from onnxmill.families.catalog import FAMILIES, describe
from onnxmill.families.config import Config
from onnxmill.graph.providers import check_provider
from tests.export.running import cached_logits, engine_logits, mean_kl, padded_logits, random_rows
from tests.support.models import build, real_config, tiny_model

MLP_SIZE, SCALE = 32, 0.4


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


def test_cudas_sparse_operator_is_not_left_to_ignore_a_window():
    plain, _ = describe(Config(real_config("SmolLM2-135M-Instruct")))
    architecture = plain.with_mixers(window=128, sparsity=BlockSparsity(64, 2, 8, 1))
    check_provider(architecture, "cpu")
    with pytest.raises(UnsupportedModelError, match="in a block-sparse layer"):
        check_provider(architecture, "cuda")
