"""The whole line on a small real model: export, gate, publish, and answer a file of prompts.

Everything is written under ./demo/. `make demo` runs it.
"""

import json
import sys
import textwrap
from pathlib import Path

from onnxmill.cli.output import print_note, printable, show_logs, show_progress
from onnxmill.errors import OnnxmillError
from onnxmill.pipeline.server import prefect_api

RECIPE = "smollm2-135m"
PROMPTS = Path(__file__).with_name("prompts.jsonl")
STORE = Path("demo/store").absolute()
OUTPUT = Path("demo/answers").absolute()
MAX_TOKENS = 64
ANSWERS_SHOWN = 3


def main() -> None:
    show_logs()
    with show_progress(), prefect_api():
        from onnxmill.flows.export import export
        from onnxmill.flows.generate import generate

        model = export(RECIPE, store=str(STORE))
        job = generate(
            input=str(PROMPTS),
            model=model.ref,
            output=str(OUTPUT),
            store=str(STORE),
            max_tokens=MAX_TOKENS,
            # A finished job would only be reported again, and the demo is there to be seen running.
            overwrite=True,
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
            for line in printable(answer).splitlines():
                print(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="  "))


if __name__ == "__main__":
    try:
        main()
    except OnnxmillError as error:
        print_note(f"Error: {error}")
        sys.exit(error.exit_code)
