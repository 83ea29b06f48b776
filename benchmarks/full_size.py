"""Phi-3-small with its real shapes and random weights, which proves time and memory only.

python -m benchmarks.full_size CODE_FOLDER               the whole export flow at int8
python -m benchmarks.full_size CODE_FOLDER --one-layer   calibrated int4 on one layer

CODE_FOLDER has the Hub repository's files, without the weights.
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.peers import WORK
from benchmarks.usage import measure
from onnxmill.exporting.native import exporter as native
from onnxmill.exporting.native.calibration.checkpoints import Checkpoints
from onnxmill.exporting.native.calibration.fitting import calibrate_layers
from onnxmill.exporting.native.calibration.int4 import layer_schemes
from onnxmill.exporting.native.calibration.workbench import open_workbench
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.families.stored_names import HEAD_TENSOR
from onnxmill.families.weights import EMBEDDING_TENSOR
from onnxmill.progress import silent

_SPREAD = 0.02
_POOL = 2**24 + 43  # Each tensor repeats a pool of random numbers, of a length that no row has.


def write_model(code: Path, folder: Path, layers: int | None = None) -> None:
    shutil.copytree(code, folder)
    config = json.loads((code / "config.json").read_text())
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(folder)


def write_weights(folder: Path, embedding_spread: float = _SPREAD) -> None:
    """Random ones in bf16, for the folder's config."""
    architecture, layout = describe(Config.read(folder))
    tables = [EMBEDDING_TENSOR] if architecture.tied_head else [EMBEDDING_TENSOR, HEAD_TENSOR]
    shapes = dict.fromkeys(tables, (architecture.vocab_size, architecture.hidden_size))
    shapes |= {rows.tensor: rows.stored_shape for pieces in layout.values() for rows in pieces}

    random = np.random.default_rng(0)
    pool = random.normal(0, _SPREAD, _POOL).astype(ml_dtypes.bfloat16)

    def tensor(name: str):
        if name.endswith("norm.weight"):
            return np.ones(shapes[name], pool.dtype)
        turned = np.roll(pool, random.integers(_POOL))
        if name == EMBEDDING_TENSOR:
            turned *= pool.dtype.type(embedding_spread / _SPREAD)
        return np.resize(turned, math.prod(shapes[name])).reshape(shapes[name])

    index = {}
    for number, (_, names) in enumerate(groupby(shapes, lambda name: name.split(".")[:3])):
        shard, file = {name: tensor(name) for name in names}, f"model-{number}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        index |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def whole_flow(code: Path, work: Path) -> None:
    write_model(code, work / "model")
    usage = measure(
        *(sys.executable, "-m", "onnxmill", "export", work / "model", "--trust-remote-code"),
        *("--store", work / "store", "--work-dir", work / "scratch"),
    )
    size = sum(file.stat().st_size for file in (work / "store").rglob("*"))
    print(f"{usage}; the artifact has {size / 1e9:.2f} GB")


def one_layer(code: Path, work: Path) -> None:
    write_model(code, work / "model", layers=1)
    exported = native.export(work / "model")
    schemes = layer_schemes(exported)
    shape = (2 * exported.architecture.layers[0].mlp.size // 512, 512)
    rows = np.random.default_rng(0).integers(0, exported.architecture.vocab_size, shape)
    with open_workbench(exported, work) as bench:
        start = time.perf_counter()
        calibrate_layers(exported, bench, rows, schemes, Checkpoints(work / "saved"), silent)
    print(f"One layer on {rows.size:,} tokens took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("code", type=Path)
    parser.add_argument("--one-layer", action="store_true")
    parser.add_argument("--measured", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one_layer and not given.measured:
        print(measure(sys.executable, "-m", __spec__.name, *sys.argv[1:], "--measured"))
    else:
        WORK.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            (one_layer if given.one_layer else whole_flow)(given.code, Path(scratch))
