"""OLMo 3: OLMo 2 with a window on three layers of four. Only the fourth has scaled RoPE."""

from onnxmill.families import llama, olmo2
from onnxmill.families.architecture import Architecture
from onnxmill.families.config import FULL, Config
from onnxmill.families.rope import of_layer_type
from onnxmill.families.weights import Layout


def describe(config: Config) -> tuple[Architecture, Layout]:
    config = config.with_defaults(rope_theta=5e5, sliding_window=4096)
    kinds = config.layer_types(config.every(4))
    plain = olmo2.read_architecture(of_layer_type(config, FULL))
    architecture = llama.with_ropes(llama.with_windows(plain, config, kinds), config, kinds)
    return architecture, olmo2.read_layout(architecture, config)
