"""Whole prompt files through our engine and the peers. docs/benchmarks.md has the method.

python -m benchmarks.speed MODEL_FOLDER FILE.jsonl ... [--entries ENTRY ...] [--chart FILE]

An entry is ENGINE:VARIANT, then any settings as :NAME=JSON;NAME=JSON. For example
onnxmill:int8:temperature=0.8, onnxmill:int8:schema=true or openvino:int4:max_num_seqs=32.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import charts, peers
from benchmarks.build import our_model
from benchmarks.ceiling import best_int8_rate, operations
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.prompts.rows import read_requests

ENTRIES = [
    *("onnxmill:int8", "openvino:int8", "onnxmill:int4", "openvino:int4"),
    *("genai:int4", "transformers:bfloat16", "transformers:float32"),
]
_SERVER = "llama-server:given"
_SETTINGS = {
    "openvino": {
        "max_num_seqs": 96,
        "max_num_batched_tokens": 1024,
        "enable_prefix_caching": True,
        "cache_size": 2,
    },
    "genai": {"batch": 32},  # the most that it takes
    "transformers": {"batch": 32},
    "llama-server": {"clients": 32},
}
# Too long to finish, so that the answers keep their forced lengths.
_STEP = {
    "type": "object",
    "properties": {"step": {"type": "string"}, "value": {"type": "number"}},
    "required": ["step", "value"],
    "additionalProperties": False,
}
_ENDLESS_JSON = {
    "type": "json_schema",
    "json_schema": {"name": "steps", "schema": {"type": "array", "items": _STEP, "minItems": 100}},
}


def launcher(entry: str, model: Path, llama_server: str | None) -> tuple[list[object], dict]:
    """The command that runs the entry, and its part of the job."""
    engine, variant, *pairs = entry.split(":", 2)
    settings = _SETTINGS.get(engine, {}) | {
        name: json.loads(value)
        for pair in (pairs[0].split(";") if pairs else [])
        for name, _, value in [pair.partition("=")]
    }
    match engine:
        case "onnxmill":
            python, script, source = sys.executable, "ours", our_model(model, variant)
        case "llama-server":
            python, script, source = sys.executable, "llama_server", llama_server
        case "openvino" | "genai":
            convert = peers.openvino_model if engine == "openvino" else peers.genai_model
            python, script, source = peers.python_for(engine), engine, convert(model, variant)
        case "transformers":
            python, script, source = peers.python_for(engine), engine, model
            settings["dtype"] = variant
        case _:
            sys.exit(f"There is no engine {engine!r}.")
    if settings.pop("schema", False):
        settings |= {"response_format": _ENDLESS_JSON, "ignore_eos": False}
    job = {"model": str(source), "settings": settings}
    return [python, "-m", f"benchmarks.engines.{script}"], job


def read_work(file: Path, model: Path, every: int) -> dict:
    tokenizer, requests = Tokenizer(model), read_requests(str(file))[::every]
    return {
        "prompts": [tokenizer.encode_request(request)[0] for request in requests],
        "lengths": [request.max_tokens for request in requests],
    }


def run_job(command: list[object], job: dict) -> dict:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(job, file)
        file.flush()
        output = peers.run(*command, file.name)
    return json.loads(output.split("\nRESULT ")[1].splitlines()[0])


def print_table(title: str, runs: dict[str, list[dict]], least_seconds: float) -> None:
    """Each entry's time is also given over the first entry's."""
    columns = ["Seconds", "CPU s", "Peak GB", "Tokens/s", "Of the limit", "÷ first", "Each round"]
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    first, *_ = runs.values()
    for entry, results in runs.items():
        median = _medians(results)
        seconds = median["seconds"]
        usage = [f"{median['cpu_seconds']:.0f}", f"{median['peak_bytes'] / 1e9:.1f}"]
        rounds = zip(results, first, strict=False)  # The server runs once.
        cells = [
            f"{seconds:.1f}",
            *(["–", "–"] if entry == _SERVER else usage),
            f"{median['tokens'] / seconds:.1f}",
            f"{least_seconds / seconds:.0%}",
            f"{seconds / _medians(first)['seconds']:.2f}",
            ", ".join(f"{own['seconds'] / other['seconds']:.2f}" for own, other in rounds),
        ]
        print(f"| {entry} | {' | '.join(cells)} |", flush=True)


def _medians(results: list[dict]) -> dict[str, float]:
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--entries", nargs="+", default=ENTRIES)
    parser.add_argument("--llama-server", metavar="URL")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--every", type=int, default=1, help="take every Nth row")
    parser.add_argument("--chart", type=Path)
    given = parser.parse_args()
    entries = given.entries + ([_SERVER] if given.llama_server else [])
    launchers = {entry: launcher(entry, given.model, given.llama_server) for entry in entries}

    limit, rates = best_int8_rate(given.threads), {}
    print(f"ONNX Runtime's best int8 rate here: {limit / 1e9:.0f} GOP/s")
    for file in given.files:
        work, runs = read_work(file, given.model, given.every), defaultdict(list)
        for number in range(given.rounds):  # There and back, so that a drift falls on all alike.
            for entry, (command, job) in list(launchers.items())[:: -1 if number % 2 else 1]:
                if entry == _SERVER and runs[entry]:
                    continue  # It would still have the prompts cached.
                runs[entry].append(run_job(command, job | work | {"threads": given.threads}))
                print(f"{entry}: {runs[entry][-1]['seconds']:.1f} s", file=sys.stderr, flush=True)

        least_seconds = operations(given.model, work["prompts"], work["lengths"]) / limit
        print_table(file.name, runs, least_seconds)
        rates[file.name] = {
            entry: sum(work["lengths"]) / _medians(results)["seconds"]
            for entry, results in runs.items()
        }
    if given.chart:
        charts.tokens_per_second(rates, peers.model_name(given.model), given.chart)


if __name__ == "__main__":
    main()
