"""The whole line on a small real model: export, gate, publish, and answer a file of prompts.

Everything is written under ./demo/. `make demo` runs it.
"""

import json
import logging
import os
import sys
import textwrap
from pathlib import Path

import onnxmill

RECIPE = "smollm2-135m"
PROMPTS = Path(__file__).with_name("prompts.jsonl")
STORE = Path("demo/store")
OUTPUT = Path("demo/answers")
MAX_TOKENS = 64
ANSWERS_SHOWN = 3


def main() -> None:
    # The stages report through this logger, and Prefect's own lines would only repeat them.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    log = logging.getLogger("onnxmill")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False

    model = onnxmill.export(RECIPE, store=STORE)
    log.info("Answering %s.", PROMPTS.name)
    # A finished job would only be reported again, and the demo is there to be seen running.
    job = onnxmill.generate(
        PROMPTS, model.ref, OUTPUT, store=STORE, max_tokens=MAX_TOKENS, overwrite=True
    )

    print(f"\n{model.text()}\n\n{job.text()}")
    show_answers()
    print(
        "\nNext, your own prompts:\n"
        f"  .venv/bin/onnxmill generate FILE --model {RECIPE} --store demo/store --output answers"
    )


def show_answers() -> None:
    with PROMPTS.open() as prompts, (OUTPUT / "results.jsonl").open(encoding="utf-8") as results:
        for _, prompt, result in zip(range(ANSWERS_SHOWN), prompts, results, strict=False):
            choice = json.loads(result)["response"]["body"]["choices"][0]
            answer = choice["message"]["content"] + ("…" * (choice["finish_reason"] == "length"))
            print(f"\n> {json.loads(prompt)['prompt']}")
            for line in answer.splitlines():
                # A model may write characters that a terminal would obey.
                line = "".join(each if each.isprintable() else " " for each in line)
                print(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="  "))


if __name__ == "__main__":
    try:
        main()
    except onnxmill.OnnxmillError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
