"""Tiny random models that keep a real config's quirks.

With the usual initialisation attention is flat and logits are near zero, and a wrong graph passes
any comparison. These weights give peaked attention and logits.
"""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from onnxmill.config.calibration import CalibrationSettings
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.calibration.cache import CacheFitter
from onnxmill.exporting.native.calibration.text import starting_prompts

CONFIGS = Path(__file__).with_name("configs")
HEAD_SIZE, WINDOW, ROPE_SWITCH = 16, 24, 48
VOCAB_SIZE, BOS, EOS = 320, 1, 2

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def real_config(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def shrunken_config(name):
    config = real_config(name)
    config.pop("auto_map", None)
    heads = 2 * config["num_attention_heads"] // config["num_key_value_heads"]
    square = config["hidden_size"] == config["num_attention_heads"] * config.get("head_dim", 0)
    hidden = heads * HEAD_SIZE if square or "head_dim" not in config else heads * HEAD_SIZE + 32
    config |= {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": hidden,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": 0,
    }
    shrunken = {
        "head_dim": HEAD_SIZE,
        "original_max_position_embeddings": ROPE_SWITCH,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 8.0,
    }
    config |= {key: value for key, value in shrunken.items() if key in config}
    if (config.get("sliding_window") or math.inf) <= config["max_position_embeddings"]:
        config["sliding_window"] = WINDOW
    config["max_position_embeddings"] = 4096
    if scaling := config.get("rope_scaling"):
        if "original_max_position_embeddings" in scaling:
            scaling["original_max_position_embeddings"] = ROPE_SWITCH
        pairs = int(HEAD_SIZE * config.get("partial_rotary_factor", 1)) // 2
        for key in {"short_factor", "long_factor"} & scaling.keys():
            scaling[key] = scaling[key][:: len(scaling[key]) // pairs]
    return config


def tiny_model(folder, name="SmolLM2-135M-Instruct", seed=0, **config_overrides):
    """A Hugging Face folder with bf16 weights, a byte-level tokenizer and a chat template."""
    folder.mkdir(parents=True, exist_ok=True)
    config = shrunken_config(name) | config_overrides
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = {key: w.astype(ml_dtypes.bfloat16) for key, w in random_weights(config, seed).items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    _write_tokenizer(folder)
    return folder


def random_weights(config, seed):
    random = np.random.default_rng(seed)
    family, hidden, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    q, kv = (config[key] * head_size for key in ("num_attention_heads", "num_key_value_heads"))
    gemma = family.startswith("gemma")

    def matrix(rows, columns, gain=1.0):
        return random.normal(0, gain / math.sqrt(columns), (rows, columns))

    def norm(size, gain=1.0):
        return gain * random.uniform(0.7, 1.3, size) - gemma

    def layer():
        tensors = {
            "input_layernorm": norm(hidden),
            "post_attention_layernorm": norm(hidden),
            "self_attn.q_proj": matrix(q, hidden, 1.4),
            "self_attn.k_proj": matrix(kv, hidden, 1.4),
            "self_attn.v_proj": matrix(kv, hidden),
            "self_attn.o_proj": matrix(hidden, q),
            "mlp.gate_proj": matrix(mlp, hidden),
            "mlp.up_proj": matrix(mlp, hidden),
            "mlp.down_proj": matrix(hidden, mlp),
        }
        if family == "phi3":
            qkv = [tensors.pop(f"self_attn.{part}_proj") for part in "qkv"]
            gate_up = [tensors.pop(f"mlp.{part}_proj") for part in ("gate", "up")]
            tensors["self_attn.qkv_proj"] = np.concatenate(qkv)
            tensors["mlp.gate_up_proj"] = np.concatenate(gate_up)
        if family == "qwen3":
            tensors |= {f"self_attn.{part}_norm": norm(head_size, 1.4) for part in "qk"}
        if family == "gemma2":
            tensors |= {f"{at}_feedforward_layernorm": norm(hidden) for at in ("pre", "post")}
        biases = {
            f"{name}.bias": random.normal(0, 0.5, len(tensor))
            for name, tensor in tensors.items()
            if _has_bias(config, name)
        }
        return {f"{name}.weight": tensor for name, tensor in tensors.items()} | biases

    # A small table and a large final gain: a tied head would otherwise only repeat its input.
    table_shape, spread = (config["vocab_size"], hidden), 0.03
    weights = {
        "model.embed_tokens.weight": random.normal(0, spread, table_shape),
        "model.norm.weight": norm(hidden, 2.5 / (spread * math.sqrt(hidden))),
    }
    if not config.get("tie_word_embeddings", gemma):
        weights["lm_head.weight"] = random.normal(0, spread, table_shape)
    for index in range(config["num_hidden_layers"]):
        weights |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer().items()}
    return weights


def _has_bias(config, module):
    if not module.endswith("_proj"):
        return False
    if config["model_type"] == "qwen2":
        return module[-6:] in ("q_proj", "k_proj", "v_proj") and module.startswith("self_attn")
    return config.get("attention_bias" if module.startswith("self_attn") else "mlp_bias", False)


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
