"""A tiny Phi-3-small that needs remote code, with the real one's obstacles. No torch is used."""

import base64
import itertools
import json
import shutil
import string
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.patching import apply_patches

CODE = Path(__file__).with_name("remote_model_code")
SPECIAL_TOKEN_COUNT = 96
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|{{ turn.role }}|>\n{{ turn.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)

# Sparse attention equals dense up to 32 tokens here, and the "128k" variant switches after 128.
CONFIG = {
    "architectures": ["Phi3SmallForCausalLM"],
    "auto_map": {
        "AutoConfig": "configuration_phi3_small.Phi3SmallConfig",
        "AutoModelForCausalLM": "modeling_phi3_small.Phi3SmallForCausalLM",
        "AutoTokenizer": "tokenization_phi3_small.Phi3SmallTokenizer",
    },
    "model_type": "phi3small",
    "vocab_size": 512,
    "hidden_size": 128,
    "ff_intermediate_size": 128,
    "ff_dim_multiplier": None,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "attention_bias": False,
    "hidden_act": "gegelu",
    "gegelu_limit": 20.0,
    "ffn_dropout_prob": 0.1,
    "layer_norm_epsilon": 1e-5,
    "blocksparse_block_size": 16,
    "blocksparse_triton_kernel_block_size": 16,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 4,
    "blocksparse_homo_head_pattern": False,
    "dense_attention_every_n_layers": 2,
    "mup_use_scaling": True,
    "mup_attn_multiplier": 1.0,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
    "rope_embedding_base": 1_000_000,
    "rope_position_scale": 1.0,
    "torch_dtype": "bfloat16",
    "use_cache": True,
}


def tiny_remote_model(folder, variant="8k", seed=0, **overrides):
    """An unpatched model folder. `vocab_size=100352` gives the real special and dummy ids."""
    config = CONFIG | overrides
    if variant == "128k":
        config |= {"max_position_embeddings": 4096, "rope_scaling": _long_rope(config)} | overrides
    ranks = config["vocab_size"] - SPECIAL_TOKEN_COUNT
    config = {"bos_token_id": ranks + 1, "eos_token_id": ranks + 1} | config

    folder = Path(folder)
    shutil.copytree(CODE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_tokenizer(folder, ranks)
    write_weights(folder, config, seed)
    return folder


def patched_remote_model(folder, variant="8k", seed=0, **overrides):
    """The same after the patch stage, in a subfolder of `folder`."""
    source = tiny_remote_model(Path(folder) / "source", variant, seed, **overrides)
    return apply_patches(source, Path(folder) / "patched", trust_remote_code=True).folder


def write_weights(folder, config, seed=0):
    """Scaled so that attention and logits are peaked, and some values pass the gegelu limit."""
    random = np.random.default_rng(seed)
    hidden, inner = config["hidden_size"], config["ff_intermediate_size"]
    groups, size = config["num_key_value_heads"], _head_size(config)
    tensors = {"model.embed_tokens.weight": random.normal(0, 0.3, (config["vocab_size"], hidden))}

    def linear(name, outputs, inputs, spread):
        tensors[f"{name}.weight"] = random.normal(0, spread / inputs**0.5, (outputs, inputs))
        tensors[f"{name}.bias"] = random.normal(0, 0.3, outputs)

    def norm(name, gain=1.0):
        tensors[f"{name}.weight"] = gain * random.normal(1, 0.1, hidden)
        tensors[f"{name}.bias"] = random.normal(0, 0.1, hidden)

    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        # muP divides scores by the head size; this leaves them a spread of 1.5.
        spread = (1.5 * size**0.5) ** 0.5
        linear(f"{layer}.self_attn.query_key_value", hidden + 2 * groups * size, hidden, spread)
        linear(f"{layer}.self_attn.dense", hidden, hidden, 1.0)
        linear(f"{layer}.mlp.up_proj", 2 * inner, hidden, 10.0)
        linear(f"{layer}.mlp.down_proj", hidden, inner, 0.02)
        if not config.get("rope_scaling"):
            frequencies = config["rope_embedding_base"] ** (-np.arange(0, size, 2) / size)
            tensors[f"{layer}.self_attn.rotary_emb.inv_freq"] = frequencies
    # Random signs keep the tied head from always predicting the token that it was given.
    norm("model.final_layernorm", random.choice([-70, 70], hidden) / hidden**0.5)
    save_file(
        {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()},
        folder / "model.safetensors",
        metadata={"format": "pt"},
    )


def _head_size(config):
    return config["hidden_size"] // config["num_attention_heads"]


def _long_rope(config):
    pairs = _head_size(config) // 2
    return {
        "type": "su",
        "original_max_position_embeddings": 128,
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.geomspace(1.2, 32, pairs).tolist(),
    }


def _write_tokenizer(folder, ranks):
    letters = b" etaoinshrdl" if ranks < 2000 else b" " + string.ascii_letters.encode()
    words = (
        bytes(word) for n in itertools.count(2) for word in itertools.product(letters, repeat=n)
    )
    tokens = itertools.islice(itertools.chain((bytes([b]) for b in range(256)), words), ranks)
    (folder / "cl100k_base.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    )
    settings = {
        "auto_map": {"AutoTokenizer": [CONFIG["auto_map"]["AutoTokenizer"], None]},
        "tokenizer_class": "Phi3SmallTokenizer",
        "chat_template": CHAT_TEMPLATE,
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>"),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
