"""One model's tags, and every move that each has made."""

import re
import secrets
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import AwareDatetime, Field

from onnxmill.config.names import VERSION_LENGTH, check_tag, is_name
from onnxmill.errors import BadInputError
from onnxmill.store.actors import Actor
from onnxmill.store.documents import StoredDocument, now
from onnxmill.store.storage import Storage, tidying

Mover: TypeAlias = Literal["export", "hand"]

_HISTORY_KEY = re.compile(r"history/[^/]+/\d+-[0-9a-f]+\.json")


class Move(StoredDocument):
    """The contents of `TAG.json`, and of each file in the tag's history."""

    # None when the tag was removed.
    version: str | None = Field(pattern=rf"^[0-9a-f]{{{VERSION_LENGTH}}}$")
    by: Mover
    time: AwareDatetime
    # Counts the tag's moves, so their order does not rest on the clocks of several machines.
    number: int = Field(ge=1)
    nonce: str = Field(pattern=r"^[0-9a-f]+$")
    # What an export last gave this tag. While exports give the same, a move by hand stands.
    last_exported: str | None
    # None in the moves of earlier releases.
    who: Actor | None = None
    # The other store, if `models copy` made this move.
    copied_from: str | None = None


@dataclass(frozen=True)
class Tags:
    """`tags/TAG.json` is the latest move. Each is also kept as an object of its own in
    `history/TAG/`, so that two writers at once lose no entry."""

    model: Storage

    def latest_move(self, tag: str) -> Move | None:
        return Move.read(self.model, f"tags/{check_tag(tag)}.json")

    def version(self, tag: str) -> str | None:
        move = self.latest_move(tag)
        return move.version if move else None

    def names(self) -> list[str]:
        """Removed tags too, since they still have a history."""
        files = (entry.key.removeprefix("tags/") for entry in self.model.list("tags"))
        stems = (file.removesuffix(".json") for file in files if file.endswith(".json"))
        return list(filter(is_name, stems))

    def versions(self) -> dict[str, str]:
        return {tag: version for tag in self.names() if (version := self.version(tag))}

    def history(self, tag: str) -> list[Move]:
        """Oldest first. The last is in force."""
        latest = self.latest_move(tag)
        keys = (entry.key for entry in self.model.list(f"history/{tag}"))
        kept = (Move.read(self.model, key) for key in keys if _HISTORY_KEY.fullmatch(key))
        earlier = [move for move in kept if move and move != latest]
        return [*earlier, latest] if latest else earlier

    def previous(self, tag: str) -> str:
        """Where a rollback goes. A second one goes further back, not to the version just left."""
        trail: list[str | None] = []
        for move in self.history(tag):
            # Coming back to a version forgets the ones visited since.
            trail = trail[: trail.index(move.version)] if move.version in trail else trail
            trail.append(move.version)
        earlier = list(filter(None, trail[:-1]))
        if not earlier:
            raise BadInputError(
                f"The tag {tag} has no earlier version to go back to. "
                "`onnxmill models tag NAME@VERSION TAG` points it at any version."
            )
        return earlier[-1]

    def move(
        self, tag: str, version: str | None, by: Mover, copied_from: str | None = None
    ) -> None:
        previous = self.latest_move(tag)
        if previous:
            # Its writer may have died between its two writes.
            self._keep(tag, previous)
        last_exported = previous.last_exported if previous else None
        move = Move(
            version=version,
            by=by,
            time=now(),
            number=previous.number + 1 if previous else 1,
            nonce=secrets.token_hex(4),
            last_exported=version if by == "export" else last_exported,
            who=Actor.current(),
            copied_from=copied_from,
        )
        move.write(self.model, f"tags/{tag}.json")
        with tidying(f"The tag {tag} has moved, and its next move will complete its history."):
            self._keep(tag, move)

    def _keep(self, tag: str, move: Move) -> None:
        move.write(self.model, f"history/{tag}/{move.number:08}-{move.nonce}.json")
