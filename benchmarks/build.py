"""Export and quantization alone, with their time and peak memory.

python -m benchmarks.build MODEL_FOLDER VARIANT

VARIANT is fp32, int8, int4, int4-rtn, or int4 with a size, such as int4-271MB.
"""

import shutil
import sys
from pathlib import Path

from benchmarks.peers import made_path
from benchmarks.usage import measure


def our_model(model: Path, variant: str) -> Path:
    """The artifact, built with the recipe's defaults unless an earlier run has left it."""
    out = made_path(model, f"onnxmill-{variant}")
    if not out.exists():
        usage = measure(sys.executable, "-m", "benchmarks.build", model, variant, out)
        print(f"Built {variant} in {usage}", flush=True)
    return out


def _write(model: Path, variant: str, out: Path) -> None:
    from onnxmill.build import native

    precision, _, option = variant.partition("-")
    exported, partial = native.export(model), out.with_name(f"partial-{out.name}")
    shutil.rmtree(partial / "artifact", ignore_errors=True)
    if precision == "int4":
        from onnxmill.exporting.stages import int4_build
        from onnxmill.recipe import resolve_recipe

        keys = {"method": option} if option == "rtn" else {"max_size": option or None}
        recipe = resolve_recipe(str(model), precision=precision, **keys)
        int4_build(recipe, exported).write(partial / "artifact", partial / "checkpoints")
    else:
        native.write_artifact(exported, partial / "artifact", precision)
    (partial / "artifact").rename(out)
    shutil.rmtree(partial)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [model, variant]:
            print(our_model(Path(model), variant))
        case [model, variant, out]:
            _write(Path(model), variant, Path(out))
        case _:
            sys.exit(__doc__)
