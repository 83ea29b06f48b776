"""The newer families in the other forms in which they are saved."""

import json

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.exporting.native import exporter as native
from onnxmill.families.catalog import FAMILIES, describe
from onnxmill.families.config import Config
from tests.support.models import NEWER, real_config, tiny_model
from tests.support.tiny_configs import CONFIGS, shrunken_config

DEVSTRAL = "Devstral-Small-2-24B-Instruct"
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "max_position_embeddings": 100_000,
}


def assert_same_model(first, second):
    assert first.architecture == second.architecture
    assert first.weights.keys() == second.weights.keys()
    for name, weight in first.weights.items():
        np.testing.assert_array_equal(weight.read(), second.weights[name].read(), name)


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def as_transformers_saves(config):
    return json.loads(transformers.AutoConfig.for_model(**config).to_json_string(use_diff=False))


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"phi3small"}))
def test_omitted_keys_mean_what_they_mean_to_transformers(model_type):
    config = {"model_type": model_type, **SIZES}
    assert describe(Config(config))[0] == describe(Config(as_transformers_saves(config)))[0]


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "gemma4_unified"])
def test_a_gemma_text_config_may_omit_even_its_sizes(model_type):
    config = {"model_type": model_type, "text_config": {}}
    assert describe(Config(config))[0] == describe(Config(as_transformers_saves(config)))[0]


@pytest.mark.parametrize("name", [name for name in NEWER if (CONFIGS / f"{name}.json").exists()])
def test_a_real_config_means_the_same_once_transformers_has_saved_it(name):
    saved = as_transformers_saves(real_config(name))
    assert describe(Config(real_config(name)))[0] == describe(Config(saved))[0]


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "granite-3.1-1b-a400m-instruct",
        "Mixtral-8x7B-v0.1",
        "Qwen3-30B-A3B",
        "Qwen3.5-35B-A3B",
        "gemma-4-26B-A4B",
        DEVSTRAL,
    ],
)
def test_a_model_that_transformers_saved_again_is_the_same(tmp_path, name, original_format):
    source = tiny_model(tmp_path / "source", name)
    classes = (
        transformers.AutoModelForImageTextToText
        if name == DEVSTRAL
        else transformers.AutoModelForCausalLM
    )
    classes.from_pretrained(source).save_pretrained(
        tmp_path / "saved", save_original_format=original_format
    )
    assert_same_model(native.export(source), native.export(tmp_path / "saved"))


def test_mistral_with_layer_types_is_ministral(tmp_path):
    ministral = native.export(tiny_model(tmp_path / "a", "ministral"))
    mistral = native.export(tiny_model(tmp_path / "b", "ministral", model_type="mistral"))
    assert mistral.architecture.layers == ministral.architecture.layers


@pytest.mark.parametrize("has_head", [True, False])
def test_mistral3_takes_its_head_from_the_files_where_the_config_is_silent(tmp_path, has_head):
    tiny_model(tmp_path, DEVSTRAL, tie_word_embeddings=not has_head)
    (tmp_path / "config.json").write_text(
        json.dumps(shrunken_config(DEVSTRAL, tie_word_embeddings=None))
    )
    weights = native.export(tmp_path).weights
    assert np.array_equal(weights["head"].read(), weights["embedding"].read()) != has_head


def test_other_towers_are_left_out_with_one_line(tmp_path, caplog):
    native.export(tiny_model(tmp_path, "Qwen3.5-27B"))
    assert caplog.messages == ["Exporting the text model alone. Left out: mtp, visual."]


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("Qwen3.5-27B", "model.language_model.layers.0.unknown.weight"),
        ("Qwen3.5-27B", "model.unknown_tower.weight"),
        ("gemma-4-26B-A4B", "model.language_model.layers.1.self_attn.v_proj.weight"),
        ("SmolLM3-3B", "vision_tower.weight"),
    ],
)
def test_any_other_spare_tensor_is_refused(tmp_path, name, tensor):
    edit_tensors(tiny_model(tmp_path, name), lambda tensors: tensors | {tensor: np.ones(1)})
    with pytest.raises(UnsupportedModelError, match=f"no use for: {tensor}"):
        native.export(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("Qwen3-30B-A3B", "model.layers.1.mlp.experts.7.up_proj.weight"),
        ("gemma-3-27b-it", "language_model.model.norm.weight"),
    ],
)
def test_a_missing_tensor_is_named_as_the_files_would_name_it(tmp_path, name, tensor):
    tiny_model(tmp_path, name)
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if k != tensor})
    with pytest.raises(BadInputError, match=f"calls for: {tensor}"):
        native.export(tmp_path)
