"""Leads a model through its reasoning, to where a schema or labels take over."""

from collections import deque
from collections.abc import Callable, Collection

from onnxmill.engine.chat.layout import Layout


class ReasoningGuide:
    """It dictates the tags around the reasoning, and leaves the reasoning itself to the model."""

    def __init__(self, layout: Layout, encode: Callable[[str], list[int]]) -> None:
        assert layout.reasoning is not None
        self._form = layout.reasoning
        self._encode = encode
        # Where a call may stand in the answer's place, the grammar has the answer's opening.
        self._lead_in = self._form.separator + ("" if layout.calls else layout.answer_opening)
        self._dictated = deque(() if layout.opened else encode(self._form.opening))
        self._recent = b""
        self._closed = False

    @property
    def done(self) -> bool:
        return self._closed and not self._dictated

    def steer(self, chosen: int, end_tokens: Collection[int]) -> int:
        """The token to write. A model that would end its turn ends only its reasoning."""
        if not self._dictated and chosen in end_tokens:
            self._dictated.extend(self._encode(self._form.closing))
        return self._dictated[0] if self._dictated else chosen

    def advance(self, spelled: bytes) -> None:
        if self._dictated:
            self._dictated.popleft()
        if not self._closed:
            closing = self._form.closing.encode()
            self._recent = self._recent[-len(closing) :] + spelled
            _, found, beyond = self._recent.partition(closing)
            if found:
                rest = self._lead_in.removeprefix(beyond.decode(errors="replace"))
                self._closed, self._dictated = True, deque(self._encode(rest))
