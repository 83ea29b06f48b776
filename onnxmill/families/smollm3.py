"""SmolLM3: Llama with no RoPE on every fourth layer."""

from dataclasses import replace

from onnxmill.families import llama
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(
        num_key_value_heads=4, rope_theta=2e6, no_rope_layer_interval=4, tie_word_embeddings=True
    )
    plain, unturned = llama.read_architecture(config), _layers_without_rope(config)
    numbers = range(len(plain.layers))
    full = {*numbers} - unturned if config.flag("use_sliding_window") else numbers
    windowed = llama.with_windows(plain, config, config.layer_types(full))
    layers = (
        layer.with_mixer(rope=None) if index in unturned else layer
        for index, layer in enumerate(windowed.layers)
    )
    architecture = replace(plain, layers=tuple(layers))
    return architecture, llama.read_layout(architecture, biased=llama.configured_biases(config))


def _layers_without_rope(config: Config) -> set[int]:
    if config.get("no_rope_layers") is None:
        return {*config.every(config.size("no_rope_layer_interval"))}
    # Despite the key's name, 1 means that the layer has RoPE.
    has_rope = config.indices("no_rope_layers", "ones and zeros")
    if len(has_rope) < config.size("num_hidden_layers"):
        config.refuse("no_rope_layers")
    return {index for index, flag in enumerate(has_rope) if not flag}
