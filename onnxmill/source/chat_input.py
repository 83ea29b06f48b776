"""All that a caller hands to a chat template."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Chat:
    """The fields mean what they do in transformers' `apply_chat_template`."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def with_variables(self, **variables: Any) -> Self:
        return replace(self, variables={**self.variables, **variables})

    def with_texts(self, change: Callable[[str], str]) -> Self:
        """With `change` applied to every text of the caller's that could spell a token."""

        def in_turn(key: str, value: Any) -> Any:
            if key == "role":
                return value
            return change(value) if isinstance(value, str) else _changed(value, change)

        return replace(
            self,
            messages=[{key: in_turn(key, turn[key]) for key in turn} for turn in self.messages],
            tools=_changed(self.tools, change),
            variables=_changed(self.variables, change),
        )

    def texts(self) -> list[str]:
        found: list[str] = []

        def note(text: str) -> str:
            found.append(text)
            return text

        self.with_texts(note)
        return found


def _changed(value: Any, change: Callable[[str], str]) -> Any:
    """A bare word stays: it spells no token, and a template finds its way by such keys."""
    if isinstance(value, str):
        return value if value.isidentifier() else change(value)
    if isinstance(value, Mapping):
        return {_changed(key, change): _changed(one, change) for key, one in value.items()}
    return [_changed(one, change) for one in value] if isinstance(value, list | tuple) else value
