"""The changes that trainers make to a model's folder."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

WRAPPINGS = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "stacked": lambda name: f"module._orig_mod.base_model.model.{name}",
    "by layer": lambda name: (
        name.replace("0.", "0._orig_mod.")
        .replace("1.", "1._fsdp_wrapped_module._checkpoint_wrapped_module.")
        .replace("lm_head.", "lm_head.module.")
    ),
}
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 96), "v_head.summary.bias": torch.ones(1)}


def resave(folder, rename=str, extra=(), file="model.safetensors", shards=1):
    stored = load_file(folder / "model.safetensors") | dict(extra)
    tensors = {rename(name): tensor.clone() for name, tensor in stored.items()}
    (folder / "model.safetensors").unlink()
    stem, suffix = file.split(".")
    shard_of = {name: f"{stem}-{index % shards}.{suffix}" for index, name in enumerate(tensors)}
    if shards == 1:
        shard_of = dict.fromkeys(tensors, file)
    else:
        index = {"metadata": {}, "weight_map": shard_of}
        (folder / f"{file}.index.json").write_text(json.dumps(index))
    for shard in set(shard_of.values()):
        part = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        if suffix == "bin":
            torch.save(part, folder / shard)
        else:
            save_file(part, folder / shard, metadata={"format": "pt"})


def head_alone(name):
    tables = ("model.embed_tokens.weight", "transformer.wte.weight")
    return "lm_head.weight" if name in tables else name


def update_json(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def add_pad_token(folder):
    """Without resizing the embedding."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["[SPARE]", "[PAD]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", pad_token="[PAD]")


def name_only_end_of_text(folder):
    """As a base model's files do, although the template ends turns with <|im_end|>."""
    update_json(folder / "config.json", eos_token_id=0)
    update_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
