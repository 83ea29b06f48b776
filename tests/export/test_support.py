"""What is accepted and refused from `config.json` alone, with the real configs."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest

from onnxmill.config.recipe import resolve_recipe
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.exporting import room
from onnxmill.exporting.native import steps as native
from onnxmill.exporting.optimum import steps as optimum
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.families.weights import weight_shapes
from tests.support.models import real_config

LLAMA, PHI3_SMALL = "Llama-3.1-8B-Instruct", "Phi-3-small-8k-instruct"
GEMMA4, MIXTRAL, QWEN3_5 = "gemma-4-E2B-it", "Mixtral-8x7B-v0.1", "Qwen3.5-35B-A3B"


def check(folder, name, precision="int8", provider="cpu", **overrides):
    config = real_config(name)
    config.get("text_config", config).update(overrides)
    (folder / "config.json").write_text(json.dumps(config))
    recipe = resolve_recipe("team/bot", precision=precision, provider=provider)
    native.check_support(recipe, folder, has_tokenizer=False)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (PHI3_SMALL, 7_392_272_384),
        (LLAMA, 8_030_261_248),
        ("SmolLM2-135M-Instruct", 134_515_008),
        ("SmolLM3-3B", 3_075_098_624),
        ("granite-3.1-1b-a400m-instruct", 1_334_628_352),
        ("gemma-3-1b-it", 999_885_952),
        (MIXTRAL, 46_702_792_704),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("gpt-oss-20b", 20_914_757_184),
        ("LFM2-1.2B", 1_170_340_608),
    ],
)
def test_a_real_config_implies_the_published_parameter_count(name, parameters):
    shapes = weight_shapes(*describe(Config(real_config(name))))
    assert sum(map(math.prod, shapes.values())) == parameters


@pytest.mark.parametrize(
    ("name", "window"),
    [
        ("Phi-3-mini-4k-instruct", 2047),
        ("Phi-3-mini-128k-instruct", None),
        ("Mistral-7B-v0.1", 4096),
        ("Mistral-7B-Instruct-v0.3", None),
        ("Qwen2.5-7B", None),
        ("gemma-2-2b-it", 4096),
    ],
)
def test_real_windows(name, window):
    assert describe(Config(real_config(name)))[0].sliding_window == window


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (LLAMA, {"model_type": "gpt2"}, "no family for model_type 'gpt2'.*--exporter optimum"),
        (LLAMA, {"quantization_config": {"quant_method": "awq"}}, r"already \(awq\).*--precision"),
        (LLAMA, {"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        (LLAMA, {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_type to "dynamic"'),
        (LLAMA, {"rope_scaling": {"rope_type": "llama3"}}, "low_freq_factor .* is missing"),
        (LLAMA, {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"hidden_act": "relu2"}, 'hidden_act to "relu2"'),
        (LLAMA, {"sliding_window": 512}, "sliding_window"),
        (LLAMA, {"head_dim": 100}, "multiple of 8"),
        ("gpt-oss-20b", {"head_dim": 63}, "heads of size 63"),
        (QWEN3_5, {"rope_parameters": {"partial_rotary_factor": 2}}, "partial_rotary_factor to 2"),
        (LLAMA, {"hidden_size": "4096"}, "hidden_size must be a positive whole number"),
        (LLAMA, {"num_key_value_heads": 5}, "must divide"),
        ("gemma-2-2b-it", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma-2-2b-it", {"layer_types": ["chunked_attention"] * 26}, "layer_types"),
        ("Phi-4-mini-instruct", {"lm_head_bias": True}, "lm_head_bias"),
        ("Phi-4-mini-instruct", {"partial_rotary_factor": 1.0}, "list of 64 positive numbers"),
        (PHI3_SMALL, {"hidden_act": "gelu"}, "hidden_act"),
        (PHI3_SMALL, {"dummy_token_indices": [-1]}, "must be a list of token ids"),
        (LLAMA, {"rope_scaling": {"type": "yarn", "factor": "4"}}, "factor must be a positive"),
        ("SmolLM3-3B", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("gemma-3-27b-it", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma-3-27b-it", {"layer_types": ["full_attention"]}, "a list of 62 names"),
        (GEMMA4, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4, {"num_kv_shared_layers": 32}, "num_kv_shared_layers"),
        (GEMMA4, {"per_layer_config": {"04": {"skip": ["mlp"]}}}, "per_layer_config"),
        (GEMMA4, {"vocab_size": 262_150}, "no per-layer embedding"),
        ("Ministral-3-3B-2512", {"model_type": "mistral4"}, "no family for model_type 'mistral4'"),
        (MIXTRAL, {"num_experts_per_tok": 9}, r"must not exceed num_local_experts \(8\)"),
        ("gpt-oss-20b", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        (QWEN3_5, {"attn_output_gate": False}, "attn_output_gate"),
        (QWEN3_5, {"linear_num_key_heads": 5}, "must divide linear_num_value_heads"),
        (QWEN3_5, {"quantization_config": {"quant_method": "gptq"}}, r"already \(gptq\)"),
        ("LFM2-1.2B", {"conv_bias": True}, "conv_bias"),
    ],
)
def test_a_setting_that_we_do_not_implement_is_refused(tmp_path, name, overrides, message):
    check(tmp_path, name)
    with pytest.raises(BadInputError, match=message):
        check(tmp_path, name, **overrides)


@pytest.mark.parametrize(
    ("precision", "provider"),
    [("fp16", "cpu"), ("fp32", "cuda"), ("int8", "cuda"), ("int8", "dml")],
)
def test_other_targets_are_refused_with_the_list(tmp_path, precision, provider):
    with pytest.raises(BadInputError, match="cpu with int8, int4, fp32; cuda with fp16, int4; dml"):
        check(tmp_path, LLAMA, precision, provider)


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("Mistral-7B-v0.1", "a sliding window"),
        ("gemma-2-2b-it", "a sliding window and a softcap"),
        (PHI3_SMALL, "a block-sparse mask"),
    ],
)
def test_directml_refuses_what_it_would_ignore(tmp_path, name, feature):
    check(tmp_path, name, "fp16", "cuda")
    with pytest.raises(BadInputError, match=f"needs {feature}, .* dml .* cpu or cuda"):
        check(tmp_path, name, "fp16", "dml")


@pytest.mark.parametrize("content", ["", "[]", '{"model_type": "llama",}'])
def test_a_malformed_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(BadInputError, match=r"config\.json"):
        native.check_support(resolve_recipe("team/bot"), tmp_path, has_tokenizer=False)


@pytest.mark.parametrize("check", [native.check_room, optimum.check_room])
def test_too_little_disk_or_memory_stops_the_export_early(
    check, tiny_source, tmp_path, monkeypatch
):
    check(resolve_recipe("team/bot"), tiny_source, tmp_path)
    monkeypatch.setattr(room, "available_memory", lambda: 1000)
    with pytest.raises(OnnxmillError, match="MB of memory"):
        check(resolve_recipe("team/bot"), tiny_source, tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OnnxmillError, match=r"MB of disk.*--work-dir"):
        check(resolve_recipe("team/bot"), tiny_source, tmp_path)
