"""What a large model needs, from one layer at its real width with random weights.

python -m benchmarks.one_layer CONFIG.json [--precisions int8 int4] [--threads N]

The layer is exported and run twice: with the real token tables, and with next to none. The whole
model's time is the first time plus the second for each further layer. The gate is left out, and so
are decoding a source in FP8 or MXFP4, and the other layers' work on calibration's prompts, as
opposed to their answers. Rows are short, so attention costs little.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.full_size import write_weights
from benchmarks.peers import WORK
from benchmarks.usage import measure
from onnxmill.artifact import WEIGHTS
from onnxmill.config.recipe import resolve_recipe
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.exporting.native import steps
from onnxmill.exporting.native.schemes import choose_scheme, stored_bytes
from onnxmill.exporting.plan import read_prompts
from onnxmill.families.catalog import describe
from onnxmill.families.config import Config
from onnxmill.families.weights import Shapes, weight_shapes
from onnxmill.progress import silent
from tests.support.models import tiny_model

_SMALL_VOCABULARY = 2048
_PROMPT_TOKENS, _NEW_TOKENS, _BATCHES = 512, 64, (1, 64)


def layer_shapes(config: Path, work: Path) -> tuple[int, Shapes, Shapes]:
    """How many layers there are, the shapes of one, and those of the whole model."""
    (work / "config.json").write_text(config.read_text())
    architecture, layout = describe(Config.read(work))
    shapes, count = weight_shapes(architecture, layout), len(architecture.layers)
    first, *others = (
        {name.split(".", 2)[2]: s for name, s in shapes.items() if name.startswith(f"layers.{n}.")}
        for n in range(count)
    )
    if any(other != first for other in others):
        sys.exit("This model's layers differ in their weights, so one cannot stand for all.")
    return count, {f"layers.0.{role}": shape for role, shape in first.items()}, shapes


def write_model(config: Path, folder: Path, **changes: int) -> None:
    values = json.loads(config.read_text())
    values = values.get("text_config", values) | {"num_hidden_layers": 1} | changes
    values.pop("quantization_config", None)
    if values.get("layer_types"):
        values["layer_types"] = values["layer_types"][:1]
    tokens = json.loads((tiny_model(folder) / "config.json").read_text())  # for its tokenizer
    values |= {key: value for key, value in tokens.items() if key.endswith("_token_id")}
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text(json.dumps(values))
    # Each token then picks experts of its own, as it does in a trained model.
    write_weights(folder, embedding_spread=1)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def export(source: Path, precision: str, _threads: int | None) -> dict[str, float]:
    recipe = resolve_recipe(str(source), precision=precision)
    prompts = read_prompts(recipe).calibration
    exported = steps.export(recipe, source, source, silent)
    out, saved = source.with_suffix(f".{precision}"), source.with_suffix(".saved")
    return {
        "export": seconds(lambda: steps.quantize(recipe, exported, prompts, out, saved, silent))
    }


def generate(source: Path, precision: str, threads: int | None) -> dict[str, float]:
    model = Model(source.with_suffix(f".{precision}"), threads=threads)
    vocabulary = min(model.spec.vocab_size, _SMALL_VOCABULARY)
    tokens = np.random.default_rng(0).integers(vocabulary, size=_PROMPT_TOKENS).tolist()

    def answer(rows: int) -> None:
        body = {"max_tokens": _NEW_TOKENS, "temperature": 1, "ignore_eos": True}
        requests = (parse_request(body | {"prompt": [t], "seed": t}) for t in tokens[:rows])
        for _, outcome in model.run(enumerate(requests)):
            if isinstance(outcome, Exception):
                raise outcome

    answer(max(_BATCHES))  # Loads every expert.
    times = {str(rows): seconds(lambda rows=rows: answer(rows)) for rows in _BATCHES}
    if model.spec.vocab_size == _SMALL_VOCABULARY:
        # A last layer's MLP takes only the tokens that get logits, so all must get them.
        times["prompt"] = seconds(lambda: model.logits(tokens))
    return times


def in_a_child(task: Callable, source: Path, precision: str, threads: int | None) -> dict:
    """The task's times, and its peak memory."""
    call = json.dumps([task.__name__, str(source), precision, threads])
    usage = measure(sys.executable, "-m", __spec__.name, "--child", call)
    return json.loads(source.with_suffix(".json").read_text()) | {"peak": usage.peak_bytes}


def report(config: Path, precisions: list[str], threads: int | None, work: Path) -> None:
    layers, layer, everything = layer_shapes(config, work)
    parameters = sum(map(math.prod, everything.values()))
    print(f"{layers} layers, {parameters / 1e9:.2f}B parameters, {_gb(2 * parameters)} as bf16")
    sources = work / "with-tables", work / "alone"
    write_model(config, sources[0])
    write_model(config, sources[1], vocab_size=_SMALL_VOCABULARY)

    def other_layers(precision: str) -> int:
        matrices = ((name, shape) for name, shape in layer.items() if len(shape) == 2)
        sizes = (stored_bytes(s, choose_scheme(name, s[1], precision)) for name, s in matrices)
        return (layers - 1) * sum(sizes)

    for precision in precisions:
        first, each = (
            {task: in_a_child(task, source, precision, threads) for task in (export, generate)}
            for source in sources
        )
        size = (sources[0].with_suffix(f".{precision}") / WEIGHTS).stat().st_size
        times = {
            name: taken + (layers - 1) * each[task][name]
            for task in (export, generate)
            for name, taken in first[task].items()
        }
        print(f"{precision}: the artifact takes {_gb(size + other_layers(precision))}")
        print(
            f"  export: {times['export'] / 60:.1f} min, {_gb(first[export]['peak'])} at the peak; "
            f"measured {first[export]['export']:.0f} s with the tables and "
            f"{each[export]['export']:.0f} s without"
        )
        if precision == "int4":
            print(
                f"  its text comes from an int8 build, whose other layers add "
                f"{_gb(other_layers('int8'))} to that peak, and to the disk in use"
            )
        memory = first[generate]["peak"] + other_layers(precision)
        print(f"  generation: {_gb(memory)} before the other layers' cache")
        print(f"    prompts: {_PROMPT_TOKENS / (layers * each[generate]['prompt']):.1f} tokens/s")
        for rows in _BATCHES:
            rate = rows * _NEW_TOKENS / times[str(rows)]
            print(f"    answers, {rows} at once: {rate:.1f} tokens/s")


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        task, source, *rest = json.loads(sys.argv[2])
        times = {"export": export, "generate": generate}[task](Path(source), *rest)
        Path(source).with_suffix(".json").write_text(json.dumps(times))
        sys.exit()
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--precisions", nargs="+", choices=["int8", "int4"], default=["int8"])
    parser.add_argument("--threads", type=int, help="for generation")
    given = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        report(given.config, given.precisions, given.threads, Path(scratch))
