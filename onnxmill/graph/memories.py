"""What each kind of layer keeps of a row between calls."""

from onnxmill.artifact import LayerMemory
from onnxmill.families.architecture import Architecture, Attention, Convolution, DeltaRule, Mixer


def layer_memories(architecture: Architecture) -> tuple[LayerMemory, ...]:
    return tuple(layer_memory(layer.mixer) for layer in architecture.layers)


def layer_memory(mixer: Mixer) -> LayerMemory:
    match mixer:
        case Attention(reads_layer=None):
            return LayerMemory(kv=(mixer.kv_heads, mixer.head_size))
        case Convolution():
            return LayerMemory(states={"convolution": (mixer.channels, mixer.taps - 1)})
        case DeltaRule():
            inputs = (sum(mixer.qkv_sizes), mixer.taps - 1)
            recurrent = (mixer.value_heads, mixer.key_size, mixer.value_size)
            return LayerMemory(states={"convolution": inputs, "recurrent": recurrent})
    return LayerMemory()
