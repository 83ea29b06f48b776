"""Real configs, shrunk so that each quirk shows within 150 tokens and a few layers."""

import json
import math
from pathlib import Path

CONFIGS = Path(__file__).with_name("configs")
HEAD_SIZE, WINDOW, ROPE_SWITCH = 16, 24, 48
VOCAB_SIZE, BOS, EOS = 320, 1, 2

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_TOKENS = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 0}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_WIDE_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 48}
_DELTA_RULE = {
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ROPE_SWITCH}

# What each needs beyond the usual shrinking. These are tested under transformers 5 alone.
_NEWER = {
    "SmolLM3-3B": {"layer_types": [FULL] * 2, "no_rope_layers": [1, 0]},
    "granite-3.3-8b-instruct": {"attention_multiplier": 1 / HEAD_SIZE},
    "granite-3.1-1b-a400m-instruct": {"attention_multiplier": 1 / HEAD_SIZE, **_WIDE_EXPERTS},
    "gemma-3-1b-it": {"sliding_window_pattern": 2},
    "gemma-3-27b-it": {"num_hidden_layers": 6},
    "gemma-4-E2B-it": {
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "intermediate_size": 64,
        "hidden_size_per_layer_input": 32,
    },
    "gemma-4-26B-A4B": {
        "layer_types": [SLIDING, FULL],
        "num_global_key_value_heads": 1,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 64,
    },
    "Ministral-3-3B-2512": {},
    "Devstral-Small-2-24B-Instruct": {},
    "OLMo-2-1124-7B": {},
    "Olmo-3.1-32B-Instruct": {"layer_types": [SLIDING, FULL]},
    "Qwen3-30B-A3B": _EXPERTS,
    "Mixtral-8x7B-v0.1": {"intermediate_size": 96},
    "gpt-oss-20b": {"layer_types": [SLIDING, FULL], **_WIDE_EXPERTS},
    "Qwen3.5-27B": {**_DELTA_RULE, "linear_num_value_heads": 6},
    "Qwen3.5-35B-A3B": {
        **_DELTA_RULE,
        **_EXPERTS,
        "linear_num_value_heads": 4,
        "shared_expert_intermediate_size": 48,
    },
    "LFM2-1.2B": {
        "layer_types": ["conv", FULL, "conv"],
        "block_ff_dim": 220,  # which means 160
        "block_multiple_of": 32,
    },
}
# Settings that none of the real configs has: name -> (a real config, the changes).
_VARIANTS = {
    "ministral": (
        "Mistral-7B-v0.1",
        {"model_type": "ministral", "layer_types": [FULL, SLIDING], "head_dim": HEAD_SIZE},
    ),
    "qwen3-yarn": ("Qwen3-4B", {"rope_scaling": _YARN}),
    "qwen3-moe-mixed": ("Qwen3-30B-A3B", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "gemma-4-unified": (
        "gemma-4-26B-A4B",
        {"model_type": "gemma4_unified_text", "enable_moe_block": False},
    ),
}
NEWER = [*_NEWER, *_VARIANTS]

_SMALL_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 16,
    "depth": 1,
    "num_hidden_layers": 1,
    "num_heads": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "out_hidden_size": 32,
    "position_embedding_size": 16,
}


def real_config(name):
    return json.loads((CONFIGS / f"{name}.json").read_text())


def shrunken_config(name, **overrides):
    """In a multimodal config, the overrides go to both levels."""
    name, variant = _VARIANTS.get(name, (name, {}))
    config = real_config(name)
    for key in ("auto_map", "quantization_config"):
        config.pop(key, None)
    text = _shrink(config.get("text_config", config))
    if name in _NEWER:
        text |= _narrow(text) | _NEWER[name]
    text |= variant
    if "layer_types" in text:
        text["num_hidden_layers"] = len(text["layer_types"])
    if "text_config" not in config:
        return text | overrides

    if tower := config.get("vision_config"):
        tower |= {key: value for key, value in _SMALL_TOWER.items() if key in tower}
    if text["model_type"] == "gemma4_unified_text":
        classes = ["Gemma4UnifiedForConditionalGeneration"]
        config |= {"model_type": "gemma4_unified", "architectures": classes, "vision_config": None}
    return config | _TOKENS | overrides | {"text_config": text | overrides}


def _shrink(config):
    kv_heads = min(2, config["num_key_value_heads"])
    heads = kv_heads * config["num_attention_heads"] // config["num_key_value_heads"]
    square = config["hidden_size"] == config["num_attention_heads"] * config.get("head_dim", 0)
    hidden = heads * HEAD_SIZE if square or "head_dim" not in config else heads * HEAD_SIZE + 32
    config = config | {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": hidden,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **_TOKENS,
    }
    shrunken = {
        "head_dim": HEAD_SIZE,
        "global_head_dim": 2 * HEAD_SIZE,
        "vocab_size_per_layer_input": VOCAB_SIZE,
        "original_max_position_embeddings": ROPE_SWITCH,
        "query_pre_attn_scalar": 9,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 8.0,
    }
    config |= {key: value for key, value in shrunken.items() if config.get(key)}
    if (config.get("sliding_window") or math.inf) <= config.get("max_position_embeddings", 2**17):
        config["sliding_window"] = WINDOW
    config["max_position_embeddings"] = 4096
    if scaling := config.get("rope_scaling") or config.get("rope_parameters"):
        if "original_max_position_embeddings" in scaling:
            scaling["original_max_position_embeddings"] = ROPE_SWITCH
        pairs = int(HEAD_SIZE * config.get("partial_rotary_factor", 1)) // 2
        for key in {"short_factor", "long_factor"} & scaling.keys():
            scaling[key] = scaling[key][:: len(scaling[key]) // pairs]
    return config


def _narrow(config):
    """Fewer heads where there would be many, and a width that no other size equals."""
    heads = min(config["num_attention_heads"], 8)
    if "head_dim" in config:
        return {"num_attention_heads": heads, "hidden_size": 96}
    heads = max(heads, 4)
    return {"num_attention_heads": heads, "hidden_size": heads * HEAD_SIZE}
