"""Random weights for a config, named as in the files on the Hub. Nothing here uses `families`.

With the usual initialisation attention is flat and logits are near zero, and a wrong graph passes
any comparison. These weights give peaked attention, routing and logits.
"""

import math

import numpy as np

from tests.support.tiny_configs import FULL, LINEAR

# A multimodal model_type -> where its text model lies, where its head lies, and other tensors.
_LLAVA = ("language_model.model.", "language_model.")
_QWEN = ("model.language_model.", "", ["model.visual.merger.norm.weight", "mtp.norm.weight"])
_WRAPPERS = {
    "gemma3": (*_LLAVA, ["vision_tower.vision_model.post_layernorm.weight"]),
    "mistral3": (*_LLAVA, ["vision_tower.ln_pre.weight"]),
    "gemma4": ("model.language_model.", "", ["model.vision_tower.std_scale"]),
    "gemma4_unified": ("model.language_model.", "", ["model.vision_embedder.pos_norm.weight"]),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
}
_LFM2_NAMES = {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "self_attn.out_proj",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def random_weights(config, seed):
    text = config.get("text_config", config)
    draw = _Draw(text, seed)
    by_default = draw.is_a("gemma", "lfm2")
    weights = draw.model(
        text.get("tie_word_embeddings", config.get("tie_word_embeddings", by_default))
    )
    names = {"lfm2": _LFM2_NAMES, "mixtral": _MIXTRAL_NAMES}.get(draw.family, {})
    if text is config:
        return _renamed(weights, names)
    body, head, others = _WRAPPERS[config["model_type"]]
    weights = _renamed(weights, {"model.": body, "lm_head": f"{head}lm_head"})
    return weights | {name: np.ones(32) for name in others}


def _renamed(weights, names):
    for old, new in names.items():
        weights = {name.replace(old, new, 1): tensor for name, tensor in weights.items()}
    return weights


def _under(module, tensors):
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def _weights(modules):
    return {f"{name}.weight": tensor for name, tensor in modules.items()}


class _Draw:
    """The order of the draws is part of every expected value in the tests."""

    def __init__(self, config, seed):
        self.config, self.random = config, np.random.default_rng(seed)
        self.family, self.hidden = config["model_type"], config["hidden_size"]
        self.zero_centred = self.is_a("gemma", "qwen3_5") and not self.is_a("gemma4")
        self.branch_gain = 1 / config.get("residual_multiplier", 1)

    def is_a(self, *families):
        return self.family.startswith(families)

    def matrix(self, *shape, gain=1.0):
        return self.random.normal(0, gain / math.sqrt(shape[-1]), shape)

    def gains(self, size, gain=1.0):
        return gain * self.random.uniform(0.7, 1.3, size)

    def norm(self, size, gain=1.0):
        return self.gains(size, gain) - self.zero_centred

    def norms(self, *modules):
        return _weights({module: self.norm(self.hidden) for module in modules})

    def model(self, tied):
        config, hidden = self.config, self.hidden
        # A small table and a large final gain: a tied head would otherwise only repeat its input.
        table_shape, spread = (config["vocab_size"], hidden), 0.01 if self.is_a("granite") else 0.03
        gain = 2.5 * config.get("logits_scaling", 1) / (spread * math.sqrt(hidden))
        weights = {
            "model.embed_tokens.weight": self.random.normal(0, spread, table_shape),
            "model.norm.weight": self.norm(hidden, gain),
        }
        if not tied:
            weights["lm_head.weight"] = self.random.normal(0, spread, table_shape)
        count = config["num_hidden_layers"]
        for index in range(count):
            weights |= _under(f"model.layers.{index}", self.layer(index))
        if size := config.get("hidden_size_per_layer_input"):
            table = self.random.normal(0, size**-0.5, (config["vocab_size"], count * size))
            weights |= {
                "model.embed_tokens_per_layer.weight": table,
                "model.per_layer_model_projection.weight": self.matrix(count * size, hidden),
                "model.per_layer_projection_norm.weight": self.norm(size),
            }
        return weights

    def layer(self, index):
        config = self.config
        kind = (config.get("layer_types") or [FULL] * (index + 1))[index]
        first_norm = "post_feedforward_layernorm" if self.is_a("olmo") else "input_layernorm"
        tensors = self.norms(first_norm, "post_attention_layernorm")
        if kind == LINEAR:
            tensors |= _under("linear_attn", self.delta_rule()) | self.feed_forward(index)
        elif kind == "conv":
            tensors |= _under("conv", self.convolution()) | self.feed_forward(index)
        else:
            tensors |= _under("self_attn", self.attention(kind)) | self.feed_forward(index)
            tensors |= _under("self_attn", self.head_norms(kind))
        if self.is_a("gemma2", "gemma3", "gemma4"):
            tensors |= self.norms("pre_feedforward_layernorm", "post_feedforward_layernorm")
        if self.is_a("gemma4"):
            tensors |= self.gemma4_extras()
        if self.family == "phi3":
            qkv = [tensors.pop(f"self_attn.{part}_proj.weight") for part in "qkv"]
            gate_up = [tensors.pop(f"mlp.{part}_proj.weight") for part in ("gate", "up")]
            tensors["self_attn.qkv_proj.weight"] = np.concatenate(qkv)
            tensors["mlp.gate_up_proj.weight"] = np.concatenate(gate_up)
        return tensors | {
            name.replace(".weight", ".bias"): self.random.normal(0, 0.5, len(tensor))
            for name, tensor in tensors.items()
            if self.has_bias(name)
        }

    def has_bias(self, name):
        if name.startswith("conv."):
            return self.config["conv_bias"]
        if not name.endswith("_proj.weight") or name.startswith("linear_attn"):
            return name == "mlp.router.weight"
        if self.family == "qwen2":
            return name.startswith("self_attn") and "o_proj" not in name
        return self.config.get("attention_bias" if name.startswith("self_attn") else "mlp_bias")

    def head_layout(self, kind):
        config = self.config
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        if self.is_a("gemma4") and kind == FULL:
            kv_heads = config["num_global_key_value_heads"] or kv_heads
            return heads, kv_heads, config["global_head_dim"]
        return heads, kv_heads, config.get("head_dim") or self.hidden // heads

    def attention(self, kind):
        heads, kv_heads, size = self.head_layout(kind)
        queries, keys, hidden = heads * size, kv_heads * size, self.hidden
        gain = 2.8 if self.is_a("granite") else 1.4
        modules = {
            "q_proj": self.matrix(queries * (1 + self.is_a("qwen3_5")), hidden, gain=gain),
            "k_proj": self.matrix(keys, hidden, gain=gain),
            "v_proj": self.matrix(keys, hidden),
            "o_proj": self.matrix(hidden, queries, gain=self.branch_gain),
        }
        if self.config.get("attention_k_eq_v") and kind == FULL:
            del modules["v_proj"]
        sinks = {"sinks": self.random.normal(3, 1, heads)} if self.is_a("gpt_oss") else {}
        return _weights(modules) | sinks

    def head_norms(self, kind):
        heads, kv_heads, size = self.head_layout(kind)
        if not self.is_a("qwen3", "gemma3", "gemma4", "lfm2", "olmo"):
            return {}
        sizes = (heads * size, kv_heads * size) if self.is_a("olmo") else (size, size)
        gain = 1.4 * size**-0.25 if self.is_a("gemma4") else 1.4  # Gemma 4 does not scale scores.
        return {
            f"{part}_norm.weight": self.norm(n, gain) for part, n in zip("qk", sizes, strict=True)
        }

    def delta_rule(self):
        config, hidden = self.config, self.hidden
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        modules = {
            "in_proj_qkv": self.matrix(channels, hidden),
            "in_proj_z": self.matrix(heads * size, hidden),
            "in_proj_b": self.matrix(heads, hidden),
            "in_proj_a": self.matrix(heads, hidden),
            "conv1d": self.matrix(channels, 1, config["linear_conv_kernel_dim"]),
            "norm": self.gains(size),
            "out_proj": self.matrix(hidden, heads * size),
        }
        # From a head that remembers the whole row to one that forgets in a few tokens.
        rates = np.log(np.geomspace(0.02, 1, heads))
        return _weights(modules) | {"A_log": rates, "dt_bias": self.random.normal(-1, 0.5, heads)}

    def convolution(self):
        hidden = self.hidden
        modules = {
            "in_proj": self.matrix(3 * hidden, hidden),
            "conv": self.matrix(hidden, 1, self.config["conv_L_cache"]),
            "out_proj": self.matrix(hidden, hidden),
        }
        return _weights(modules)

    def mlp(self, size):
        modules = {
            "gate_proj": self.matrix(size, self.hidden),
            "up_proj": self.matrix(size, self.hidden),
            "down_proj": self.matrix(self.hidden, size, gain=self.branch_gain),
        }
        return _weights(modules)

    def stacked_experts(self, count, size):
        return {
            "gate_up_proj": self.matrix(count, 2 * size, self.hidden),
            "down_proj": self.matrix(count, self.hidden, size, gain=self.branch_gain),
        }

    def feed_forward(self, index):
        config, size = self.config, self.config["intermediate_size"]
        count = config.get("num_local_experts") or config.get("num_experts")
        if not count or self.is_a("gemma4") or index in config.get("mlp_only_layers", ()):
            shares = index >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
            wide = shares and config["use_double_wide_mlp"]
            return _under("mlp", self.mlp(2 * size if wide else size))

        size = config.get("moe_intermediate_size", size)
        router = self.matrix(count, self.hidden, gain=2)
        if self.family == "granitemoe":
            gate_up, down = self.stacked_experts(count, size).values()
            modules = {"router.layer": router, "input_linear": gate_up, "output_linear": down}
            return _under("block_sparse_moe", _weights(modules))
        if self.family == "gpt_oss":
            return {"mlp.router.weight": router} | _under("mlp.experts", self.gpt_oss(count, size))
        tensors = {"gate.weight": router}
        if self.is_a("qwen3_5"):
            tensors |= _under("experts", self.stacked_experts(count, size))
            tensors |= _under("shared_expert", self.mlp(config["shared_expert_intermediate_size"]))
            tensors["shared_expert_gate.weight"] = self.matrix(1, self.hidden)
        else:
            for expert in range(count):
                tensors |= _under(f"experts.{expert}", self.mlp(size))
        return _under("mlp", tensors)

    def gpt_oss(self, count, size):
        """[experts, inputs, outputs], and large enough to be clipped at 7."""
        gate_up, down = self.stacked_experts(count, size).values()
        return {
            "gate_up_proj": np.ascontiguousarray(4 * gate_up.transpose(0, 2, 1)),
            "gate_up_proj_bias": self.random.normal(0, 1, (count, 2 * size)),
            "down_proj": np.ascontiguousarray(down.transpose(0, 2, 1) / 8),
            "down_proj_bias": self.random.normal(0, 0.3, (count, self.hidden)),
        }

    def gemma4_extras(self):
        config, hidden = self.config, self.hidden
        tensors = {"layer_scalar": self.random.uniform(0.5, 0.9, 1)}
        if size := config["hidden_size_per_layer_input"]:
            tensors |= self.norms("post_per_layer_input_norm") | {
                "per_layer_input_gate.weight": self.matrix(size, hidden),
                "per_layer_projection.weight": self.matrix(hidden, size),
            }
        if config["enable_moe_block"]:
            count, size = config["num_experts"], config["moe_intermediate_size"]
            tensors |= _under("experts", self.stacked_experts(count, size)) | {
                "router.proj.weight": self.matrix(count, hidden, gain=2),
                "router.scale": self.gains(hidden, math.sqrt(hidden)),
                "router.per_expert_scale": self.gains(count),
            }
            tensors |= self.norms(*(f"post_feedforward_layernorm_{n}" for n in (1, 2)))
            tensors |= self.norms("pre_feedforward_layernorm_2")
        return tensors
