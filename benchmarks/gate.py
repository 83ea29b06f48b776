"""What the gate measures on sound artifacts, which is what its default limits rest on.

python -m benchmarks.gate MODEL_FOLDER VARIANT ... [--reports FOLDER]

See benchmarks.build for the variants.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.build import our_model
from onnxmill.config.gate import GateSettings
from onnxmill.gate.validation import validate


def measure(model: Path, variant: str, reports: Path | None) -> None:
    artifact = our_model(model, variant)
    with tempfile.TemporaryDirectory() as work:
        start = time.perf_counter()
        report = validate(artifact, model, GateSettings(), Path(work))
    print(f"{report.markdown()}\nThe gate took {time.perf_counter() - start:.0f} s", flush=True)
    if reports:
        report.write(reports / variant)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--reports", type=Path, help="keep each report in this folder")
    given = parser.parse_args()
    for chosen in given.variants:
        measure(given.model, chosen, given.reports)
