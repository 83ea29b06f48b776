"""The rows that walk one request's tree of labels.

One row computes the prompt. In a busy batch it then takes the labels in turn, which costs no more
than their tokens. A batch with room lends it more rows, forked from its cache, to end sooner.
"""

from onnxmill.engine.beam_rows import BeamRows
from onnxmill.engine.labels import LabelSearch
from onnxmill.engine.prompt import EncodedPrompt
from onnxmill.engine.row import Row
from onnxmill.engine.scheduler import Scheduler
from onnxmill.engine.stateful_beam_rows import StatefulBeamRows

_BUSY_BATCH = 32  # With this many rows, reading the weights is a small part of a call.


class LabelRows(BeamRows):
    def __init__(self, search: LabelSearch, prompt: EncodedPrompt, scheduler: Scheduler) -> None:
        self._prompt = prompt._replace(max_tokens=search.most_tokens)
        super().__init__(search, self._prompt, 1, scheduler)

    def advance(self) -> None:
        """It may add to `rows`, and leave out those that the caller should remove."""
        self._borrow_rows(len(self._due()))
        self._share_out()
        idle = self._held.keys() - self._goals.keys()
        for row in self._held:
            if row not in idle:
                self._approach(row, self._goals[row])
        self.rows = [row for row in self.rows if row not in idle]
        self._held.clear()

    def _borrow_rows(self, wanted: int) -> None:
        while len(self.rows) < wanted and self._scheduler.has_fewer_rows_than(_BUSY_BATCH):
            if not self._branch(next(iter(self._held))):
                break

    def _branch(self, source: Row, seats: int = 1) -> bool:
        row = Row(self._prompt.tokens, self._prompt.max_tokens + 1)
        row.seats = seats
        if seated := self._scheduler.branch(source, row):
            self.rows.append(row)
            self._held[row] = self._held[source]
        return seated


class StatefulLabelRows(LabelRows, StatefulBeamRows):
    """A state cannot be cut back. So the first row pauses where the labels begin, and each label
    forks from there. It holds a second seat for that; with none, the prompt is computed again."""

    _search: LabelSearch

    def __init__(self, search: LabelSearch, prompt: EncodedPrompt, scheduler: Scheduler) -> None:
        super().__init__(search, prompt, scheduler)
        self.rows[0].seats = 2

    def advance(self) -> None:
        first, search = self.rows[0], self._search
        is_at_labels = search.is_scoring and self._held.get(first) == search.reasoning
        if is_at_labels and (len(self.rows) > 1 or self._branch(first, seats=0)):
            first.paused = True
            self._borrow_rows(len(search.pending) + 1)
        StatefulBeamRows.advance(self)

    def _free_rows(self) -> list[Row]:
        return [row for row in super()._free_rows() if row is not self.rows[0] or not row.paused]
