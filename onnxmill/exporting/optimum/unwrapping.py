"""transformers leaves a weight random when it does not find its name, so optimum gets a copy."""

from pathlib import Path

from onnxmill.source.files import is_index, shards_in, weight_entry
from onnxmill.source.tensor_names import by_plain_name

_HEAD = "lm_head.weight"


def loadable_model(model: Path, copy: Path, trust_remote_code: bool) -> tuple[Path, list[str]]:
    """`model` if transformers finds every weight in it, or else `copy`, with the names mended.

    The names come with it.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.modeling_utils import load_state_dict

    names = {path.name for path in model.iterdir()}
    entry = weight_entry(names, str(model))
    files = [entry]
    if is_index(entry):
        files = shards_in((model / entry).read_bytes(), names, str(model))
    stored = {
        name: tensor
        for file in files
        for name, tensor in load_state_dict(str(model / file)).items()
    }
    tensors = by_plain_name(stored)

    # Of two tied tables, either may be the one that was saved.
    config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    if getattr(config, "tie_word_embeddings", False) and _HEAD in tensors:
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        embedding = outline.get_input_embeddings().weight
        table = next(name for name, weight in outline.named_parameters() if weight is embedding)
        if not any(table.endswith(name) for name in tensors):
            tensors[table] = tensors[_HEAD]

    if tensors.keys() == stored.keys():
        return model, list(tensors)
    copy.mkdir()
    for name in names - {entry, *files}:
        (copy / name).symlink_to(model / name)
    torch.save(tensors, copy / "pytorch_model.bin")  # Unlike safetensors, it takes shared tensors.
    return copy, list(tensors)
