"""Runs one piece of the model at a time, through the builder's own graphs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.artifact import WEIGHTS, Precision
from onnxmill.engine.runners.session import register_library, session_options
from onnxmill.exporting.native.exporter import Exported, write_small_tensors
from onnxmill.exporting.native.schemes import Scheme, choose_scheme, widest_scheme
from onnxmill.exporting.native.weights_file import StackRounding, WeightsWriter, rounding_of
from onnxmill.families.architecture import Architecture
from onnxmill.families.weights import Weight
from onnxmill.graph import pieces
from onnxmill.graph.index import StoredMatrix, WeightIndex
from onnxmill.graph.linear import Products
from onnxmill.graph.steps import LayerStep, layer_steps
from onnxmill.kernels.library import usable_library
from onnxmill.kernels.products import PackedMatrices
from onnxmill.quantize.rotation import Floats

_BATCH_TOKENS = 1024

Arrays: TypeAlias = Mapping[str, NDArray[Any]]  # by their names in `graph.pieces`
_Run: TypeAlias = Callable[[Arrays], dict[str, NDArray[Any]]]


class Batch(NamedTuple):
    """The decoder's stream for some rows of equal length."""

    hidden: Floats  # [tokens, hidden size]
    x: Floats  # [tokens, the next step's inputs]
    others: Arrays

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        others = dict(arrays)
        return cls(others.pop("hidden"), others.pop("x"), others)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"hidden": self.hidden, "x": self.x, **self.others}


class Routes(NamedTuple):
    """Both are [tokens, active]."""

    chosen: NDArray[np.int64]
    weights: Floats

    def to(self, expert: int) -> tuple[NDArray[np.intp], Floats]:
        """Its tokens, and their weights as a column."""
        tokens, ranks = np.nonzero(self.chosen == expert)
        return tokens, self.weights[tokens, ranks, None]


class Workbench:
    """Its weights file holds all that calibration leaves alone, and after that the matrices of
    one step, or of one expert."""

    def __init__(
        self, exported: Exported, folder: Path, file: BinaryIO, precision: Precision
    ) -> None:
        self._exported, self._architecture = exported, exported.architecture
        self._folder, self._file = folder, file
        writer = WeightsWriter(file)
        fitted = {name for step in layer_steps(self._architecture) for name in step.matrices}
        matrices = {
            name: writer.matrix(name, weight, choose_scheme(name, weight.shape[1], precision))
            for name, weight in exported.weights.items()
            if len(weight.shape) == 2 and name not in fitted
        }
        self._index = WeightIndex(matrices, write_small_tensors(exported, writer, half=False))
        self._lasting_bytes = file.tell()
        self._options = session_options(None, None)
        # NumPy's threads need the cores between calls.
        self._options.add_session_config_entry("session.force_spinning_stop", "1")
        self._library = usable_library()
        if self._library:
            register_library(self._options, self._library.path)

    def embed(self, rows: NDArray[np.int64]) -> list[Batch]:
        run = self._load(pieces.embedding_graph(self._architecture, self._index))
        return [
            Batch.of(
                run({"input_ids": ids}) | {"token_ids": ids.ravel(), "mask": np.ones_like(ids)}
            )
            for ids in np.array_split(rows, min(len(rows), -(-rows.size // _BATCH_TOKENS)))
        ]

    def advance(
        self,
        step: LayerStep,
        batches: list[Batch],
        roundings: Mapping[str, StackRounding] = {},
        quick: bool = False,
    ) -> None:
        """Take the batches through the step, in place. A matrix with no rounding is exact.

        If `quick`, the products are our kernels', where those run. They round their inputs, and a
        matrix with no rounding gets 8 bits. The error is a tenth of what 4 bits have.
        """
        if step.role == "experts":
            matrices = {}
            extras = [{"routed": sums} for sums in self._routed(step, batches, roundings, quick)]
        else:
            weights = {name: self._exported.weights[name] for name in step.matrices}
            matrices, extras = self._store(weights, roundings, 0, quick), [{}] * len(batches)
        run = self._load_with(matrices, self._index, partial(pieces.step_graph, step=step), quick)
        for number, (batch, extra) in enumerate(zip(batches, extras, strict=True)):
            batches[number] = Batch.of(batch.arrays | run(batch.arrays | extra))

    def routes(self, step: LayerStep, batches: list[Batch]) -> list[Routes]:
        run = self._load(pieces.routing_graph(self._architecture, self._index, step.layer))
        return [Routes(**run(batch.arrays)) for batch in batches]

    def through_expert(
        self,
        step: LayerStep,
        expert: int,
        inputs: Iterable[Floats],
        roundings: Mapping[str, StackRounding],
        quick: bool,
        whole: bool = True,
    ) -> list[Floats]:
        """Its outputs, or unless `whole`, what its `down` multiplies."""
        names = step.matrices if whole else step.matrices[:-1]
        stacks = {name: self._exported.experts(name) for name in names}
        weights = {name: stack[expert] for name, stack in stacks.items()}
        matrices = self._store(weights, roundings, expert, quick)
        biases = {
            bias.name: bias.share(expert, len(stack))
            for name, stack in stacks.items()
            if (bias := self._index.tensors.get(f"{name}.bias"))
        }
        piece = partial(pieces.expert_graph, layer=step.layer, whole=whole)
        run = self._load_with(matrices, replace(self._index, tensors=biases), piece, quick)
        return [run({"x": x})["x"] for x in inputs]

    def logits(self, batches: list[Batch]) -> Iterator[Floats]:
        run = self._load(pieces.head_graph(self._architecture, self._index))
        return (run(batch.arrays)["logits"] for batch in batches)

    def _routed(
        self,
        step: LayerStep,
        batches: list[Batch],
        roundings: Mapping[str, StackRounding],
        quick: bool,
    ) -> list[Floats]:
        """The weighted sum of each token's experts."""
        routes, sums = self.routes(step, batches), [np.zeros_like(one.hidden) for one in batches]
        for expert in np.unique(np.concatenate([route.chosen for route in routes])).tolist():
            shares = [
                (batch.x, total, tokens, weights)
                for batch, total, route in zip(batches, sums, routes, strict=True)
                for tokens, weights in [route.to(expert)]
                if len(tokens)
            ]
            inputs = (x[tokens] for x, _, tokens, _ in shares)
            outputs = self.through_expert(step, expert, inputs, roundings, quick)
            for (_, total, tokens, weights), output in zip(shares, outputs, strict=True):
                total[tokens] += weights * output
        return sums

    def _store(
        self,
        weights: Mapping[str, Weight],
        roundings: Mapping[str, StackRounding],
        expert: int,
        quick: bool,
    ) -> dict[str, StoredMatrix]:
        """These matrices take the place of the last ones."""
        self._file.truncate(self._file.seek(self._lasting_bytes))
        writer, matrices = WeightsWriter(self._file), {}
        for name, weight in weights.items():
            unrounded: Scheme = (
                widest_scheme(weight.shape[1]) if quick and self._library else "fp32"
            )
            rounding = rounding_of(expert, roundings.get(name, unrounded))
            matrices[name] = writer.matrix(name, weight, rounding)
        self._file.flush()
        return matrices

    def _load_with(
        self,
        matrices: dict[str, StoredMatrix],
        index: WeightIndex,
        piece: Callable[[Architecture, WeightIndex, pieces.MakeProducts], ir.Model],
        quick: bool,
    ) -> _Run:
        index = replace(index, matrices=index.matrices | matrices)
        if not (quick and self._library and matrices):
            return self._load(piece(self._architecture, index, Products))
        threads = self._options.intra_op_num_threads
        packed = PackedMatrices(self._library, self._folder / WEIGHTS, matrices, threads)
        graph = piece(self._architecture, index, packed.products)
        graph.graph.inputs.extend(packed.inputs)
        run = self._load(graph)
        return lambda arrays: run({**arrays, **packed.feeds})

    def _load(self, graph: ir.Model) -> _Run:
        self._file.flush()
        path = self._folder / "piece.onnx"
        ir.save(graph, path)
        session = ort.InferenceSession(path, self._options, ["CPUExecutionProvider"])
        names = [output.name.removeprefix(pieces.NEXT) for output in session.get_outputs()]

        def run(arrays: Arrays) -> dict[str, NDArray[Any]]:
            feeds = {one.name: arrays[one.name] for one in session.get_inputs()}
            # Copied, since an output would keep all of the session's working memory alive.
            return dict(zip(names, map(np.copy, session.run(None, feeds)), strict=True))

        return run


@contextmanager
def open_workbench(
    exported: Exported, parent: Path, precision: Precision = "int4"
) -> Iterator[Workbench]:
    """`precision` is that of the token tables."""
    with (
        TemporaryDirectory(dir=parent) as folder,
        (Path(folder) / WEIGHTS).open("wb") as file,
    ):
        yield Workbench(exported, Path(folder), file, precision)
