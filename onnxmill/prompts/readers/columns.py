"""The columns that a prompt is made from."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from onnxmill.errors import BadInputError
from onnxmill.prompts.readers.raw_row import column_key, quoted


@dataclass(frozen=True)
class Wanted:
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
PROMPT_COLUMNS = Wanted((("prompt", "messages"),))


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
