"""What `--dry-run` says of a job, beside what the job then takes.

python -m benchmarks.estimates MODEL_FOLDER FILE.jsonl... [--kernels stock]
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.build import our_model
from tests.support.prefect_server import ONNXMILL


def generate(*arguments: object) -> dict[str, float]:
    command = [*ONNXMILL, "generate", "--json", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--kernels", default="auto")
    given = parser.parse_args()
    flags = ("--model", our_model(given.model, "int8"), "--kernels", given.kernels)
    for file in given.files:
        said = generate(file, *flags, "--dry-run")
        with tempfile.TemporaryDirectory() as output:
            took = generate(file, *flags, "--output", output)["seconds"]
        print(
            f"{file.name}: estimated {said['seconds']:.1f} s and {said['memory_bytes'] / 1e9:.2f} "
            f"GB, took {took:.1f} s: {said['seconds'] / took - 1:+.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
