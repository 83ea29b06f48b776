"""Plans the fewest uncached PyTorch passes that give the expected logits for every trace."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxmill.gate.traces import Logits, Trace, read_logits

# Router logits that are closer than this may change places through float32 rounding alone.
NEAR_TIE = 1e-3


@dataclass(frozen=True)
class Tie:
    """A token whose last expert won by `margin`, and the `experts` that it would have otherwise."""

    layer: int
    position: int
    margin: float
    experts: tuple[int, ...]


@dataclass
class Pass:
    """One row for PyTorch, whose logits at `positions` (ascending) go to `file`."""

    tokens: list[int]
    positions: list[int]
    file: Path
    # For this many leading tokens, the residual stream goes to `stream_file` as well.
    stream_tokens: int = 0
    overruled: tuple[Tie, ...] = ()  # to be broken the other way

    @property
    def stream_file(self) -> Path:
        return self.file.with_suffix(".stream")


class ReferencePlan:
    """A causal model gives a row's prefix the same logits as the row, so such traces share a pass.

    LongRoPE is the exception: a row longer than `rope_switch` has other logits at every position.
    A trace that crosses the switch therefore takes its earlier positions from a second, cut row.
    """

    def __init__(self, traces: list[Trace], rope_switch: int | None, folder: Path) -> None:
        self._switch = rope_switch
        self.passes: list[Pass] = []
        segments = [each for trace in traces for each in self._segments(trace)]
        for tokens, positions in sorted(segments, key=lambda segment: -len(segment[0])):
            shared = self._pass_for(tokens)
            if shared is None:
                shared = Pass(tokens, [], folder / f"{len(self.passes)}.f32")
                self.passes.append(shared)
            shared.positions = sorted({*shared.positions, *positions})

    def expected(self, trace: Trace) -> Iterator[Logits]:
        """PyTorch's logits at each position of the trace, once the passes have run."""
        for tokens, positions in self._segments(trace):
            source = self._planned(tokens)
            logits = read_logits(source.file, len(source.positions))
            start = source.positions.index(positions.start)
            yield from logits[start : start + len(positions)]

    def pass_number(self, trace: Trace) -> int:
        return self.passes.index(self._planned(trace.tokens))

    def keep_stream(self, trace: Trace) -> None:
        source = self._planned(trace.tokens)
        source.stream_tokens = max(source.stream_tokens, len(trace.tokens))

    def stream(self, trace: Trace, layers: int) -> NDArray[np.float32]:
        """[layers + 1, tokens, hidden]: PyTorch's input to the first layer, then each output."""
        source = self._planned(trace.tokens)
        stored = read_logits(source.stream_file, (layers + 1) * source.stream_tokens)
        return stored.reshape(layers + 1, source.stream_tokens, -1)[:, : len(trace.tokens)]

    def _planned(self, tokens: list[int]) -> Pass:
        source = self._pass_for(tokens)
        assert source is not None
        return source

    def _segments(self, trace: Trace) -> list[tuple[list[int], range]]:
        switch = self._switch
        if switch is None or not trace.first < switch < len(trace.tokens):
            return [(trace.tokens, trace.positions)]
        return [
            (trace.tokens[:switch], range(trace.first, switch)),
            (trace.tokens, range(switch, len(trace.tokens))),
        ]

    def _pass_for(self, tokens: list[int]) -> Pass | None:
        for candidate in self.passes:
            same_regime = self._is_long(candidate.tokens) == self._is_long(tokens)
            if same_regime and candidate.tokens[: len(tokens)] == tokens:
                return candidate
        return None

    def _is_long(self, tokens: list[int]) -> bool:
        return self._switch is not None and len(tokens) > self._switch
