"""Whole prompt files through our engine and the peers. docs/benchmarks.md has the method.

python -m benchmarks.speed MODEL_FOLDER FILE.jsonl ... [--entries ENTRY ...] [--chart FILE]
"""

from pathlib import Path

from benchmarks import charts, peers
from benchmarks.ceiling import best_int8_rate, operations
from benchmarks.entries import Entry, medians, new_parser, print_table, read_work, take_turns

ENTRIES = [
    *("onnxmill:int8", "openvino:int8", "llama.cpp:Q8_0"),
    *("onnxmill:int4", "openvino:int4", "llama.cpp:Q4_0", "genai:int4"),
    *("transformers:bfloat16", "transformers:float32"),
]


def main() -> None:
    parser = new_parser(__doc__, ENTRIES)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take every Nth row")
    parser.add_argument("--chart", type=Path)
    given = parser.parse_args()
    entries = [Entry(name, given.model, given.threads) for name in given.entries]

    limit, rates = best_int8_rate(given.threads), {}
    for file in given.files:
        work = read_work(file, given.model, given.every)
        runs = take_turns(entries, work, given.rounds)
        limit = max(limit, best_int8_rate(given.threads))  # A busy host lowers any one reading.
        print(f"\nONNX Runtime's best int8 rate here: {limit / 1e9:.0f} GOP/s")
        seconds = {name: medians(results)["seconds"] for name, results in runs.items()}
        least = operations(given.model, work["prompts"], work["lengths"]) / limit
        shares = {name: {"Of the limit": f"{least / seconds[name]:.0%}"} for name in runs}
        print_table(file.name, runs, shares)
        rates[file.name] = {name: sum(work["lengths"]) / seconds[name] for name in runs}
    if given.chart:
        charts.tokens_per_second(rates, peers.model_name(given.model), given.chart)


if __name__ == "__main__":
    main()
