"""The layer-at-a-time reference must equal transformers' ordinary way of loading and running."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxmill.errors import BadInputError
from onnxmill.gate.reference import blocks, layerwise, lockstep, packing, reference_logits
from onnxmill.gate.reference.loading import load_reference
from onnxmill.gate.reference.whole import WholeModel
from tests.support.models import tiny_model
from tests.support.remote_model import patched_remote_model

pytestmark = pytest.mark.compat

# The first is past every tiny window and RoPE switch.
ROWS = [np.random.default_rng(n).integers(0, 256, n).tolist() for n in (150, 9, 1)]
POSITIONS = [list(range(len(row))) for row in ROWS]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_FLOATS", 12_000)
    monkeypatch.setattr(blocks, "_MLP_POSITIONS", 64)
    monkeypatch.setattr(packing, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(layerwise, "_POOLED_TOKENS", 159)  # The first two rows share products.


def assert_equals_whole_model(folder, remote=False):
    expected = WholeModel(folder, remote).logits(ROWS, POSITIONS)
    for ours, theirs in zip(reference_logits(folder, ROWS, remote), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "Llama-3.2-1B-Instruct",
        "Mistral-7B-v0.1",
        "Phi-4-mini-instruct",
        "gemma-7b",
        "gemma-2-2b-it",
        "Qwen2.5-7B",
        "Qwen3-4B",
        # transformers 4.57 lays these out otherwise than 5 does.
        "gemma-3-1b-it",
        "Mixtral-8x7B-v0.1",
    ],
)
def test_families(tmp_path, name):
    assert_equals_whole_model(tiny_model(tmp_path, name))


@pytest.mark.parametrize("variant", ["8k", "128k"])
def test_remote_code_runs_only_with_trust(tmp_path, variant):
    folder = patched_remote_model(tmp_path, variant)
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        reference_logits(folder, ROWS)
    assert_equals_whole_model(folder, remote=True)


def test_each_layer_is_read_once_and_held_alone(tiny_source):
    reference = load_reference(tiny_source, trust_remote_code=False)
    layers = reference.module.model.layers
    in_memory = []

    def look(*_):
        held = [i for i, layer in enumerate(layers) if not layer.mlp.down_proj.weight.is_meta]
        in_memory.append(held)

    for layer in layers:
        layer.mlp.register_forward_hook(look)
    list(reference.logits(ROWS, POSITIONS))

    assert in_memory == [[index] for index in range(len(layers)) for _ in ROWS]
    assert reference.module.lm_head.weight.is_meta


@pytest.mark.parametrize("zipped", [True, False])
def test_sharded_bin_weights(tmp_path, zipped):
    folder = tiny_model(tmp_path)
    [expected] = reference_logits(folder, ROWS[:1])
    tensors = load_file(folder / "model.safetensors")
    shard_of = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        part = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        torch.save(part, folder / shard, _use_new_zipfile_serialization=zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (folder / "model.safetensors").unlink()

    np.testing.assert_array_equal(reference_logits(folder, ROWS[:1])[0], expected)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "lacks"),
        ("model.layers.1.mlp.up_proj.bias", torch.ones(3), "unused"),
        ("model.norm.weight", torch.ones(1), "shape"),
    ],
)
def test_weights_that_do_not_fit_the_model_are_named(tmp_path, name, tensor, message):
    file = tiny_model(tmp_path) / "model.safetensors"
    tensors = load_file(file) | {name: tensor}
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, file)

    with pytest.raises(BadInputError, match=message) as caught:
        reference_logits(file.parent, ROWS)
    assert name in str(caught.value)


def test_other_architectures_are_run_whole(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2)).eval()
    model.save_pretrained(tmp_path)

    expected = model(torch.tensor(ROWS[:1])).logits[0].detach()
    np.testing.assert_allclose(reference_logits(tmp_path, ROWS[:1])[0], expected, atol=1e-5)


@pytest.mark.parametrize("capability", ["AVX512", "AVX2", "DEFAULT"])
def test_rows_share_products_whether_or_not_matrices_are_packed(tmp_path, monkeypatch, capability):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    tokens, by_token = set(), lockstep._wait

    def watched(place, forward, *inputs):
        return by_token(place, lambda x: tokens.add(len(x)) or forward(x), *inputs)

    monkeypatch.setattr(lockstep, "_wait", watched)
    assert_equals_whole_model(tiny_model(tmp_path / "model"))
    assert max(tokens) == len(ROWS[0]) + len(ROWS[1])
