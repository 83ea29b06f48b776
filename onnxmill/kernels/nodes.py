"""Records our operators, and finds their weights by name."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.families.architecture import DenseMlp, Experts
from onnxmill.graph.index import BlockMatrix, StoredMatrix, StoredTensor, WeightIndex
from onnxmill.graph.tape import Operand, Tape


class Activation(IntEnum):
    """As in c/target.h."""

    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    GEGELU = 4
    SOFTCAP = 5
    SIGMOID = 6


@dataclass
class Nodes:
    index: WeightIndex
    offsets: dict[str, int]  # of the packed matrices
    read: Callable[[StoredTensor], NDArray[Any]]
    epsilon: float
    target: int
    threads: int

    tape: Tape = field(default_factory=Tape)
    inputs: dict[str, ir.Value] = field(default_factory=dict)  # those that are in use

    def input(self, name: str, dtype: ir.DataType = ir.DataType.INT32) -> ir.Value:
        return self.inputs.setdefault(name, ir.val(name, dtype))

    def op(self, name: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.tape.op(
            f"onnxmill.{name}", *inputs, target=self.target, threads=self.threads, **attributes
        )

    def look_up(self, table: str, tokens: ir.Value, scale: float = 1) -> ir.Value:
        return self.op(
            "LookUp", tokens, self._weights, matrix=self.offsets[table], scale=float(scale)
        )

    def linear(
        self,
        matrix: str,
        x: ir.Value,
        norm: str | None = None,
        up: str | None = None,
        residual: ir.Value | None = None,
        scale: float = 1,
        activation: Activation = Activation.IDENTITY,
        limit: float | None = None,
    ) -> ir.Value:
        matrices = self.index.matrices
        with self.tape.scope(matrix):
            return self.op(
                "Linear",
                *(x, self._weights, *self._norm(norm)),
                *(self._balance(matrices[name]) if name else None for name in (matrix, up)),
                residual,
                matrix=self.offsets[matrix],
                up_matrix=self.offsets[up] if up else None,
                epsilon=self.epsilon,
                scale=float(scale),
                activation=int(activation),
                limit=float(limit or 0),
            )

    def gated(self, layer: str, mlp: DenseMlp, x: ir.Value, norm: str | None) -> ir.Value:
        """What the MLP's `down` multiplies."""
        activation = Activation[mlp.activation.upper()]
        return self.linear(
            f"{layer}.gate", x, norm, up=f"{layer}.up", activation=activation, limit=mlp.limit
        )

    def experts(
        self,
        layer: str,
        mlp: Experts,
        x: ir.Value,
        logits: ir.Value,
        norm: str | None,
        residual: ir.Value | None,
    ) -> ir.Value:
        gate, up, down = names = [f"{layer}.experts.{role}" for role in ("gate", "up", "down")]
        with self.tape.scope(f"{layer}.experts"):
            return self.op(
                "Experts",
                *(x, self._weights, logits, self.vector(f"{layer}.router_scales")),
                *self._norm(norm),
                *(self._balance(self.index.experts[name].stacked) for name in names),
                residual,
                matrix=self.offsets[gate],
                up_matrix=self.offsets[up],
                down_matrix=self.offsets[down],
                active=mlp.active,
                softmax_over_all=int(mlp.softmax_over_all),
                epsilon=self.epsilon,
                activation=int(Activation[mlp.each.activation.upper()]),
                limit=float(mlp.each.limit or 0),
            )

    def add_norm(self, norm: str, x: ir.Value, residual: ir.Value | None = None) -> ir.Value:
        return self.op("AddNorm", x, residual, *self._norm(norm), epsilon=self.epsilon)

    def vector(self, name: str) -> Operand:
        """None if the model has none of that name."""
        return self.floats(tensor) if (tensor := self.index.tensors.get(name)) else None

    def floats(self, tensor: StoredTensor) -> NDArray[np.float32]:
        return np.array(self.read(tensor), np.float32)

    @property
    def _weights(self) -> ir.Value:
        return self.input("weights", ir.DataType.UINT8)

    def _norm(self, name: str | None) -> tuple[Operand, Operand]:
        if name is None:
            return None, None
        return self.floats(self.index.tensors[name]), self.vector(f"{name}.bias")

    def _balance(self, matrix: StoredMatrix) -> Operand:
        balance = matrix.balance if isinstance(matrix, BlockMatrix) else None
        return self.floats(balance) if balance else None
