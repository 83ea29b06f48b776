"""Random weights for an architecture that no family has."""

import math
import shutil

import numpy as np
from safetensors.numpy import save_file

from onnxmill.exporting.native.exporter import Exported
from onnxmill.families.architecture import Architecture
from onnxmill.families.weights import Place, Rows, Weight
from onnxmill.graph.expected_weights import expected_weights
from onnxmill.source.checkpoint import Checkpoint
from tests.support.tiny_configs import VOCAB_SIZE


def architecture_of(*layers, hidden_size=64, context_length=256, **more):
    return Architecture(
        "made_up", VOCAB_SIZE, context_length, hidden_size, layers, True, 1e-5, **more
    )


def made_up(architecture, tiny_source, folder):
    """It takes its tokenizer from `tiny_source`."""
    wanted, random = expected_weights(architecture, int8_cache=False), np.random.default_rng(0)
    shapes = wanted.matrices | wanted.experts | wanted.tensors
    tensors = {
        name: random.uniform(0.7, 1.3, shape)
        if len(shape) == 1
        else random.normal(0, 1.4 / math.sqrt(shape[-1]), shape)
        for name, shape in shapes.items()
        if not name.startswith("rotary")
    }
    shutil.copytree(tiny_source, folder)
    save_file({n: t.astype(np.float32) for n, t in tensors.items()}, folder / "model.safetensors")

    def pieces(name):
        if name not in wanted.experts:
            return (Rows(name, shapes[name]),)
        count, *shape = shapes[name]
        return tuple(Rows(name, tuple(shape), place=Place(one, count)) for one in range(count))

    checkpoint = Checkpoint(folder)
    return Exported(folder, architecture, {n: Weight(checkpoint, pieces(n)) for n in tensors})
