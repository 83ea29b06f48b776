"""Text that grows token by token, in whole characters, and ends before a stop string."""

import codecs
from collections.abc import Sequence


class GrowingText:
    def __init__(self, stops: Sequence[str] = ()) -> None:
        self._stops = stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.text = ""
        self.stopped = False

    def extend(self, spelled: bytes, final: bool = False) -> None:
        """Bytes that end inside a character wait for the rest, unless they are `final`."""
        if self.stopped:
            return
        known = len(self.text)
        self.text += self._utf8.decode(spelled, final)
        found = (self.text.find(stop, max(known - len(stop) + 1, 0)) for stop in self._stops)
        if starts := [start for start in found if start >= 0]:
            self.text, self.stopped = self.text[: min(starts)], True

    def settled(self) -> str:
        """The text less any ending that may yet turn out to begin a stop string."""
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(self.text) - longest + 1, 0), len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self._stops):
                return self.text[:start]
        return self.text
