"""Time, memory and Prefect task runs of `onnxmill generate` as its input grows, from S3 to S3.

    python -m benchmarks.scale [--rows 100000 1000000] [--files 1 2000]

The model is as small as can be and writes one token a row, so that the job's own costs show.
Time is judged in CPU seconds, which other work on the machine disturbs least.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import psutil

from benchmarks.servers import running_servers
from onnxmill.store import open_storage
from tests.support.jobs import publish
from tests.support.models import build, tiny_model
from tests.support.prefect_server import ONNXMILL
from tests.support.s3 import BUCKET

SMALLEST = {
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
MOST_GROWTH_MB = 200
MOST_SLOWDOWN_PER_ROW = 1.2


def write_input(uri, rows, files):
    storage = open_storage(uri)
    for file in range(files):
        numbers = range(file * rows // files, (file + 1) * rows // files)
        lines = (f'{{"id": "row-{number}", "prompt": "{number % 10}"}}\n' for number in numbers)
        storage.write(f"{file:05}.jsonl", "".join(lines).encode())


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def resident_bytes(process):
    with suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0


def measure(root, api, rows, files):
    input, output = f"{root}/in-{rows}-{files}", f"{root}/out-{rows}-{files}"
    write_input(input, rows, files)
    command = ["generate", input, "--output", output, "--model", "tiny", "--store", f"{root}/store"]
    tasks, cpu, began, peak = task_runs(api), cpu_seconds(), time.monotonic(), 0
    with subprocess.Popen(
        [*ONNXMILL, *command, "--raw", "--max-tokens", "1", "--threads", "1"], stdout=sys.stderr
    ) as job:
        process = psutil.Process(job.pid)
        while job.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.5)
    assert job.returncode == 0
    cpu, seconds = cpu_seconds() - cpu, time.monotonic() - began
    with open_storage(output).open("results.jsonl") as results:
        for number, line in zip(range(rows), results, strict=True):
            assert f'"custom_id": "row-{number}"'.encode() in line
    time.sleep(10)  # the server records task runs after a delay
    return {
        "rows": rows,
        "files": files,
        "cpu_seconds": round(cpu, 1),
        "wall_seconds": round(seconds, 1),
        "peak_mb": round(peak / 1e6),
        "task_runs": task_runs(api) - tasks,
    }


def task_runs(api):
    return httpx.post(f"{api}/task_runs/count", timeout=600).raise_for_status().json()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--files", type=int, nargs="+", default=[1, 2000])
    options = parser.parse_args()

    with running_servers() as (folder, api):
        source = tiny_model(folder / "source", **SMALLEST)
        build(source, folder / "artifact", "fp32")
        root = f"s3://{BUCKET}/scale"
        publish(f"{root}/store", folder / "artifact")

        for files in options.files:
            runs = []
            for rows in options.rows:
                runs.append(measure(root, api, rows, files))
                print(json.dumps(runs[-1]), flush=True)
            small, large = runs
            per_row = [run["cpu_seconds"] / run["rows"] for run in runs]
            assert per_row[1] <= MOST_SLOWDOWN_PER_ROW * per_row[0], "time is not linear"
            assert large["peak_mb"] - small["peak_mb"] < MOST_GROWTH_MB, "memory grows"
            assert large["task_runs"] == small["task_runs"], "the number of tasks grows"


if __name__ == "__main__":
    main()
