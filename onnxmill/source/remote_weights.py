"""Checks that a model which remote code has had its hands on still holds the files' weights."""

from collections import defaultdict
from typing import Any, Protocol

from onnxmill.errors import OnnxmillError

_BLOCK_FLOATS = 1 << 24


class StoredWeights(Protocol):
    @property
    def names(self) -> set[str]: ...

    def read(self, name: str, rows: slice) -> Any: ...


def check_weights(model: Any, files: StoredWeights) -> None:
    """Compare every parameter that is in memory with the files, a block of rows at a time.

    Under transformers 5, older code can redraw loaded weights or leave a tied head random, with
    no warning. A reference that is wrong in that way would blame the export.
    """
    # A tied parameter has several names, and one stored is enough.
    aliases: defaultdict[Any, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not parameter.is_meta:
            aliases[parameter] += [name, name.removeprefix(f"{model.base_model_prefix}.")]

    stored = files.names
    for parameter, names in aliases.items():
        name = next((name for name in names if name in stored), None)
        if name is None or not _equal(parameter.detach(), files, name):
            raise OnnxmillError(
                f"After loading, the PyTorch reference's {names[0]} "
                f"{'differs from' if name else 'is not in'} the model's files. Its remote code "
                "may redraw weights in `_init_weights`, or fail to tie them. Add a patch for "
                "that to the recipe, or use transformers 4.57."
            )


def _equal(parameter: Any, files: StoredWeights, name: str) -> bool:
    step = max(1, _BLOCK_FLOATS // parameter[0].numel())
    blocks = (slice(start, start + step) for start in range(0, len(parameter), step))
    return all(parameter[rows].equal(files.read(name, rows)) for rows in blocks)
