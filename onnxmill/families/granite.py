"""Granite: Llama with constant factors on the embedding, the scores, each branch and the logits."""

from dataclasses import replace

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout, scaled


def describe(config: Config) -> tuple[Architecture, Layout]:
    architecture = read_architecture(config)
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    return architecture, scale_branches(layout, config)


def read_architecture(config: Config) -> Architecture:
    return replace(
        llama.read_architecture(config).with_mixers(scale=_factor(config, "attention_multiplier")),
        embedding_scale=_factor(config, "embedding_multiplier"),
        logit_scale=1 / _factor(config, "logits_scaling"),
    )


def scale_branches(layout: Layout, config: Config) -> Layout:
    return scaled(layout, _factor(config, "residual_multiplier"), "attention_out", "down")


def _factor(config: Config, key: str) -> float:
    return 1.0 if config.get(key) is None else config.number(key)
