"""Text that grows token by token, in whole characters, and ends before a stop string."""

import codecs
from collections.abc import Sequence


class GrowingText:
    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.text = ""
        # Stop strings are sought in the text with its hidden pieces, which lie at these places.
        self._searched = ""
        self._hidden: list[range] = []
        self.stopped = False

    def extend(self, spelled: bytes, final: bool = False, hidden: bool = False) -> None:
        """Bytes that end inside a character wait for the rest, unless they are `final`.

        A `hidden` piece can be part of a stop string, but is no part of the text.
        """
        if self.stopped:
            return
        known = len(self._searched)
        piece = spelled.decode(errors="replace") if hidden else self._utf8.decode(spelled, final)
        self._searched += piece
        if hidden:
            self._hidden.append(range(known, len(self._searched)))
        else:
            self.text += piece
        found = (self._searched.find(stop, max(known - len(stop) + 1, 0)) for stop in self._stops)
        if starts := [start for start in found if start >= 0]:
            self.text, self.stopped = self._text_before(min(starts)), True

    def settled(self) -> str:
        """The text less any ending that may yet turn out to begin a stop string."""
        longest, searched = max(map(len, self._stops), default=0), self._searched
        for start in range(max(len(searched) - longest + 1, 0), len(searched)):
            if any(stop.startswith(searched[start:]) for stop in self._stops):
                return self._text_before(start)
        return self.text

    def _text_before(self, end: int) -> str:
        hidden = sum(len(piece[: end - piece.start]) for piece in self._hidden if piece.start < end)
        return self.text[: end - hidden]
