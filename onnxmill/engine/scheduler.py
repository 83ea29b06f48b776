"""Continuous batching: which chunks the runner gets next. Logits only pass through.

So that a row's answer does not depend on its neighbours, prompt tokens never go in fewer than the
runner's least chunk, also behind a shared prefix, and generated tokens always go one at a time.
"""

from collections import deque
from collections.abc import Iterable

from onnxmill.engine.fair_share import FairShare
from onnxmill.engine.limits import BatchLimits
from onnxmill.engine.ordering import in_starting_order
from onnxmill.engine.row import Row
from onnxmill.engine.runners.interface import Chunk, Runner, Scores

_WORTH_WAITING = 16  # shared tokens
# Every call reads all the weights, so a full batch lets a few slots idle, to refill them together.
_ROWS_PER_IDLE_SLOT = 24
_MOST_IDLE_STEPS = 8


class Scheduler:
    def __init__(self, runner: Runner, limits: BatchLimits) -> None:
        self._runner = runner
        self._capabilities = runner.capabilities
        self.limits = limits
        self._shares = FairShare(limits)
        self._prefilling: Row | None = None  # It is admitted, and its prompt needs a later call.
        # For `_idle_steps_left` more steps, no row is admitted while more than `_refill_at` run.
        self._refill_at = self._idle_steps_left = 0
        self.waiting: deque[Row] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._runner.rows or self._shares)

    def add(self, rows: Iterable[Row]) -> None:
        """Queue rows behind all earlier ones."""
        self.waiting += in_starting_order(rows, self._runner.group)

    def share(self, rows: Iterable[Row]) -> None:
        """Queue one request's rows, to take turns with other requests and leave them room."""
        self._shares.add(in_starting_order(rows, self._runner.group))

    def remove(self, row: Row) -> None:
        """Finish or cancel a row, wherever it is."""
        if row is self._prefilling:
            self._prefilling = None
        held_back = self._shares.remove(row, seated=row in self._runner.rows)
        if row in self._runner.rows:
            self._runner.release(row)
        elif not held_back:
            self.waiting.remove(row)

    def fork(self, source: Row, target: Row, length: int) -> None:
        """Replace the target's cache with the first `length` tokens of the source's, which may be
        its own. Both rows are past their prefill. The caller sets `target.tokens` to match."""
        self._runner.fork(source, target, length)
        target.cached = length
        # Cut back to before LongRoPE's switch, the row must pass it again.
        target.long_rope = source.long_rope and length > (self.limits.rope_switch or 0)

    def close(self) -> None:
        self._shares, self._prefilling = FairShare(self.limits), None
        self.waiting.clear()
        self._runner.close()

    def step(self) -> list[Scores]:
        """One call: the prompts that have room, and each answer's next token. If the runner cannot
        mix the two, the answers wait for a step with no prompts."""
        self.waiting += self._shares.release()
        mixes = self._capabilities.mixes_prompts_and_answers
        room = self.limits.chunk_size - (len(self._runner.rows) if mixes else 0)
        prompts = self._prompt_chunks(max(room, self._capabilities.least_chunk))
        self._shares.count_prefill(prompts)
        chunks = list(prompts.values())
        if mixes or not prompts:
            self._shares.count_round()
            chunks += [
                Chunk(row, row.tokens[-1:], row.cached, scored=1, is_prompt=False)
                for row in self._runner.rows
                if not (row in prompts or row is self._prefilling or self._needs_new_prefill(row))
            ]
        scores = self._runner.forward(chunks) if chunks else []
        for chunk in chunks:
            chunk.row.cached += len(chunk.tokens)
        return scores

    def _prompt_chunks(self, room: int) -> dict[Row, Chunk]:
        """The last may take a little more than the room, to leave no rest that is too short."""
        chunks: dict[Row, Chunk] = {}
        least = self._capabilities.least_chunk
        while room >= least and (row := self._prefilling or self._start_prefill()):
            if self._capabilities.shares_prefixes:
                row.cached = self._runner.share_prefix(row, self._shareable(row))
            if not all(self._can_join(row, other) for other in chunks):
                break
            rest = len(row.tokens) - row.cached
            if rest - room >= least:
                return chunks | {row: _prompt_chunk(row, room)}
            chunks[row], self._prefilling = _prompt_chunk(row, rest), None
            room = room - rest if self._capabilities.packs_prompts else 0
        return chunks

    def _can_join(self, row: Row, other: Row) -> bool:
        """A row waits for the next call if it could then share more of its start."""
        reach = row.cached + _WORTH_WAITING
        would_share = reach <= self._shareable(row) and row.tokens[:reach] == other.tokens[:reach]
        return self._runner.can_pack(row, other) and not would_share

    def _shareable(self, row: Row) -> int:
        most = min(row.first_scored, len(row.tokens) - self._capabilities.least_chunk)
        return most if self._capabilities.shares_prefixes else 0

    def _start_prefill(self) -> Row | None:
        if row := next(filter(self._needs_new_prefill, self._runner.rows), None):
            row.first_scored = len(row.tokens) - 1
        row = self._prefilling = row or self._admit()
        if row:
            row.long_rope, row.cached = self._needs_long_rope(row), 0
        return row

    def _needs_long_rope(self, row: Row) -> bool:
        return self.limits.rope_switch is not None and len(row.tokens) > self.limits.rope_switch

    def _needs_new_prefill(self, row: Row) -> bool:
        """Whether the row has just passed LongRoPE's switch, and so must be prefilled again."""
        return self._needs_long_rope(row) and not row.long_rope

    def _admit(self) -> Row | None:
        running = len(self._runner.rows)
        self._idle_steps_left -= 1
        holding = running > self._refill_at and len(self.waiting) > 1 and self._idle_steps_left >= 0
        if holding or not self.waiting:
            return None
        row = self._shares.choose(self.waiting) if self._shares else self.waiting[0]
        if row is None:
            return None
        if running < self.limits.max_slots and self._runner.admit(
            row, self.waiting, urgent=self._shares.is_crowded_out(row)
        ):
            self._idle_steps_left = 0
            self._shares.count_seat(row)
            self.waiting.remove(row)
            return row
        if self._capabilities.packs_prompts and not self._capabilities.mixes_prompts_and_answers:
            self._refill_at = running - running // _ROWS_PER_IDLE_SLOT
            self._idle_steps_left = _MOST_IDLE_STEPS
        return None


def _prompt_chunk(row: Row, length: int) -> Chunk:
    end = row.cached + length
    scored = range(max(row.cached, row.first_scored), end)
    return Chunk(row, row.tokens[row.cached : end], row.cached, len(scored), is_prompt=True)
