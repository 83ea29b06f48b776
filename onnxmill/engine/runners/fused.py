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
from onnxmill.kernels.decoder import FusedDecoder
from onnxmill.kernels.library import load_library
from onnxmill.kernels.mixers import Mixers
from onnxmill.kernels.nodes import Nodes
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
        pages = PageLayout(spec.kv_shapes, index.has_int8_cache)
        states = StateLayout(spec.state_shapes)
        nodes = Nodes(
            index, weights.offsets, read, architecture.norm_epsilon, library.target_number, threads
        )
        mixers = Mixers(nodes, architecture, pages, states)
        model = FusedDecoder(nodes, architecture, mixers).model()
        register_library(options, library.path)
        self._session = ort.InferenceSession(
            ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"]
        )
        self._input_names = set(nodes.inputs)
        tables = {name: read(index.tensors[name]) for name in nodes.inputs.keys() & index.tensors}
        constants = {"weights": weights.data, **tables}
        self._constants = {name: _shared(array) for name, array in constants.items()}
        self._rope_switch = spec.rope_switch or 0
        self.page_bytes, self.state_floats = pages.page_bytes, states.floats

    def run(
        self,
        cache: NDArray[np.uint8],
        chunks: Sequence[Chunk],
        tables: Sequence[Sequence[int]],
        states: NDArray[np.float32] | None = None,
        slots: Sequence[int] = (),
    ) -> Logits:
        """Writes to `cache`, and to each chunk's slot of `states`, [slots, state_floats]."""
        tokens, pages, wanted = list[int](), list[int](), list[int]()
        described, wanted_chunks = list[int](), list[int]()
        for (row, own, past, scored, _), table in zip(chunks, tables, strict=True):
            places = (len(pages), self._rope_switch * row.long_rope)
            described += (len(own), past, *places)
            if scored:
                wanted_chunks += (scored, past + len(own) - scored, *places)
            tokens += own
            pages += table
            wanted += range(len(tokens) - scored, len(tokens))
        lists = {"tokens": tokens, "pages": pages, "slots": slots, "wanted": wanted}
        rows = {"chunks": described, "wanted_chunks": wanted_chunks}
        written = {"cache": cache, "states": states}
        inputs = {
            **{name: np.array(values, np.int32) for name, values in lists.items()},
            **{name: np.array(values, np.int32).reshape(-1, 4) for name, values in rows.items()},
            **{name: _shared(array) for name, array in written.items() if array is not None},
        }
        needed = {name: value for name, value in inputs.items() if name in self._input_names}
        logits: Logits
        [logits] = self._session.run(None, needed | self._constants)
        return logits
