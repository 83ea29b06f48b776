"""Our `Linear` for some of a graph's products, among stock operators that do all the rest."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxmill.graph.index import StoredMatrix, WeightIndex
from onnxmill.graph.linear import Products
from onnxmill.graph.tape import Tape
from onnxmill.kernels.library import Library
from onnxmill.kernels.nodes import Nodes
from onnxmill.kernels.weights import pack_weights, read_tensor


class PackedMatrices:
    """A graph that is built with its `products` also needs its `inputs`, fed with `feeds`."""

    def __init__(
        self, library: Library, file: Path, matrices: Mapping[str, StoredMatrix], threads: int
    ) -> None:
        index = WeightIndex(dict(matrices), {})
        packed, read = pack_weights(library, file, index, threads), partial(read_tensor, file)
        self._nodes = Nodes(index, packed.offsets, read, 0, library.target_number, threads)
        self.inputs, self.feeds = self._nodes.inputs.values(), {"weights": packed.data}

    def products(self, tape: Tape) -> Products:
        return _KernelProducts(replace(self._nodes, tape=tape))


class _KernelProducts(Products):
    def __init__(self, nodes: Nodes) -> None:
        super().__init__(nodes.tape)
        self._nodes = nodes
        self._names = {matrix: name for name, matrix in nodes.index.matrices.items()}

    def __call__(self, x: ir.Value, matrix: StoredMatrix) -> ir.Value:
        name = self._names.get(matrix)
        return self._nodes.linear(name, x) if name else super().__call__(x, matrix)
