"""Which models bring their own Python code. Nothing here runs any of it."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from onnxmill.source.tokenizer_settings import read_json

# The files whose `auto_map` points transformers at remote classes.
_CLASS_MAPS = ("config.json", "tokenizer_config.json")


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
    package = Path(spec.origin).parent / "models" / model_type.replace("-", "_")
    return package.name.isidentifier() and (package / "__init__.py").exists()
