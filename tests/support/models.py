"""Tiny random models that keep a real config's quirks."""

import json

import ml_dtypes
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from onnxmill.config.calibration import CalibrationSettings
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.calibration.cache import CacheFitter
from onnxmill.exporting.native.calibration.text import starting_prompts
from tests.support.tiny_configs import (
    BOS,
    CONFIGS,
    EOS,
    HEAD_SIZE,
    NEWER,
    ROPE_SWITCH,
    VOCAB_SIZE,
    WINDOW,
    real_config,
    shrunken_config,
)
from tests.support.tiny_weights import random_weights

__all__ = ["CONFIGS", "HEAD_SIZE", "NEWER", "ROPE_SWITCH", "WINDOW", "real_config"]

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tiny_model(folder, name="SmolLM2-135M-Instruct", seed=0, **config_overrides):
    """A Hugging Face folder with bf16 weights, a byte-level tokenizer and a chat template."""
    folder.mkdir(parents=True, exist_ok=True)
    config = shrunken_config(name, **config_overrides)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = {key: w.astype(ml_dtypes.bfloat16) for key, w in random_weights(config, seed).items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(folder)
    return folder


def _write_tokenizer(folder):
    pieces = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(a, b) for a in "Ġetaoins" for b in "etaoinsr"][: VOCAB_SIZE - len(pieces)]
    pieces += [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": _CHAT_TEMPLATE,
        "pad_token": _SPECIAL_TOKENS[0],
        "bos_token": _SPECIAL_TOKENS[BOS],
        "eos_token": _SPECIAL_TOKENS[EOS],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def build(source, out, precision, provider="cpu", kv_cache="float32"):
    """An artifact folder, neither validated nor published."""
    fit = None
    if kv_cache != "float32":
        fit = CacheFitter(starting_prompts(CalibrationSettings(), []), kv_cache == "int8")
    native.write_artifact(native.export(source), out, precision, provider, fit_cache=fit)
    return out


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny") / "tiny")


@pytest.fixture(scope="session")
def tiny_fp32(tiny_source, tmp_path_factory):
    return build(tiny_source, tmp_path_factory.mktemp("tiny-fp32"), "fp32")


@pytest.fixture(scope="session")
def tiny_int8(tiny_source, tmp_path_factory):
    return build(tiny_source, tmp_path_factory.mktemp("tiny-int8"), "int8")
