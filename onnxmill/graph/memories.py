"""What each layer keeps of a row between calls."""

from onnxmill.artifact import LayerMemory
from onnxmill.families.architecture import Architecture, Attention, Mixer
from onnxmill.graph.states import state_shapes


def layer_memories(architecture: Architecture) -> tuple[LayerMemory, ...]:
    return tuple(_memory(layer.mixer) for layer in architecture.layers)


def _memory(mixer: Mixer) -> LayerMemory:
    if isinstance(mixer, Attention) and mixer.reads_layer is None:
        return LayerMemory(kv=(mixer.kv_heads, mixer.head_size))
    return LayerMemory(states=state_shapes(mixer))
