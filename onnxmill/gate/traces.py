"""What the gate asks of a graph, and what the graph answered. Logits stay on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = NDArray[np.float32]

# Kinds of row that answer no prompt: a long one past a boundary, and one that is only read.
PROBE = "probe"
TEXT = "text"


@dataclass(frozen=True)
class Case:
    """A prompt to continue for `new_tokens` steps, with the greedy token or else with `script`."""

    name: str
    kind: str
    prompt: list[int]
    new_tokens: int
    script: list[int] | None = None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + (self.script or [])

    def trace(self, file: Path) -> "Trace":
        """Of a case that leaves the graph no choice."""
        return Trace(self.name, self.kind, self.tokens, len(self.prompt) - 1, file)


@dataclass(frozen=True)
class Trace:
    """A graph's logits after each of `tokens[first:]`."""

    name: str
    kind: str
    tokens: list[int]
    first: int
    file: Path

    @property
    def positions(self) -> range:
        return range(self.first, len(self.tokens))


def append_logits(file: Path, logits: NDArray[np.floating]) -> None:
    with file.open("ab") as stream:
        stream.write(np.ascontiguousarray(logits, dtype=np.float32).data)


def read_logits(file: Path, positions: int) -> Logits:
    """[positions, vocab], mapped rather than read."""
    return np.asarray(np.memmap(file, dtype=np.float32, mode="r")).reshape(positions, -1)
