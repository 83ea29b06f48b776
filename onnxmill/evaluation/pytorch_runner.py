"""The source model as a runner, so that all but the logits is the engine's own work."""

from collections.abc import Collection, Sequence

from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.row import Row, shared_length
from onnxmill.engine.runners.interface import Capabilities, Chunk, Scores
from onnxmill.gate.reference.decoding import Context, DecodingModel, Step


class PyTorchRunner:
    """Every row has a cache of its own. A prompt goes in whole, so LongRoPE sees its length."""

    capabilities = Capabilities(packs_prompts=True, mixes_prompts_and_answers=True, has_states=True)

    def __init__(self, model: DecodingModel, limits: BatchLimits) -> None:
        self._model = model
        self._limits = limits
        self._contexts: dict[Row, Context] = {}
        self._start: Context | None = None

    @property
    def rows(self) -> Collection[Row]:
        return self._contexts.keys()

    def forward(self, chunks: Sequence[Chunk]) -> list[Scores]:
        logits = self._model.logits([self._step(chunk) for chunk in chunks])
        pairs = zip(chunks, logits, strict=True)
        return [Scores.of([chunk], own) for chunk, own in pairs if chunk.scored]

    def group(self, row: Row) -> int:
        return 0

    def admit(self, row: Row, waiting: Sequence[Row], urgent: bool) -> bool:
        taken = sum(other.size + self._limits.state_tokens for other in self.rows)
        if taken + row.size > self._limits.cache_tokens:
            return False
        if self._start is None:
            self._start = self._common_start(row, waiting)
        self._contexts[row] = Context()
        return True

    def can_pack(self, row: Row, other: Row) -> bool:
        return True

    def share_prefix(self, row: Row, most: int) -> int:
        return row.cached

    def chunk_length(self, row: Row, most: int) -> int:
        return len(row.tokens) - row.cached

    def fork(self, source: Row, target: Row, length: int) -> None:
        if source is not target:
            self._contexts[target] = self._contexts[source].copy()

    def release(self, row: Row) -> None:
        del self._contexts[row]

    def close(self) -> None:
        self._contexts.clear()
        self._start = None

    def _step(self, chunk: Chunk) -> Step:
        row, tokens, past, scored, _ = chunk
        tokens = [*self._contexts[row].tokens[:past], *tokens]
        if self._start and not past:
            self._contexts[row] = self._start.copy()
        return Step(self._contexts[row], tokens, scored)

    def _common_start(self, row: Row, waiting: Sequence[Row]) -> Context:
        """What all prompts begin with, such as a task's instructions, is computed once."""
        start = Context()
        length = min(
            min(shared_length(row.tokens, one.tokens), one.first_scored) for one in waiting
        )
        if length and len(waiting) > 1 and self._model.takes_chunks:
            self._model.logits([Step(start, row.tokens[:length], scored=0)])
        return start
