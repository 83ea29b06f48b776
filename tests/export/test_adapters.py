"""The builder's merge and the reference's, each against PEFT's own unmerged model."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxmill.errors import BadInputError
from onnxmill.gate.reference import reference_logits
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.source.checkpoint import Checkpoint
from tests.export.running import padded_logits, random_rows
from tests.support.adapters import staged, trained
from tests.support.models import VOCAB_SIZE, build, tiny_model

TIED, UNTIED, BIASED = "SmolLM2-135M-Instruct", "Mistral-7B-v0.1", "Qwen2.5-0.5B"
TABLES = ["embed_tokens", "lm_head"]
GROWN = {"vocab_size": VOCAB_SIZE + 8}
TOKENS = {"trainable_token_indices": [300, 7, 150]}
ENSURED = {"ensure_weight_tying": True}
PATTERNS = {
    "rank_pattern": {r"layers\.1\..*q_proj": 2, "q_proj": 8, "proj": 1},
    "alpha_pattern": {"^model.layers.0.mlp.down_proj": 20, "down_proj": 1, "proj": 50},
}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
ROUTER = {
    "target_parameters": ["gate_up_proj", "gate.weight"],
    "alpha_pattern": {"gate.weight": 2, "gate_up_proj": 9},
}
SAVED_ROUTER = {"modules_to_save": ["router"], "rank_pattern": {"experts.down_proj": 2}}
# name: (base, settings, whether the export's head is tied)
CASES = {
    "plain": (TIED, {"target_modules": "all-linear"}, True),
    "fused matrices": ("Phi-3-mini-4k-instruct", {"target_modules": "all-linear"}, False),
    "rsLoRA with patterns": (TIED, {"use_rslora": True, **PATTERNS}, True),
    "DoRA with biases": (BIASED, {"use_dora": True, "bias": "all"}, True),
    "DoRA on the tables": (TIED, {"use_dora": True, "target_modules": TABLES}, False),
    "a scaled, grown embedding": ("gemma-7b", {"target_modules": TABLES[:1], **GROWN}, False),
    "the head alone": (TIED, {"target_modules": TABLES[1:], **GROWN}, False),
    "one LoRA for both tables": (TIED, {"target_modules": TABLES[:1], **ENSURED}, False),
    "saved modules": (TIED, {"modules_to_save": [*TABLES, "norm", "layers.0.mlp"], **GROWN}, False),
    "a saved embedding": (TIED, {"modules_to_save": TABLES[:1], **GROWN}, False),
    "a saved head": (UNTIED, {"modules_to_save": TABLES[1:], **GROWN}, False),
    "saved and kept tied": (TIED, {"modules_to_save": TABLES, **ENSURED}, True),
    "only resized": (TIED, {"vocab_size": VOCAB_SIZE - 8}, True),
    "tokens": (TIED, TOKENS, True),
    "new tokens": (TIED, {"trainable_token_indices": {TABLES[0]: [VOCAB_SIZE + 1]}, **GROWN}, True),
    "tokens, untied": (UNTIED, TOKENS, False),
    "tokens of each table": (
        TIED,
        {"trainable_token_indices": {"embed_tokens": [7, 150], "lm_head": [9]}},
        False,
    ),
    "tokens and LoRA on the head": (TIED, {"target_modules": TABLES[1:], **TOKENS}, False),
    "multimodal": ("gemma-3-27b-it", {"target_modules": ["q_proj", TABLES[0]], **GROWN}, False),
    "experts one by one": ("Qwen3-30B-A3B", {"target_modules": "all-linear"}, False),
    "experts and a router": ("Mixtral-8x7B-v0.1", EXPERTS | ROUTER, False),
    "stacked experts": ("granite-3.1-1b-a400m-instruct", EXPERTS | SAVED_ROUTER, True),
    "transposed experts": ("gpt-oss-20b", EXPERTS, False),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return {name: tiny_model(folder / name, name) for name in {case[0] for case in CASES.values()}}


@pytest.mark.parametrize("case", CASES)
def test_both_merges_give_pefts_logits(bases, tmp_path, case):
    base, settings, tied = CASES[case]
    peft = trained(bases[base], tmp_path / "adapter", **settings)
    model = staged(tmp_path / "adapter", bases[base], tmp_path / "model")
    rows = [[*random_rows(12)[0], 7, 150, 300, peft.config.get_text_config().vocab_size - 7]]
    with torch.no_grad():
        expected = peft(input_ids=torch.tensor(rows)).logits.numpy()

    np.testing.assert_allclose(reference_logits(model, rows), expected, atol=1e-3)
    exported = padded_logits(build(model, tmp_path / "out", "fp32"), rows, "right")
    np.testing.assert_allclose(exported, expected, atol=1e-3)
    assert json.loads((model / "config.json").read_text())["tie_word_embeddings"] == tied
    assert all(path.is_symlink() for path in model.glob("*.safetensors"))


@pytest.mark.parametrize("case", ["DoRA on the tables", "tokens"])
def test_any_rows_can_be_read_alone(tiny_source, tmp_path, case):
    trained(tiny_source, tmp_path / "adapter", **CASES[case][1])
    model = staged(tmp_path / "adapter", tiny_source, tmp_path / "model")
    ours, theirs = Checkpoint(model), WeightFiles(model)
    for name in ours.names & {"model.embed_tokens.weight", "lm_head.weight"}:
        whole = theirs.read(name)
        for rows in (slice(5, 9), slice(140, 310, 2), slice(290, None)):
            assert theirs.read(name, rows).equal(whole[rows])
            np.testing.assert_allclose(ours.read(name, rows), whole[rows], atol=1e-6)


@pytest.fixture(scope="module")
def adapter(tiny_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained(tiny_source, folder, target_modules=["q_proj", *TABLES])
    return folder


def copied(folder, dest, weights, rename):
    dest.mkdir()
    for path in folder.glob("*.json"):
        (dest / path.name).write_bytes(path.read_bytes())
    tensors = {rename(name): tensor for name, tensor in load_file(folder / weights).items()}
    save_file(tensors, dest / weights)
    return tensors


def in_gemma3s_files(name):
    return f"language_model.{name}"


def in_memory(name):
    return name.replace("model.layers", "model.language_model.layers").replace(
        "model.embed", "model.language_model.embed"
    )


@pytest.mark.parametrize(
    ("in_base", "in_adapter"),
    [
        (in_gemma3s_files, in_memory),
        (in_gemma3s_files, lambda key: key.replace("l.model.", "l.model.language_model.", 1)),
        (in_memory, in_memory),
        (in_memory, lambda key: key),  # trained on the text model alone
    ],
)
def test_a_multimodal_bases_paths_need_not_be_the_adapters(
    tiny_source, adapter, tmp_path, in_base, in_adapter
):
    expected = Checkpoint(staged(adapter, tiny_source, tmp_path / "plain"))
    copied(tiny_source, tmp_path / "base", "model.safetensors", in_base)
    weights = "adapter_model.safetensors"
    tensors = copied(adapter, tmp_path / "adapter", weights, in_adapter)
    tower = {"base_model.model.model.vision_tower.patches.lora_A.weight": torch.ones(4, 3, 2, 2)}
    save_file(tensors | tower, tmp_path / "adapter" / weights)

    model = staged(tmp_path / "adapter", tmp_path / "base", tmp_path / "model")
    for reader in (Checkpoint(model), WeightFiles(model)):
        assert set(reader.names) == set(map(in_base, expected.names))
        for name in expected.names:
            np.testing.assert_allclose(reader.read(in_base(name)), expected.read(name), atol=1e-6)


def test_a_pickled_adapter_reads_the_same(tiny_source, adapter, tmp_path):
    expected = Checkpoint(staged(adapter, tiny_source, tmp_path / "plain")).read("lm_head.weight")
    tensors = copied(adapter, tmp_path / "old", "adapter_model.safetensors", str)
    (tmp_path / "old/adapter_model.safetensors").unlink()
    torch.save(tensors, tmp_path / "old/adapter_model.bin")
    model = staged(tmp_path / "old", tiny_source, tmp_path / "model")
    for reader in (Checkpoint(model), WeightFiles(model)):
        np.testing.assert_allclose(reader.read("lm_head.weight"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("other", "words"),
    [({"num_hidden_layers": 1}, "files lack"), ({"hidden_size": 48}, "does not fit")],
)
def test_another_base_is_refused(adapter, tmp_path, other, words):
    model = staged(adapter, tiny_model(tmp_path / "base", **other), tmp_path / "model")
    with pytest.raises(BadInputError, match=f"{words}.*Set `base`"):
        Checkpoint(model)
