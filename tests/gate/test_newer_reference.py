"""The reference for the families that need transformers 5: its logits, and what it holds."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from onnxmill.errors import BadInputError
from onnxmill.gate import reference
from onnxmill.gate.reference import blocks, experts, loading, reference_logits
from onnxmill.gate.reference.weights import WeightFiles
from tests.export.running import random_rows
from tests.gate.editing import edit_tensors
from tests.support.models import NEWER, tiny_model

ROWS = random_rows(150, 9, 1)


@pytest.fixture
def reads(monkeypatch):
    """The name and shape of each read from the files."""
    seen, read = [], WeightFiles.read

    def watched(self, name, *rows):
        tensor = read(self, name, *rows)
        seen.append((name, tuple(tensor.shape)))
        return tensor

    monkeypatch.setattr(WeightFiles, "read", watched)
    return seen


@pytest.mark.parametrize("name", NEWER)
def test_it_equals_from_pretrained(tmp_path, monkeypatch, name):
    monkeypatch.setattr(blocks, "BLOCK_FLOATS", 12_000)
    monkeypatch.setattr(blocks, "_MLP_POSITIONS", 64)
    monkeypatch.setattr(experts, "_CALL_TOKENS", 100)
    monkeypatch.setattr(loading, "_HUGE_FLOATS", 1000)
    folder = tiny_model(tmp_path, name)
    multimodal = "text_config" in json.loads((folder / "config.json").read_text())
    loader = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    whole = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    for row, ours in zip(ROWS, reference_logits(folder, ROWS), strict=True):
        with torch.no_grad():
            theirs = whole(torch.tensor([row]), use_cache=False).logits[0]
        np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=0)


def test_stacked_experts_are_read_one_at_a_time_and_once_for_all_rows(tmp_path, reads):
    reference_logits(tiny_model(tmp_path, "gpt-oss-20b"), ROWS)

    stack = "model.layers.1.mlp.experts.down_proj"
    assert [shape[0] for name, shape in reads if name == stack] == [1] * 8


def test_separate_experts_are_read_only_if_they_are_chosen(tmp_path, reads):
    reference_logits(tiny_model(tmp_path, "Mixtral-8x7B-v0.1"), ROWS[-1:])

    counts = Counter(name for name, _ in reads if "layers.1.block_sparse_moe.experts" in name)
    assert list(counts.values()) == [1] * 2 * 3


def test_only_the_rows_in_use_of_gemma_4s_second_table_are_read(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(blocks, "_GAP_FLOATS", 1000)
    reference_logits(tiny_model(tmp_path, "gemma-4-E2B-it"), [[5, 7, 300]])

    table = [shape[0] for name, shape in reads if "embed_tokens_per_layer" in name]
    assert table[-2:] == [3, 1]
    assert sum(table) < 10


def test_experts_beyond_the_tenth_keep_their_order(tmp_path):
    folder = tiny_model(tmp_path, "Qwen3-30B-A3B", num_experts=12, num_hidden_layers=1)
    whole = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    expected = whole(torch.tensor(ROWS[:1])).logits[0].detach()
    np.testing.assert_allclose(reference_logits(folder, ROWS[:1])[0], expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "Qwen3-30B-A3B",
            lambda tensors: tensors.pop("model.layers.1.mlp.experts.3.up_proj.weight"),
            "has 7 tensors like",
        ),
        (
            "gemma-3-27b-it",
            lambda tensors: tensors.update({"language_model.model.extra": torch.ones(1)}),
            "unused tensor language_model.model.extra",
        ),
    ],
)
def test_weights_that_do_not_fit_the_model_are_named(tmp_path, name, change, message):
    edit_tensors(tiny_model(tmp_path, name), change)
    with pytest.raises(BadInputError, match=message):
        reference_logits(tmp_path, ROWS)


def test_a_family_that_transformers_lacks_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "_LAYERWISE", {"mistral3", "ministral9"})
    config = {"model_type": "mistral3", "text_config": {"model_type": "ministral9_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    with pytest.raises(BadInputError, match=r"no ministral9 model.*--upgrade transformers"):
        reference_logits(tmp_path, ROWS)
