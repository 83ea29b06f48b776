"""The engines that are timed, each in processes of its own, and the tables of their results.

An entry is ENGINE:VARIANT, then any settings as :NAME=JSON;NAME=JSON. Each script in `engines/`
lists its own. These three are shared:

    threads=1     in place of --threads
    processes=2   that many copies of the engine, which share out the rows and the threads
    avx2=true     no wider instructions, for onnxmill's own kernels and OpenVINO
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import peers
from benchmarks.build import our_model
from benchmarks.engines.timing import READY, RESULT
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.prompts.rows import read_requests

Result = dict[str, float]

_AVX2_ONLY = {
    "onnxmill": {"ONNXMILL_KERNEL_TARGET": "avx2"},
    "openvino": {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"},  # products; the rest
}


class Entry:
    """Making one installs its engine and converts the model, unless an earlier run has."""

    def __init__(self, name: str, model: Path, threads: int) -> None:
        self.name = name
        engine, variant, *pairs = name.split(":", 2)
        settings = {
            key: json.loads(value)
            for pair in (pairs[0].split(";") if pairs else [])
            for key, _, value in [pair.partition("=")]
        }
        self._processes = settings.pop("processes", 1)
        each, spare = divmod(settings.pop("threads", threads), self._processes)
        if spare:
            sys.exit(f"{name}: the threads must be a multiple of the processes.")
        avx2 = settings.pop("avx2", False)
        if avx2 and (engine not in _AVX2_ONLY or settings.get("kernels") == "stock"):
            sys.exit(f"{name}: only onnxmill's own kernels and OpenVINO can be held to AVX2.")
        self._variables = _AVX2_ONLY[engine] if avx2 else {}
        python, script, source = _prepare(engine, variant, model)
        self._command = [python, "-m", f"benchmarks.engines.{script}"]
        self._job = {"model": str(source), "variant": variant, "threads": each}
        self._job["settings"] = settings

    def run(self, work: dict) -> Result:
        """The processes start their rows together, once all have loaded."""
        with ExitStack() as stack:
            children = [self._start(work, first, stack) for first in range(self._processes)]
            for child in children:
                self._read(child, READY)
            for child in children:
                child.stdin.close()
            results = [json.loads(self._read(child, RESULT)) for child in children]
        side_by_side = {"seconds": max, "load_seconds": max}
        return {key: side_by_side.get(key, sum)(one[key] for one in results) for key in results[0]}

    def _start(self, work: dict, first: int, stack: ExitStack) -> subprocess.Popen:
        share = {key: work[key][first :: self._processes] for key in ("prompts", "lengths")}
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "job.json")
        file.write_text(json.dumps(self._job | work | share))
        child = subprocess.Popen(
            [*self._command, file],
            env=os.environ | self._variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(child)
        stack.callback(child.kill)
        return child

    def _read(self, child: subprocess.Popen, mark: str) -> str:
        """The rest of the next line that begins with `mark`."""
        said = ""
        for line in child.stdout:
            if line.startswith(mark):
                return line.removeprefix(mark)
            said += line
        sys.exit(f"{self.name} failed with exit code {child.wait()}:\n{said[-3000:]}")


def _prepare(engine: str, variant: str, model: Path) -> tuple[Path | str, str, Path]:
    """The engine's Python, its script, and the model in its format."""
    match engine:
        case "onnxmill":
            return sys.executable, "ours", our_model(model, variant)
        case "openvino":
            return peers.python_for(engine), engine, peers.openvino_model(model, variant)
        case "genai":
            return peers.python_for(engine), engine, peers.genai_model(model, variant)
        case "llama.cpp":
            return peers.python_for("llama-cpp-python"), "llama", peers.gguf_model(model, variant)
        case "transformers":
            return peers.python_for(engine), engine, model
    sys.exit(f"There is no engine {engine!r}.")


def new_parser(usage: str, entries: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=f"{usage}\n{__doc__}")
    parser.add_argument("model", type=Path)
    parser.add_argument("--entries", nargs="+", default=entries)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def read_work(file: Path, model: Path, every: int) -> dict:
    tokenizer, requests = Tokenizer(model), read_requests(str(file))[::every]
    return {
        "prompts": [tokenizer.encode_request(request)[0] for request in requests],
        "lengths": [request.max_tokens for request in requests],
    }


def take_turns(entries: Sequence[Entry], work: dict, rounds: int) -> dict[str, list[Result]]:
    """There and back, so that a drift falls on all alike."""
    runs = defaultdict(list)
    for number in range(rounds):
        for entry in entries[:: -1 if number % 2 else 1]:
            runs[entry.name].append(result := entry.run(work))
            print(f"{entry.name}: {result['seconds']:.1f} s", file=sys.stderr, flush=True)
    return runs


def medians(results: Sequence[Result]) -> Result:
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def print_table(
    title: str, runs: Mapping[str, list[Result]], more: Mapping[str, Mapping[str, str]]
) -> None:
    """`more` has further cells, by entry and then by column. Times are also over the first's."""
    first, *_ = runs.values()
    for name, results in runs.items():
        median = medians(results)
        rounds = zip(results, first, strict=True)
        cells = {
            "Seconds": f"{median['seconds']:.1f}",
            "Tokens/s": f"{median['tokens'] / median['seconds']:.1f}",
            **more[name],
            "CPU s": f"{median['cpu_seconds']:.0f}",
            "Load s": f"{median['load_seconds']:.2f}",
            "Peak GB": f"{median['peak_bytes'] / 1e9:.2f}",
            "÷ first": f"{median['seconds'] / medians(first)['seconds']:.2f}",
            "Each round": ", ".join(f"{a['seconds'] / b['seconds']:.2f}" for a, b in rounds),
        }
        if results is first:
            print(f"\n| {title} | {' | '.join(cells)} |\n|---|{'--:|' * len(cells)}")
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)
