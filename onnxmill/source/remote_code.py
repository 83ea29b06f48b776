"""Which models bring Python code, and whether it spoilt their weights. Nothing here runs it."""

from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from onnxmill.errors import OnnxmillError
from onnxmill.source.tokenizer_settings import read_json

# The files whose `auto_map` points transformers at remote classes.
_CLASS_MAPS = ("config.json", "tokenizer_config.json")
_BLOCK_FLOATS = 1 << 24


def needs_remote_code(folder: Path) -> bool:
    """Whether PyTorch can load the model only through the code that comes with it.

    Phi-3-mini and others still ship code although transformers now has their class. The
    built-in one is maintained and needs no trust, so it wins.
    """
    config = read_json(folder / "config.json")
    return bool(config.get("auto_map")) and not _is_built_in(str(config.get("model_type")))


def remote_classes(folder: Path) -> Iterator[tuple[str, str]]:
    """(file, reference) for the classes that the reference loads: `[repo--]module.Class`."""
    for file in _CLASS_MAPS:
        class_map = read_json(folder / file).get("auto_map") or {}
        if not isinstance(class_map, dict):  # early tokenizers wrote the bare pair
            class_map = {"AutoTokenizer": class_map}
        for key in ("AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"):
            entry = class_map.get(key)
            for reference in entry if isinstance(entry, list) else [entry]:
                if isinstance(reference, str):
                    yield file, reference


def _is_built_in(model_type: str) -> bool:
    # Asking transformers itself would import torch, which takes seconds and 300 MB.
    spec = find_spec("transformers")
    if spec is None or spec.origin is None:
        return False
    package = (
        Path(spec.origin).parent / "models" / model_type.replace("-", "_").removesuffix("_text")
    )
    return package.name.isidentifier() and (package / "__init__.py").exists()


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
