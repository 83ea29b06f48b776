"""Adapters that PEFT itself makes and saves, with random values in all that it would train."""

import warnings

import torch
from transformers import AutoModelForCausalLM

from onnxmill.source.adapters.source import with_base
from onnxmill.source.download import resolve_source


def trained(base, folder, vocab_size=None, **settings):
    """Saves an adapter for the folder `base` in `folder`, and returns PEFT's unmerged model."""
    from peft import LoraConfig, get_peft_model  # Slow to import, and few workers need it.

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | settings
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return model


def staged(adapter, base, folder):
    """The model folder that the download stage leaves."""
    source = with_base(resolve_source(str(adapter)), base and str(base))
    source.fetch_metadata(folder)
    source.fetch_weights(folder)
    return folder
