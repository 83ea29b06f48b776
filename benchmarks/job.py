"""What a job from S3 to S3 costs beyond the bare engine, and what a temporary server adds.

python -m benchmarks.job MODEL_FOLDER FILE.jsonl [--every N] [--rounds N]
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import onnxmill
from benchmarks.build import our_model
from benchmarks.servers import running_servers
from benchmarks.usage import measure
from onnxmill.prompts.rows import read_requests
from onnxmill.store import open_storage
from tests.support.jobs import publish
from tests.support.prefect_server import ONNXMILL
from tests.support.s3 import BUCKET

ROOT = f"s3://{BUCKET}/job"


def bare_seconds(artifact: Path) -> float:
    model, requests = onnxmill.load(artifact), read_requests(f"{ROOT}/prompts.jsonl")
    start = time.perf_counter()
    model.generate(requests)
    return time.perf_counter() - start


def job_seconds(output: str, *flags: object) -> float:
    places = ("--output", f"{ROOT}/{output}", "--store", f"{ROOT}/store")
    command = (*ONNXMILL, "generate", f"{ROOT}/prompts.jsonl", "--model", "model", *places)
    return measure(*command, *flags).seconds


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth row")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    artifact = our_model(given.model, "int8")
    with running_servers():
        publish(f"{ROOT}/store", artifact, "model")
        rows = given.file.read_bytes().splitlines(keepends=True)[:: given.every]
        open_storage(ROOT).write("prompts.jsonl", b"".join(rows))
        # In turns. The first job pulls the model too.
        turns = [(job_seconds(f"whole-{n}"), bare_seconds(artifact)) for n in range(given.rounds)]
        job, bare = map(statistics.median, zip(*turns, strict=True))
        print(f"The job took {job:.1f} s, and the loaded engine alone {bare:.1f} s")
        running = job_seconds("running", "--limit", 1)
        os.environ["PREFECT_API_URL"] = ""
        temporary = job_seconds("temporary", "--limit", 1)
        print(f"One row took {running:.1f} s, and {temporary:.1f} s with a temporary server")


if __name__ == "__main__":
    main()
