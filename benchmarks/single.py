"""One prompt at a time: the rate of decoding, apart from the wait for the first token.

python -m benchmarks.single MODEL_FOLDER FILE.jsonl [--entries ENTRY ...] [--rows N] [--tokens N]
"""

from pathlib import Path

from benchmarks.entries import Entry, medians, new_parser, print_table, read_work, take_turns

ENTRIES = [
    *("onnxmill:int8", "openvino:int8", "openvino:int8:stateful=true"),
    *("genai:int8", "llama.cpp:Q8_0"),
    *("onnxmill:int4", "openvino:int4", "openvino:int4:stateful=true"),
    *("genai:int4", "llama.cpp:Q4_0"),
]


def main() -> None:
    parser = new_parser(__doc__, ENTRIES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=4, help="take the first N rows")
    parser.add_argument("--tokens", type=int, default=96, help="decode N after the first")
    given = parser.parse_args()
    entries = [Entry(name, given.model, given.threads) for name in given.entries]

    prompts = read_work(given.file, given.model, every=1)["prompts"][: given.rows]
    work = {"prompts": prompts, "lengths": [1 + given.tokens] * len(prompts), "alone": True}
    runs = take_turns(entries, work, given.rounds)
    waits = {name: medians(runs[name])["prefill_seconds"] / len(prompts) for name in runs}
    more = {name: {"First token, ms": f"{1000 * wait:.0f}"} for name, wait in waits.items()}
    print_table("Decoding one row", runs, more)


if __name__ == "__main__":
    main()
