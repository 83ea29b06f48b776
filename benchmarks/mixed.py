"""Very long and very short prompts in one batch: peak memory, and whether they slow each other.

python -m benchmarks.mixed MODEL_FOLDER [--memory 1GB]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import psutil

import onnxmill
from benchmarks.build import our_model
from onnxmill.engine.model import Model
from onnxmill.system.resources import peak_memory

# How many rows, and their prompts' length.
SHAPES = {"short": (96, 16), "long": (2, 4000)}
ANSWER = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}


def seconds(model: Model, kinds: list[str]) -> float:
    random = np.random.default_rng(0)
    prompts = [
        row for kind in kinds for row in random.integers(model.spec.vocab_size, size=SHAPES[kind])
    ]
    start = time.perf_counter()
    model.generate([{"prompt": prompt.tolist()} for prompt in prompts], **ANSWER)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--memory", default="1GB")
    given = parser.parse_args()
    artifact, before = our_model(given.model, "int8"), psutil.Process().memory_info().rss
    model = onnxmill.load(artifact, memory=given.memory)
    model.generate("Warm up.", **ANSWER)
    for kinds in (["short"], ["long"], ["short", "long"]):
        print(f"{' and '.join(kinds)}: {seconds(model, kinds):.1f} s", flush=True)
    peak = peak_memory()
    print(f"The peak was {peak / 1e6:.0f} MB, of which {before / 1e6:.0f} came before the model")


if __name__ == "__main__":
    main()
