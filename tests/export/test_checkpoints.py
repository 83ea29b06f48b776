"""Checkpoints as fine-tuning leaves them, and the ones that must be refused."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from onnxmill.artifact import WEIGHTS
from onnxmill.config.gate import GateSettings
from onnxmill.errors import BadInputError
from onnxmill.exporting.native import exporter as native
from onnxmill.gate.reference import reference_logits
from onnxmill.gate.validation import validate
from onnxmill.source.checkpoint import Checkpoint
from tests.export.running import mean_kl, padded_logits, random_rows, source_model
from tests.support.models import build, real_config, tiny_model

pytestmark = pytest.mark.compat

UP = "model.layers.0.mlp.up_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def source(tiny_source, tmp_path):
    return shutil.copytree(tiny_source, tmp_path / "source")


def take_tensors(folder):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def edit_tensors(folder, change):
    tensors = take_tensors(folder)
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def save_sharded(tensors, folder, name, save):
    stem, suffix = name.split(".")
    shard_of = {key: f"{stem}-{i % 3}.{suffix}" for i, key in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save({k: v for k, v in tensors.items() if shard_of[k] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": shard_of}))


def save_awkward_bin(tensors, folder):
    """With a tied head, a transposed tensor, a view into a larger one and a saved buffer."""
    tensors["lm_head.weight"] = tensors[EMBEDDING]
    tensors[UP] = tensors[UP].T.contiguous().T
    norm = tensors["model.norm.weight"]
    tensors["model.norm.weight"] = torch.nn.Parameter(torch.cat([norm * 0, norm])[len(norm) :])
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    torch.save(tensors, folder / "pytorch_model.bin")


SAVERS = {
    "fp32": lambda t, to: save_file({k: v.float() for k, v in t.items()}, to / "model.safetensors"),
    "sharded": lambda t, to: save_sharded(t, to, "model.safetensors", save_file),
    "bin": save_awkward_bin,
    "sharded bin": lambda t, to: save_sharded(t, to, "pytorch_model.bin", torch.save),
    "head alone": lambda t, to: save_file(
        {k.replace(EMBEDDING, "lm_head.weight"): v for k, v in t.items()}, to / "model.safetensors"
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_the_way_of_saving_does_not_change_the_artifact(source, tiny_int8, tmp_path, saver):
    SAVERS[saver](take_tensors(source), source)
    artifact = build(source, tmp_path / "out", "int8")
    for path in tiny_int8.iterdir():
        assert (artifact / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_any_rows_read_as_torch_reads_them(tmp_path, dtype):
    tensor = torch.randn(11, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
    save_file({"t": tensor}, tmp_path / "model.safetensors")
    for rows in (slice(None), slice(3, 4), slice(1, None, 2), slice(2, 99, 3)):
        np.testing.assert_array_equal(Checkpoint(tmp_path).read("t", rows), tensor[rows].float())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("SmolLM2-135M-Instruct", {"tie_word_embeddings": False, "use_cache": False}),
        ("SmolLM2-135M-Instruct", {"attention_bias": True, "mlp_bias": True, "vocab_size": 323}),
        ("SmolLM2-135M-Instruct", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("SmolLM2-135M-Instruct", {"head_dim": 24, "hidden_act": "gelu"}),
        ("Llama-3.2-1B-Instruct", {}),
        ("Phi-4-mini-instruct", {}),
        ("Qwen2.5-0.5B", {"use_sliding_window": True, "max_window_layers": 1}),
        ("Qwen3-4B", {}),
        ("Mistral-7B-v0.1", {}),
        ("Phi-3-mini-128k-instruct", {}),
        ("gemma-7b", {"num_key_value_heads": 1}),  # as in Gemma 2B
        ("gemma-2-2b-it", {}),
        ("gemma-2-2b-it", {"hidden_activation": "gelu"}),
    ],
)
def test_a_model_saved_again_by_transformers(tmp_path, name, overrides):
    original = source_model(tmp_path / "original", name, **overrides)
    saved = shutil.copytree(original, tmp_path / "saved", ignore=shutil.ignore_patterns("model.*"))
    AutoModelForCausalLM.from_pretrained(original).save_pretrained(saved, max_shard_size="300KB")
    rows = random_rows(30, 70)
    artifact = build(saved, tmp_path / "out", "fp32")
    assert mean_kl(reference_logits(original, rows), padded_logits(artifact, rows, "left")) < 1e-8


def test_phi3_small_masks_the_dummy_tokens_that_its_config_lists(tmp_path):
    source = source_model(tmp_path, "Phi-3-small-8k-instruct", dummy_token_indices=[500, 417])
    rows = random_rows(5)
    expected = reference_logits(source, rows, trust_remote_code=True)
    actual = padded_logits(build(source, tmp_path / "out", "fp32"), rows, "right")
    for (logits,) in (expected, actual):
        assert np.flatnonzero(logits[0] < -1e30).tolist() == [417, 500]


def test_a_config_that_names_unneeded_remote_code_passes_the_gate_untrusted(tmp_path):
    name = "Phi-4-mini-instruct"
    source = source_model(tmp_path, name, auto_map=real_config(name)["auto_map"])
    artifact = build(source, tmp_path / "out", "fp32")
    report = validate(artifact, source, GateSettings(prompt_count=2, positions=8), tmp_path)
    assert report.passed, report.summary()


BAD_TENSORS = {
    "lacks tensors.*up_proj": lambda t: t.pop(UP),
    "no use for: lora_A": lambda t: t.update(lora_A=torch.ones(2)),
    "no use for: .*up_proj.bias": lambda t: t.update({UP[:-6] + "bias": torch.ones(160)}),
    r"shape \[300, 96\].*vocab_size": lambda t: t.update({EMBEDDING: t[EMBEDDING][:300].clone()}),
    "stored as I8.*quantized": lambda t: t.update({UP: t[UP].to(torch.int8)}),
    "up_proj.weight holds NaN": lambda t: t[UP][5].fill_(float("nan")),
    "set tie_word_embeddings to false": lambda t: t.update({"lm_head.weight": t[EMBEDDING] * 2}),
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_tensors_that_do_not_fit_are_refused(source, tmp_path, message):
    edit_tensors(source, BAD_TENSORS[message])
    with pytest.raises(BadInputError, match=message):
        build(source, tmp_path / "out", "int8")


def test_a_weight_beyond_fp16_is_refused_for_a_gpu(source, tmp_path):
    edit_tensors(source, lambda tensors: tensors[UP][0].fill_(1e6))
    with pytest.raises(BadInputError, match=r"layers\.0\.up.*beyond fp16"):
        build(source, tmp_path / "out", "fp16", "cuda")


@pytest.mark.parametrize("saver", ["fp32", "bin"])
def test_a_file_cut_anywhere_is_refused(source, saver):
    SAVERS[saver](take_tensors(source), source)
    (path,) = [*source.glob("*.safetensors"), *source.glob("*.bin")]
    whole = path.read_bytes()
    for length in (0, 5, 8, 100, len(whole) // 2, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(BadInputError, match=path.name):
            native.export(source)


def test_a_missing_shard_is_named(source):
    SAVERS["sharded"](take_tensors(source), source)
    (source / "model-1.safetensors").unlink()
    with pytest.raises(BadInputError, match=r"model-1\.safetensors, which is missing"):
        native.export(source)


def test_an_index_cannot_name_a_file_outside_its_folder(source):
    (source / "model.safetensors").rename(source.parent / "outside.safetensors")
    index = {"weight_map": {UP: "../outside.safetensors"}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(BadInputError, match=r"index\.json is damaged"):
        native.export(source)


def test_code_in_a_bin_file_does_not_run(source, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({**take_tensors(source), "extra": MakesFolder()}, source / "pytorch_model.bin")
    with pytest.raises(BadInputError, match=r"would run \w+\.mkdir"):
        native.export(source)
    assert not (tmp_path / "ran").exists()


def test_a_tied_table_is_stored_once(tiny_source, tiny_int8, tmp_path):
    untied = build(tiny_model(tmp_path / "s", tie_word_embeddings=False), tmp_path / "out", "int8")
    vocab, hidden = Checkpoint(tiny_source).shape(EMBEDDING)
    extra = (untied / WEIGHTS).stat().st_size - (tiny_int8 / WEIGHTS).stat().st_size
    assert extra == vocab * (hidden + 4)
