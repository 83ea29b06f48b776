"""Gemma: Llama with a scaled embedding, tanh GELU, and norms that multiply by 1 + weight."""

from dataclasses import replace

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture, Rope
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(num_key_value_heads=16)
    # The released configs say "gelu", and the models were trained with its tanh form.
    stated = config.get("hidden_act")
    architecture = read_architecture(with_activation(config, None if stated == "gelu" else stated))
    layout = llama.read_layout(architecture, biased=llama.configured_biases(config))
    return architecture, add_one_to_norms(layout)


def with_activation(config: Config, activation: object) -> Config:
    return config.with_values(hidden_act=activation or "gelu_pytorch_tanh")


def read_architecture(config: Config, rope: Rope | None = None) -> Architecture:
    config = config.with_defaults(head_dim=256, tie_word_embeddings=True)
    plain = llama.read_architecture(config, rope)
    return replace(plain, embedding_scale=plain.hidden_size**0.5)


def add_one_to_norms(layout: Layout) -> Layout:
    return layout | {
        name: (replace(pieces[0], plus=1.0),)
        for name, pieces in layout.items()
        if name.endswith("_norm")
    }
