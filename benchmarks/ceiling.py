"""The machine's limit: a work's matrix operations at the best int8 rate of ONNX Runtime."""

import math
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from onnxmill.engine.row import shared_length
from onnxmill.engine.runners.session import session_options
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.schemes import is_token_table
from onnxmill.families.architecture import Experts

_WIDTH = 2048
_PRODUCT = f"""
    <ir_version: 10, opset_import: ["" : 21]>
    product (uint8[rows, {_WIDTH}] x) => (int32[rows, {_WIDTH}] y) {{ y = MatMulInteger(x, w) }}
"""


def best_int8_rate(threads: int) -> float:
    """Operations per second, with the weights already in the CPU's cache."""
    model = onnx.parser.parse_model(_PRODUCT)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((_WIDTH,) * 2, "i1"), "w"))
    session = ort.InferenceSession(model.SerializeToString(), session_options(None, threads))
    rates = []
    for rows in (96, 256, 1024) * 20:
        feed, start = {"x": np.ones((rows, _WIDTH), np.uint8)}, time.perf_counter()
        session.run(None, feed)
        rates.append(2 * rows * _WIDTH**2 / (time.perf_counter() - start))
    return max(rates)


def operations(model: Path, prompts: list[list[int]], lengths: list[int]) -> int:
    """In products with the weights, each shared prefix counted once. Attention is left out."""
    exported = native.export(model)
    mlps = (layer.mlp for layer in exported.architecture.layers)
    active = next((mlp.active / mlp.count for mlp in mlps if isinstance(mlp, Experts)), 1)
    layers = sum(
        round(math.prod(weight.shape) * (active if ".experts." in name else 1))
        for name, weight in exported.weights.items()
        if len(weight.shape) == 2 and not is_token_table(name)
    )
    head = math.prod(exported.weights["embedding"].shape)
    shared = sum(shared_length(*pair) for pair in pairwise(sorted(prompts)))
    tokens = sum(map(len, prompts)) - shared + sum(lengths) - len(lengths)
    return 2 * (tokens * layers + sum(lengths) * head)
