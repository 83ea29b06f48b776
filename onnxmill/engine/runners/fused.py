"""Runs an artifact's weights on our own operators, over a cache of pages."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import WEIGHTS, ModelSpec
from onnxmill.engine.runners.interface import Chunk, Logits
from onnxmill.engine.runners.session import register_library
from onnxmill.graph.read_back import read_back
from onnxmill.graph.rotary import COS, SIN
from onnxmill.kernels.decoder import FusedDecoder
from onnxmill.kernels.library import load_library
from onnxmill.kernels.pages import PageLayout
from onnxmill.kernels.states import StateLayout
from onnxmill.kernels.weights import pack_weights, read_tensor

_shared = ort.OrtValue.ortvalue_from_numpy  # It copies nothing, and keeps the array alive.


class FusedGraph:
    def __init__(self, folder: Path, spec: ModelSpec, options: ort.SessionOptions) -> None:
        library, threads = load_library(), options.intra_op_num_threads
        architecture, index = read_back(folder, spec)
        read = partial(read_tensor, folder / WEIGHTS)
        weights = pack_weights(library, folder / WEIGHTS, index, threads)
        layout = PageLayout(spec.layers, spec.kv_heads, spec.head_size, index.has_int8_cache)
        model = FusedDecoder(
            architecture, index, weights.offsets, read, layout, library.target_number, threads
        ).model()
        register_library(options, library.path)
        self._session = ort.InferenceSession(
            ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self._constants = {
            "weights": _shared(weights.data),
            "cos": _shared(read(index.tensors[COS])),
            "sin": _shared(read(index.tensors[SIN])),
        }
        self._rope_switch = spec.rope_switch or 0
        self.page_bytes = layout.page_bytes
        self.state_floats = StateLayout(spec.state_shapes).floats

    def run(
        self,
        cache: NDArray[np.uint8],
        chunks: Sequence[Chunk],
        tables: Sequence[Sequence[int]],
        states: NDArray[np.float32] | None = None,
        slots: Sequence[int] = (),
    ) -> Logits:
        tokens, pages, wanted, described = list[int](), list[int](), list[int](), []
        for (row, own, past, scored, _), table in zip(chunks, tables, strict=True):
            described.append((len(own), past, len(pages), self._rope_switch * row.long_rope))
            tokens += own
            pages += table
            wanted += range(len(tokens) - scored, len(tokens))
        lists = {"tokens": tokens, "chunks": described, "pages": pages, "wanted": wanted}
        inputs = {name: np.array(values, np.int32) for name, values in lists.items()}
        logits: Logits
        [logits] = self._session.run(None, inputs | self._constants | {"cache": _shared(cache)})
        return logits
