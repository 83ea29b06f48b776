"""What ten labels cost behind prompts of 200 tokens, against answers of one token.

python -m benchmarks.labels MODEL_FOLDER [--rows N] [--rounds N] [--kernels stock]
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import onnxmill
from benchmarks.build import our_model

LABELS = [
    *("billing", "bug", "bug report", "feature request", "account access"),
    *("shipping", "refund", "security", "cancellation", "other"),
]
PROMPT_TOKENS = 200


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kernels", default="auto")
    given = parser.parse_args()
    model = onnxmill.load(our_model(given.model, "int8"), kernels=given.kernels)
    shape = (given.rows, PROMPT_TOKENS)
    prompts = np.random.default_rng(0).integers(model.spec.vocab_size, size=shape).tolist()

    def seconds(**fields: object) -> float:
        start = time.perf_counter()
        model.generate([{"prompt": prompt} for prompt in prompts], temperature=0, **fields)
        return time.perf_counter() - start

    model.generate("Warm up.", labels=LABELS)
    tokens = sum(len(model.tokenizer.encode(label, False)) for label in LABELS)
    ratios = [seconds(labels=LABELS) / seconds(max_tokens=1) for _ in range(given.rounds)]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"Labels of {tokens} tokens in all cost {statistics.median(ratios):.2f} times ({each})")


if __name__ == "__main__":
    main()
