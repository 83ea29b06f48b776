"""Fits advice to someone who typed `onnxmill export`, perhaps with no recipe at all."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from onnxmill.config.recipe import SHIPPED, Recipe, find_recipe
from onnxmill.errors import BadInputError

_FLAG = re.compile(r"(?<![\w/-])--[a-z]")
_SENTENCE_END = re.compile(r"(?<=[.?]) (?=[A-Z-])")


@contextmanager
def without_reader_flags() -> Iterator[None]:
    """The prompt readers offer flags such as --prompt-column, which `export` does not have."""
    try:
        yield
    except BadInputError as error:
        cause, *rest = _SENTENCE_END.split(str(error))
        if not any(map(_FLAG.search, (cause, *rest))):
            raise
        kept = " ".join([cause, *(sentence for sentence in rest if not _FLAG.search(sentence))])
        raise type(error)(
            f"{kept} A recipe's prompt file is read with no flags, so save a copy as UTF-8 in "
            "which the prompts are the one column or key, named `prompt` (or `messages` for "
            "chats), and name that."
        ) from None


def has_own_recipe(source: str) -> bool:
    path = find_recipe(source)
    return path is not None and path.resolve().parent != SHIPPED


def how_to_get_a_recipe(recipe: Recipe, origin: str, store: str | None) -> str:
    """The file holds the flags too, so that it exports the same build under the same tag."""
    keys = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"description"})
    lines = yaml.safe_dump(keys | {"source": origin}, sort_keys=False, allow_unicode=True)
    file = f"{recipe.name}.yaml"
    while Path(file).exists():
        file = f"new-{file}"
    command = shlex.join(["onnxmill", "export", file, *(["--store", store] if store else [])])
    return (
        f"Such keys go in a recipe. Save these lines as {file}, add the key below them, "
        f"and run `{command}`:\n\n{lines}\n"
    )
