"""Our products and attention in a piece of the decoder, among stock operators that do the rest."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.families.architecture import Architecture
from onnxmill.graph.index import StoredMatrix, WeightIndex
from onnxmill.graph.linear import Products
from onnxmill.graph.pieces import Operators
from onnxmill.graph.rotary import rope_switch
from onnxmill.graph.tape import Tape
from onnxmill.kernels.library import Library
from onnxmill.kernels.memory import zeroed_bytes
from onnxmill.kernels.mixers import Mixers
from onnxmill.kernels.nodes import Nodes
from onnxmill.kernels.pages import PAGE_TOKENS, PageLayout
from onnxmill.kernels.states import StateLayout
from onnxmill.kernels.weights import pack_weights, read_tensor


class KernelOperators(Operators):
    """For one piece. Of the matrices in `index`, only those in `names` are multiplied by ours."""

    def __init__(
        self,
        library: Library,
        file: Path,
        architecture: Architecture,
        index: WeightIndex,
        names: Collection[str],
        threads: int,
    ) -> None:
        own = {name: index.matrices[name] for name in names}
        # With no tensors, since the piece adds the biases itself.
        packed = pack_weights(library, file, WeightIndex(own, {}), threads)
        read, target = partial(read_tensor, file), library.target_number
        self._nodes = Nodes(replace(index, matrices=own), packed.offsets, read, 0, target, threads)
        self._architecture, self._weights = architecture, packed.data
        self._pages: PageLayout | None = None

    @property
    def inputs(self) -> Collection[ir.Value]:
        return self._nodes.inputs.values()

    def products(self, tape: Tape) -> Products:
        return _KernelProducts(replace(self._nodes, tape=tape))

    def attention(self, tape: Tape, layer: int, qkv: ir.Value) -> ir.Value:
        nodes, mixer = replace(self._nodes, tape=tape), self._architecture.attentions[layer]
        self._pages = PageLayout({layer: (mixer.kv_heads, mixer.head_size)}, int8=False)
        mixers = Mixers(nodes, self._architecture, self._pages, StateLayout({}))
        already_normed = replace(mixer, head_norms=False, joint_norms=False, value_norm=False)
        return mixers.attend(layer, already_normed, qkv, nodes.input("chunks"))

    def feeds(self, mask: NDArray[Any] | None) -> dict[str, NDArray[Any]]:
        """For `inputs`. Only attention needs the mask, whose rows must have no padding."""
        if not self._pages:
            return {"weights": self._weights}
        assert mask is not None
        (rows, length), nodes = mask.shape, self._nodes
        pages, switch = -(-length // PAGE_TOKENS), rope_switch(self._architecture) or 0
        chunks = [(length, 0, row * pages, switch if length > switch else 0) for row in range(rows)]
        tables = nodes.inputs.keys() & nodes.index.tensors
        return {
            "weights": self._weights,
            "chunks": np.array(chunks, np.int32),
            "pages": np.arange(rows * pages, dtype=np.int32),
            "cache": zeroed_bytes(rows * pages * self._pages.page_bytes).reshape(rows * pages, -1),
            **{name: nodes.read(nodes.index.tensors[name]) for name in tables},
        }


class _KernelProducts(Products):
    def __init__(self, nodes: Nodes) -> None:
        super().__init__(nodes.tape)
        self._nodes = nodes
        self._names = {matrix: name for name, matrix in nodes.index.matrices.items()}

    def __call__(self, x: ir.Value, matrix: StoredMatrix) -> ir.Value:
        name = self._names.get(matrix)
        return self._nodes.linear(name, x) if name else super().__call__(x, matrix)
