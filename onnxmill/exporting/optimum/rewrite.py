"""Gives a traced graph onnxmill's rotated int8. It finds products, and knows no architecture."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxmill.config.optimum import OptimumSettings
from onnxmill.errors import UnsupportedModelError
from onnxmill.graph.linear import int8_product
from onnxmill.graph.tape import Tape
from onnxmill.progress import Progress, silent
from onnxmill.quantize.int8 import quantize_int8


def rewrite_to_int8(
    model: ir.Model, settings: OptimumSettings, progress: Progress = silent
) -> None:
    """Replace, in place, each MatMul or Gemm whose right operand is a stored matrix."""
    graph = model.graph
    products = [(node, weight) for node in graph if (weight := _weight_of(node)) is not None]
    excluded = settings.excluded(str(node.name) for node, _ in products)
    products = [(node, weight) for node, weight in products if node.name not in excluded]
    if not products:
        raise UnsupportedModelError(
            "The graph has no weight product left to quantize. Export it with --precision fp32."
        )

    tape = Tape(prefix="int8/")
    for done, (node, weight) in enumerate(products, start=1):
        first = len(tape.nodes)
        with tape.scope(str(node.name).strip("/")):
            result = _quantized_product(tape, graph, node, weight)
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], tape.nodes[first:], node.outputs, [result]
        )
        progress("Quantizing", done, len(products))
    for constant in tape.initializers:
        graph.register_initializer(constant)
    graph.opset_imports["com.microsoft"] = 1
    RemoveUnusedNodesPass()(model)


def _weight_of(node: ir.Node) -> NDArray[np.float32] | None:
    """[outputs, inputs], if the node multiplies activations by a stored matrix."""
    if node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA"):
        return None
    matrix = _stored_matrix(node.inputs[1])
    return matrix if matrix is None or node.attributes.get_int("transB") else matrix.T


def _stored_matrix(value: ir.Value | None) -> NDArray[np.float32] | None:
    """Looks through the Identity and Transpose nodes by which exporters share a tied tensor."""
    if value is None:
        return None
    if (tensor := value.const_value) is not None:
        return (
            tensor.numpy() if tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2 else None
        )
    source = value.producer()
    if source is None or source.op_type not in ("Identity", "Transpose"):
        return None
    matrix = _stored_matrix(source.inputs[0])
    if matrix is None or source.op_type == "Identity":
        return matrix
    return matrix.transpose(source.attributes.get_ints("perm"))


def _quantized_product(
    tape: Tape, graph: ir.Graph, node: ir.Node, weight: NDArray[np.float32]
) -> ir.Value:
    def store(role: str, array: NDArray[np.generic]) -> ir.Value:
        value = ir.Value(name=f"{node.name}.{role}", const_value=ir.tensor(array))
        graph.register_initializer(value)
        return value

    outputs, width = weight.shape
    codes, scales = quantize_int8(weight)
    scales = scales * np.float32(node.attributes.get_float("alpha", 1.0))
    x, _, *bias = node.inputs
    assert x is not None
    # [..., width] -> [tokens, outputs]
    y = int8_product(tape, x, store("codes", codes), store("scales", scales), width)

    if node.op_type == "MatMul":
        leading = tape.op("Shape", x, end=-1)
        return tape.op("Reshape", y, tape.op("Concat", leading, [outputs], axis=0))
    if bias and bias[0] is not None:
        return tape.op("Add", y, tape.op("Mul", bias[0], node.attributes.get_float("beta", 1.0)))
    return y
