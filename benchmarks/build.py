"""Export and quantization alone, with their time and peak memory.

python -m benchmarks.build MODEL_FOLDER VARIANT

VARIANT is a precision, then any of -rtn, -kv8, -kv32 and a size. For example int4-271MB.
"""

import logging
import shutil
import sys
from pathlib import Path

from benchmarks.peers import made_path
from benchmarks.usage import measure

_OPTIONS = {"rtn": ("method", "rtn"), "kv8": ("kv_cache", "int8"), "kv32": ("kv_cache", "float32")}


def our_model(model: Path, variant: str) -> Path:
    """The artifact, built with the recipe's defaults unless an earlier run has left it."""
    out = made_path(model, f"onnxmill-{variant}")
    if not out.exists():
        usage = measure(sys.executable, "-m", "benchmarks.build", model, variant, out)
        print(f"Built {variant} in {usage}", flush=True)
    return out


def _write(model: Path, variant: str, out: Path) -> None:
    from onnxmill.config.recipe import resolve_recipe
    from onnxmill.exporting.native import steps
    from onnxmill.exporting.plan import read_prompts
    from onnxmill.progress import silent

    precision, *options = variant.split("-")
    keys = dict(_OPTIONS.get(option, ("max_size", option)) for option in options)
    provider = "cuda" if precision == "fp16" else "cpu"
    recipe = resolve_recipe(str(model), precision=precision, provider=provider, **keys)
    partial = out.with_name(f"partial-{out.name}")
    shutil.rmtree(partial / "artifact", ignore_errors=True)
    partial.mkdir(parents=True, exist_ok=True)
    prompts = read_prompts(recipe).calibration
    exported = steps.export(recipe, model, partial, silent)
    steps.quantize(recipe, exported, prompts, partial / "artifact", partial / "checkpoints", silent)
    (partial / "artifact").rename(out)
    shutil.rmtree(partial)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [model, variant]:
            print(our_model(Path(model), variant))
        case [model, variant, out]:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("onnxmill").setLevel(logging.INFO)
            _write(Path(model), variant, Path(out))
        case _:
            sys.exit(__doc__)
