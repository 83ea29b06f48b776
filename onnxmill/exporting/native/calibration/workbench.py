"""Runs one piece of the model at a time, through the builder's own graphs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import WEIGHTS
from onnxmill.engine.runners.session import session_options
from onnxmill.exporting.native.exporter import Exported, write_small_tensors
from onnxmill.exporting.native.schemes import TOKEN_TABLES, Scheme, block_scheme
from onnxmill.exporting.native.weights_file import Rounded, WeightsWriter
from onnxmill.graph.decoder import LayerStep
from onnxmill.graph.index import StoredMatrix, WeightIndex
from onnxmill.graph.pieces import embedding_graph, head_graph, step_graph
from onnxmill.quantize.rotation import Floats

_BATCH_TOKENS = 1024


class Batch(NamedTuple):
    """The decoder's stream for some rows of equal length."""

    hidden: Floats  # [tokens, hidden size]
    x: Floats  # [tokens, the next step's inputs]
    mask: NDArray[np.int64]  # [rows, length]


class Workbench:
    """Its weights file holds the norms and token tables, and after them one step's matrices."""

    def __init__(self, exported: Exported, folder: Path, file: BinaryIO) -> None:
        self._architecture, self._weights = exported.architecture, exported.weights
        self._folder, self._file = folder, file
        writer = WeightsWriter(file)
        tables = {
            name: writer.matrix(name, weight, block_scheme(name, weight.shape[1]))
            for name, weight in self._weights.items()
            if name in TOKEN_TABLES
        }
        self._index = WeightIndex(tables, write_small_tensors(exported, writer, half=False))
        self._lasting_bytes = file.tell()
        self._options = session_options(None, None)
        # NumPy's threads need the cores between calls.
        self._options.add_session_config_entry("session.force_spinning_stop", "1")

    def embed(self, rows: NDArray[np.int64]) -> list[Batch]:
        session = self._session(embedding_graph(self._architecture, self._index))
        batches = []
        for ids in np.array_split(rows, min(len(rows), -(-rows.size // _BATCH_TOKENS))):
            hidden, x = session.run(None, {"input_ids": ids})
            batches.append(Batch(hidden, x, np.ones_like(ids)))
        return batches

    def advance(
        self,
        step: LayerStep,
        batches: list[Batch],
        encodings: Mapping[str, Scheme | Rounded] = {},
        in_int8: bool = False,
    ) -> None:
        """Take the batches through the step, in place. A matrix with no encoding is exact.

        `in_int8` rounds the products again, for speed, with a tenth of the error that 4 bits have.
        """
        self._file.truncate(self._file.seek(self._lasting_bytes))
        writer = WeightsWriter(self._file)
        matrices: dict[str, StoredMatrix] = {}
        for name in step.matrices:
            weight, encoding = self._weights[name], encodings.get(name, "fp32")
            if in_int8:
                rows = encoding.rows() if isinstance(encoding, Rounded) else weight.blocks()
                matrices[name] = writer.int8_matrix(name, weight.shape, rows)
            else:
                matrices[name] = writer.matrix(name, weight, encoding)
        index = WeightIndex(matrices, self._index.tensors)
        session = self._session(step_graph(self._architecture, index, step))
        for number, batch in enumerate(batches):
            # Copied, since an output would keep all of the session's working memory alive.
            hidden, x = map(np.copy, session.run(None, batch._asdict()))
            batches[number] = Batch(hidden, x, batch.mask)

    def logits(self, batches: list[Batch]) -> Iterator[Floats]:
        session = self._session(head_graph(self._architecture, self._index))
        return (session.run(None, {"x": batch.x})[0] for batch in batches)

    def _session(self, graph: ir.Model) -> ort.InferenceSession:
        self._file.flush()
        ir.save(graph, self._folder / "piece.onnx")
        return ort.InferenceSession(
            self._folder / "piece.onnx", self._options, ["CPUExecutionProvider"]
        )


@contextmanager
def open_workbench(exported: Exported, parent: Path) -> Iterator[Workbench]:
    with (
        TemporaryDirectory(dir=parent) as folder,
        (Path(folder) / WEIGHTS).open("wb") as file,
    ):
        yield Workbench(exported, Path(folder), file)
