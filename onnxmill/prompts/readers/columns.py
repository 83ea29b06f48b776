"""Column names: how they are matched and shown, and which of them a prompt is made from."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from onnxmill.errors import BadInputError


def column_key(name: str) -> str:
    """The spelling under which `Max Tokens`, `max-tokens` and `max_tokens` are one column."""
    return _remembered_key(name) if len(name) < 200 else _key(name)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\u200b", "").strip().casefold())


_remembered_key = lru_cache(maxsize=4096)(_key)


def quoted(names: Iterable[str], most: int = 12) -> str:
    """Names from a file, cut to fit in a message."""
    shown = [repr(name[:40]) for name in islice(names, most + 1)]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "")


@dataclass(frozen=True)
class WantedColumns:
    # For each column that is needed, the column keys that it may go by.
    choices: tuple[tuple[str, ...], ...]

    @property
    def keys(self) -> set[str]:
        return {key for choice in self.choices for key in choice}

    def absent_from(self, keys: Container[str]) -> list[str]:
        return [choice[0] for choice in self.choices if not any(key in keys for key in choice)]

    def is_among(self, names: Iterable[str]) -> bool:
        return not self.absent_from(set(map(column_key, names)))

    def refusal(self, names: Sequence[str]) -> BadInputError:
        absent = self.absent_from(set(map(column_key, names)))
        return BadInputError(
            f"It has no column named {quoted(absent)}; its columns seem to be {quoted(names)}. "
            "Add a header row if there is none, or choose with --prompt-column or --template."
        )


# With no flag. A column of chats will also do, whatever its name.
PROMPT_COLUMNS = WantedColumns((("prompt", "messages"),))


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with each repeat changed so that no cell is lost.

    The first repeat keeps its column key, so that a row which needs that column is refused.
    """
    seen = Counter[str]()
    result = []
    for name in names:
        seen[name] += 1
        result.append({1: name, 2: f"{name} "}.get(seen[name], f"{name} ({seen[name]})"))
    return result
