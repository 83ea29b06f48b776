"""Records ONNX nodes with readable names, so that graph code is plain functions of values."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.artifact import WEIGHTS
from onnxmill.graph.index import StoredTensor

OPSET = 21  # the first with 4-bit tensors
_IR_VERSION = 10

# A Python float becomes a constant of the tape's float type; an int or a list, an int64 one.
Operand: TypeAlias = ir.Value | StoredTensor | NDArray[Any] | np.generic | float | list[int] | None


class Tape:
    def __init__(self, float_type: ir.DataType = ir.DataType.FLOAT, prefix: str = "") -> None:
        """`prefix` starts every name, for nodes that will join another graph."""
        self.float_type = float_type
        self._tape = ir.tape.Tape()
        self._recording = self._tape  # or a subgraph's own
        self._prefix = self._scope = prefix
        self._names: Counter[str] = Counter()
        self._initializers: dict[object, ir.Value] = {}

    @property
    def nodes(self) -> Sequence[ir.Node]:
        return self._tape.nodes

    @property
    def initializers(self) -> Sequence[ir.Value]:
        return self._tape.initializers

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._scope = self._scope, f"{self._prefix}{name}/"
        try:
            yield
        finally:
            self._scope = outer

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.ops(1, op_type, *inputs, **attributes)[0]

    def ops(
        self, outputs: int, op_type: str, *inputs: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        """A node with several outputs. Other domains' operators are written `domain.Name`."""
        domain, _, op_type = op_type.rpartition(".")
        self._names[self._scope + op_type] += 1
        name = f"{self._scope}{op_type}_{self._names[self._scope + op_type]}"
        return self._recording.op_multi_out(
            op_type,
            [None if operand is None else self.value(operand) for operand in inputs],
            {key: value for key, value in attributes.items() if value is not None},
            domain=domain,
            name=name,
            outputs=[ir.Value(name=f"{name}:{position}") for position in range(outputs)],
        )

    def choose(
        self,
        condition: ir.Value,
        then: Callable[[], Sequence[ir.Value]],
        otherwise: Callable[[], Sequence[ir.Value]],
        types: Sequence[ir.DataType],
    ) -> Sequence[ir.Value]:
        """An If node, whose outputs have these types."""
        branches = {
            name: self._subgraph([], record, types)
            for name, record in (("then_branch", then), ("else_branch", otherwise))
        }
        return self.ops(len(types), "If", condition, **branches)

    def joined(
        self, count: ir.Value, piece: Callable[[ir.Value], ir.Value], empty: NDArray[Any]
    ) -> ir.Value:
        """A Loop node that appends `piece(index)` to `empty`, for each index below `count`."""
        shape = ["joined", *empty.shape[1:]]
        index = ir.val(f"{self._scope}index", ir.DataType.INT64, [])
        going = ir.val(f"{self._scope}going", ir.DataType.BOOL, [])
        so_far = ir.val(f"{self._scope}so_far", self.float_type, ir.Shape(shape))

        def record() -> list[ir.Value]:
            return [self.op("Identity", going), self.op("Concat", so_far, piece(index), axis=0)]

        body = self._subgraph([index, going, so_far], record, [ir.DataType.BOOL, self.float_type])
        return self.op("Loop", count, np.True_, empty, body=body)

    def stacked(
        self, count: ir.Value, piece: Callable[[ir.Value], ir.Value], width: int
    ) -> ir.Value:
        """As `joined`, for many pieces of [rows, width]: each is copied once, at the end."""
        pieces = ir.SequenceType(ir.TensorType(self.float_type))
        index = ir.val(f"{self._scope}index", ir.DataType.INT64, [])
        going = ir.val(f"{self._scope}going", ir.DataType.BOOL, [])
        so_far = ir.Value(name=f"{self._scope}so_far", type=pieces)

        def record() -> list[ir.Value]:
            longer = self.op("SequenceInsert", so_far, piece(index))
            longer.type = pieces
            return [self.op("Identity", going), longer]

        body = self._subgraph([index, going, so_far], record, [ir.DataType.BOOL, self.float_type])
        # An empty sequence cannot be concatenated.
        nothing = self.op("SequenceConstruct", np.zeros((0, width), self.float_type.numpy()))
        return self.op(
            "ConcatFromSequence", self.op("Loop", count, np.True_, nothing, body=body), axis=0
        )

    def _subgraph(
        self,
        inputs: list[ir.Value],
        record: Callable[[], Sequence[ir.Value]],
        types: Sequence[ir.DataType],
    ) -> object:
        """An attribute. What `record` makes cannot be used outside it, except for constants."""
        outer, self._recording = self._recording, ir.tape.Tape()
        outputs = record()
        for output, dtype in zip(outputs, types, strict=True):
            output.dtype = dtype
        nodes, self._recording = self._recording.nodes, outer
        return ir.Graph(inputs, outputs, nodes=nodes, name="subgraph")

    def value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, StoredTensor):
            return self._stored(operand)
        if type(operand) is float:
            return self._constant(np.array(operand, self.float_type.numpy()))
        if isinstance(operand, int | list):
            return self._constant(np.array(operand, np.int64))
        return self._constant(np.asarray(operand))

    def cast(self, operand: Operand, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", operand, to=dtype)

    def floats(self, tensor: StoredTensor) -> ir.Value:
        """A small stored tensor in the tape's float type."""
        if tensor.dtype == self.float_type:
            return self.value(tensor)
        return self.cast(tensor, self.float_type)

    def model(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
        opsets = {"": OPSET} | {node.domain: 1 for node in self.nodes if node.domain}
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=self.nodes,
            initializers=self.initializers,
            opset_imports=opsets,
            name="decoder",
        )
        return ir.Model(graph, ir_version=_IR_VERSION, producer_name="onnxmill")

    def _constant(self, array: NDArray[Any]) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._initializers:
            name = f"{self._prefix}constant_{len(self._initializers)}"
            self._initializers[key] = self._tape.initializer(ir.tensor(array), name)
        return self._initializers[key]

    def _stored(self, tensor: StoredTensor) -> ir.Value:
        if tensor not in self._initializers:
            external = ir.ExternalTensor(
                WEIGHTS,
                tensor.offset,
                tensor.length,
                tensor.dtype,
                shape=ir.Shape(tensor.shape),
                name=tensor.name,
            )
            self._initializers[tensor] = self._tape.initializer(external)
        return self._initializers[tensor]
