"""The decoder in our operators: five to a layer. It is built at load, and never stored.

Its inputs are
    tokens   int32 [tokens]: the chunks, end to end
    chunks   int32 [chunks, 4]: length, tokens cached, first entry in `pages`, first RoPE row
    pages    int32: each row's page numbers, end to end
    wanted   int32: the tokens that get logits
    cache    uint8 [pages, page bytes], which it writes to
and `weights`, `cos` and `sin`, which are inputs so that ONNX Runtime makes no copy of them.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxmill.families.architecture import Architecture, DenseMlp
from onnxmill.graph.index import BlockMatrix, StoredTensor, WeightIndex, cache_scale_names
from onnxmill.graph.tape import Operand, Tape
from onnxmill.kernels.pages import PageLayout

_INT32, _UINT8, _FLOAT = ir.DataType.INT32, ir.DataType.UINT8, ir.DataType.FLOAT
_INPUTS = {
    **dict.fromkeys(("tokens", "chunks", "pages", "wanted"), _INT32),
    **{"cache": _UINT8, "weights": _UINT8, "cos": _FLOAT, "sin": _FLOAT},
}


class Activation(IntEnum):
    """As in c/target.h."""

    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    GEGELU = 4
    SOFTCAP = 5


@dataclass
class FusedDecoder:
    architecture: Architecture
    index: WeightIndex
    offsets: dict[str, int]  # of the packed matrices
    read: Callable[[StoredTensor], NDArray[Any]]
    page_layout: PageLayout
    target: int
    threads: int

    _tape: Tape = field(default_factory=Tape)
    _inputs: dict[str, ir.Value] = field(
        default_factory=lambda: {name: ir.val(name, dtype) for name, dtype in _INPUTS.items()}
    )

    def model(self) -> ir.Model:
        architecture, inputs = self.architecture, self._inputs
        hidden = self._op(
            "LookUp",
            *(inputs["tokens"], inputs["weights"]),
            matrix=self.offsets["embedding"],
            scale=float(architecture.embedding_scale),
        )
        for number, layer in enumerate(architecture.layers):
            name = f"layers.{number}"
            qkv = self._linear(f"{name}.qkv", hidden, norm=f"{name}.attention_norm")
            x = self._attend(number, qkv)
            if number == len(architecture.layers) - 1:
                # The other tokens have left their keys and values, and nothing else reads them.
                hidden, x = (self._tape.op("Gather", v, inputs["wanted"]) for v in (hidden, x))
            hidden = self._add(hidden, f"{name}.attention_out", x, f"{name}.attention_out_norm")
            x = self._gated(name, layer.mlp, hidden)
            hidden = self._add(hidden, f"{name}.down", x, f"{name}.mlp_out_norm")
        logits = self._head(hidden)
        logits.name, logits.dtype = "logits", _FLOAT
        return self._tape.model(list(inputs.values()), [logits])

    def _attend(self, number: int, qkv: ir.Value) -> ir.Value:
        mixer, name = self.architecture.layers[number].mixer, f"layers.{number}"
        small = (*cache_scale_names(number), f"{name}.query_norm", f"{name}.key_norm")
        with self._tape.scope(f"{name}.attention"):
            return self._op(
                "PagedAttention",
                qkv,
                *(self._inputs[key] for key in ("cache", "chunks", "pages", "cos", "sin")),
                *map(self._vector, small),
                heads=mixer.heads,
                kv_heads=mixer.kv_heads,
                offset=self.page_layout.offset(number),
                scale=float(mixer.scale),
                softcap=float(mixer.softcap or 0),
                epsilon=self.architecture.norm_epsilon,
                window=mixer.window,
                **(asdict(mixer.sparsity) if mixer.sparsity else {}),
            )

    def _gated(self, layer: str, mlp: DenseMlp, hidden: ir.Value) -> ir.Value:
        return self._linear(
            f"{layer}.gate",
            hidden,
            norm=f"{layer}.mlp_norm",
            up=f"{layer}.up",
            activation=Activation[mlp.activation.upper()],
            limit=mlp.limit,
        )

    def _add(self, hidden: ir.Value, matrix: str, x: ir.Value, norm: str) -> ir.Value:
        if not self.architecture.branch_norms:
            return self._linear(matrix, x, residual=hidden)
        branch, epsilon = self._linear(matrix, x), self.architecture.norm_epsilon
        return self._op("AddNorm", branch, hidden, *self._norm(norm), epsilon=epsilon)

    def _head(self, hidden: ir.Value) -> ir.Value:
        architecture, cap = self.architecture, self.architecture.logit_softcap
        logits = self._linear(
            "embedding" if architecture.tied_head else "head",
            hidden,
            norm="final_norm",
            scale=architecture.logit_scale,
            activation=Activation.SOFTCAP if cap else Activation.IDENTITY,
            limit=cap,
        )
        if not architecture.masked_token_ids:
            return logits
        masked = np.isin(np.arange(architecture.vocab_size), architecture.masked_token_ids)
        return self._tape.op("Where", masked, np.finfo(np.float32).min, logits)

    def _linear(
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
        with self._tape.scope(matrix):
            return self._op(
                "Linear",
                *(x, self._inputs["weights"]),
                *(self._norm(norm) if norm else (None, None)),
                *(self._balance(matrix), self._balance(up) if up else None, residual),
                matrix=self.offsets[matrix],
                up_matrix=self.offsets[up] if up else None,
                epsilon=self.architecture.norm_epsilon,
                scale=float(scale),
                activation=int(activation),
                limit=float(limit or 0),
            )

    def _norm(self, name: str) -> tuple[Operand, Operand]:
        return self._floats(self.index.tensors[name]), self._vector(f"{name}.bias")

    def _balance(self, name: str) -> Operand:
        matrix = self.index.matrices[name]
        return self._floats(matrix.balance if isinstance(matrix, BlockMatrix) else None)

    def _vector(self, name: str) -> Operand:
        return self._floats(self.index.tensors.get(name))

    def _floats(self, tensor: StoredTensor | None) -> Operand:
        return np.array(self.read(tensor), np.float32) if tensor else None

    def _op(self, name: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self._tape.op(
            f"onnxmill.{name}", *inputs, target=self.target, threads=self.threads, **attributes
        )
