"""SmolLM2, or a Granite with experts, as an fp16 GGUF file: `write_gguf.py MODEL_FOLDER OUT`.

conda-forge's llama.cpp comes without a converter.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np
from safetensors import safe_open

folder, out = map(Path, sys.argv[1:])
config = json.loads((folder / "config.json").read_text())
heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

is_granite = config["model_type"] == "granitemoe"
architecture = gguf.MODEL_ARCH.GRANITE_MOE if is_granite else gguf.MODEL_ARCH.LLAMA

writer = gguf.GGUFWriter(out, gguf.MODEL_ARCH_NAMES[architecture])
writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
writer.add_block_count(config["num_hidden_layers"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(heads["q_proj"])
writer.add_head_count_kv(heads["k_proj"])
writer.add_rope_freq_base(config["rope_theta"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
if is_granite:
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(float(config["logits_scaling"]))

tokenizer = json.loads((folder / "tokenizer.json").read_text())
added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
vocabulary = tokenizer["model"]["vocab"] | added
tokens = sorted(vocabulary, key=vocabulary.get)
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("refact" if is_granite else "smollm")
writer.add_token_list(tokens)
writer.add_token_types([gguf.TokenType["CONTROL" if t in added else "NORMAL"] for t in tokens])
writer.add_add_bos_token(False)
gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
with safe_open(folder / "model.safetensors", "numpy") as checkpoint:
    for name in checkpoint.keys():  # noqa: SIM118 (it is no dict)
        tensor = checkpoint.get_tensor(name)
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp turns neighbouring dimensions together, and transformers a head's halves.
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor.astype(np.float32 if tensor.ndim == 1 or "router" in name else np.float16)
        if "input_linear" in name:  # [experts, gate and up, hidden]
            for role, half in zip(("gate", "up"), np.split(stored, 2, axis=1), strict=True):
                writer.add_tensor(f"blk.{name.split('.')[2]}.ffn_{role}_exps.weight", half.copy())
        else:
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored)

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
