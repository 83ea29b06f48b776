"""What the gate measures on sound artifacts, which is what its default limits rest on.

python -m benchmarks.gate MODEL_FOLDER fp32 int8 int4 fp16 [--reports FOLDER]
"""

import argparse
import tempfile
import time
from pathlib import Path

from onnxmill.artifact import Precision
from onnxmill.build import native
from onnxmill.parity.gate import validate
from onnxmill.parity.settings import GateSettings


def measure(model: Path, precision: Precision, reports: Path | None) -> None:
    provider = "cuda" if precision == "fp16" else "cpu"
    started: dict[str, float] = {}

    def note(activity: str, done: int, total: int) -> None:
        started.setdefault(activity, time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        native.write_artifact(native.export(model), work / "artifact", precision, provider)
        start = time.perf_counter()
        report = validate(work / "artifact", model, GateSettings(), work, progress=note)
        seconds = time.perf_counter() - start
    print(report.markdown())
    if reports:
        report.write(reports / precision)
    for activity, moment in started.items():
        print(f"{moment - start:6.1f} s  {activity}")
    print(f"{seconds:6.1f} s  Done\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face folder")
    parser.add_argument("precisions", nargs="+", choices=["fp32", "fp16", "int8", "int4"])
    parser.add_argument("--reports", type=Path, help="keep each report in this folder")
    arguments = parser.parse_args()
    for chosen in arguments.precisions:
        measure(arguments.model, chosen, arguments.reports)
