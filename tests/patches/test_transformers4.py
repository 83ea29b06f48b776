import json

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoTokenizer

from tests.support.patching import apply_patches

pytestmark = pytest.mark.compat

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "type": "longrope",
    "short_factor": [1.0] * 24,
    "long_factor": [2.0] * 24,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 0.5,
}


def patched(tmp_path, config, settings):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    Tokenizer(models.BPE({"a": 0}, [])).save(str(source / "tokenizer.json"))
    return apply_patches(source, tmp_path / "patched").folder


@pytest.mark.parametrize(
    ("model_type", "rope", "kept"),
    [
        ("llama", {"rope_type": "default"}, []),
        ("llama", LLAMA3, ["factor", "high_freq_factor"]),
        ("phi3", LONG_ROPE, ["long_factor", "partial_rotary_factor"]),
    ],
)
def test_either_version_reads_rope_as_version_5_saves_it(tmp_path, model_type, rope, kept):
    saved = rope | {"rope_theta": 123.0}
    folder = patched(tmp_path, {"model_type": model_type, "rope_parameters": saved}, {})
    config = AutoConfig.from_pretrained(folder)
    read = vars(config) | (config.rope_scaling or {})
    assert [read[key] for key in ["rope_theta", *kept]] == [123.0, *(rope[key] for key in kept)]


def test_either_version_gives_gemma_the_tanh_form_of_gelu(tmp_path):
    folder = patched(tmp_path, {"model_type": "gemma", "hidden_act": "gelu"}, {})
    assert AutoConfig.from_pretrained(folder).hidden_act == "gelu_pytorch_tanh"


def test_either_version_reads_a_tokenizer_as_version_5_saves_it(tmp_path):
    settings = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<tool>"]}
    tokenizer = AutoTokenizer.from_pretrained(patched(tmp_path, {"model_type": "llama"}, settings))
    assert tokenizer.encode("a<tool>") == [0, 1]
