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
from onnxmill.graph.index import WeightIndex
from onnxmill.graph.steps import LayerStep, layer_steps
from onnxmill.kernels.library import usable_library
from onnxmill.kernels.pieces import KernelOperators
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

    def first_rows(self, count: int) -> Self:
        mask = self.others["mask"][:count]  # All else has a row for each token.
        return self.of(
            {name: one[: mask.size] for name, one in self.arrays.items()} | {"mask": mask}
        )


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
        file.flush()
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

        If `quick`, our kernels multiply and attend, where they run. They round a product's input,
        and a matrix with no rounding gets 8 bits. The error is a tenth of what 4 bits have.
        """
        if step.role == "experts":
            weights = {}
            extras = [{"routed": sums} for sums in self._routed(step, batches, roundings, quick)]
        else:
            weights = {name: self._exported.weights[name] for name in step.matrices}
            extras = [{}] * len(batches)
        piece = partial(pieces.step_graph, step=step)
        run = self._load_with(weights, roundings, 0, self._index, piece, quick)
        for number, (batch, extra) in enumerate(zip(batches, extras, strict=True)):
            batches[number] = Batch.of(batch.arrays | run(batch.arrays | extra))

    def multiplier(self, name: str) -> Callable[[Floats], Floats]:
        """By that matrix, as quickly as `advance` can. It lasts until other matrices are used."""
        weights = {name: self._exported.weights[name]}
        piece = partial(pieces.product_graph, matrix=name)
        run = self._load_with(weights, {}, 0, self._index, piece, quick=True)
        return lambda x: run({"x": x})["x"]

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
        biases = {
            bias.name: bias.share(expert, len(stack))
            for name, stack in stacks.items()
            if (bias := self._index.tensors.get(f"{name}.bias"))
        }
        piece = partial(pieces.expert_graph, layer=step.layer, whole=whole)
        index = replace(self._index, tensors=biases)
        run = self._load_with(weights, roundings, expert, index, piece, quick)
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

    def _load_with(
        self,
        weights: Mapping[str, Weight],
        roundings: Mapping[str, StackRounding],
        expert: int,
        index: WeightIndex,
        piece: Callable[[Architecture, WeightIndex, pieces.Operators], ir.Model],
        quick: bool,
    ) -> _Run:
        """These matrices take the place of the last ones in the file."""
        library = self._library if quick and weights else None
        self._file.truncate(self._file.seek(self._lasting_bytes))
        writer, matrices = WeightsWriter(self._file), dict(index.matrices)
        for name, weight in weights.items():
            unrounded: Scheme = widest_scheme(weight.shape[1]) if library else "fp32"
            rounding = rounding_of(expert, roundings.get(name, unrounded))
            matrices[name] = writer.matrix(name, weight, rounding)
        self._file.flush()

        index, operators = replace(index, matrices=matrices), pieces.STOCK
        if library:
            file, threads = self._folder / WEIGHTS, self._options.intra_op_num_threads
            operators = KernelOperators(library, file, self._architecture, index, weights, threads)
        run = self._load(piece(self._architecture, index, operators))
        return lambda arrays: run({**arrays, **operators.feeds(arrays.get("mask"))})

    def _load(self, graph: ir.Model) -> _Run:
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
