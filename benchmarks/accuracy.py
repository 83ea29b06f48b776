"""KL against size, for our artifacts and the peers'. docs/benchmarks.md has the method.

python -m benchmarks.accuracy MODEL_FOLDER wikitext2.txt [ENTRY ...] [--chart FILE]

An entry is one of:

    onnxmill:VARIANT   see benchmarks.build. Add +stock for ONNX Runtime's own operators, and
                       +decoded to feed the scored tokens as answers do.
    genai:int4         or genai:k_quant_mixed
    llama.cpp:Q4_K_M   or another type. Add +imatrix, with --importance-text.
"""

import argparse
import hashlib
import json
import re
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

import onnxmill
from benchmarks import charts, peers
from benchmarks.build import our_model
from onnxmill.artifact import WEIGHTS
from onnxmill.engine.model import Model
from onnxmill.engine.request import parse_request
from onnxmill.gate.metrics import kl_divergence
from onnxmill.gate.reference import reference_logits

ROWS, LENGTH = 8, 512
SCORED = slice(256, 511)
ENTRIES = [
    *(f"onnxmill:{variant}" for variant in ("int8", "int8+stock", "int8+stock+decoded")),
    *(f"onnxmill:{variant}" for variant in ("int4", "int4+stock", "int4-rtn")),
    *(f"genai:{variant}" for variant in ("int4", "k_quant_mixed")),
    *(f"llama.cpp:{kind}" for kind in ("Q4_0", "IQ4_NL", "Q4_K_M")),
]


class Result(NamedTuple):
    size: int
    kl: float
    same_top: float


class Scorer:
    def __init__(self, model: Path, text: Path, importance_text: Path | None) -> None:
        self._model, self._text, self._importance_text = model, text, importance_text
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        ids = tokenizer.encode(text.read_text(encoding="utf-8"), add_special_tokens=False).ids
        self._rows = np.array(ids[: ROWS * LENGTH]).reshape(ROWS, LENGTH)
        digest = hashlib.sha256(self._rows.tobytes()).hexdigest()[:12]
        self._folder = peers.made_path(model, f"scores-{digest}")
        self._folder.mkdir(parents=True, exist_ok=True)

    def score(self, entry: str) -> Result:
        """A peer's result is kept. Ours is measured afresh, since the engine may have changed."""
        engine, _, variant = entry.partition(":")
        if engine == "onnxmill":
            return self._ours(variant)
        kept = self._folder / f"{engine}-{variant}.json"
        if not kept.exists():
            measure = {"genai": self._genai, "llama.cpp": self._llama}[engine]
            kept.write_text(json.dumps(measure(variant)))
        return Result(*json.loads(kept.read_text()))

    def _ours(self, variant: str) -> Result:
        variant, *options = variant.split("+")
        if unknown := {*options} - {"stock", "decoded"}:
            sys.exit(f"There is no option +{unknown.pop()}. Choose from +stock and +decoded.")
        folder = our_model(self._model, variant)
        model = onnxmill.load(folder, kernels="stock" if "stock" in options else "onnxmill")
        prefilled = (model.logits(row)[SCORED] for row in self._rows)
        logits = _decoded(model, self._rows.tolist()) if "decoded" in options else prefilled
        return self._compare(_size(folder, WEIGHTS, "*.onnx"), logits)

    def _genai(self, variant: str) -> Result:
        folder = peers.genai_model(self._model, variant)
        rows, logits = self._folder / "rows.npy", self._folder / "logits.npy"
        np.save(rows, self._rows[:, : SCORED.stop])
        script = "benchmarks.engines.genai_logits"
        peers.run(peers.python_for("genai"), "-m", script, folder, rows, SCORED.start, logits)
        result = self._compare(_size(folder, "model.onnx*"), np.load(logits, mmap_mode="r"))
        logits.unlink()
        return result

    def _llama(self, variant: str) -> Result:
        """Its own tool scores the same positions, against its own fp16 file."""
        kind, _, weighted = variant.partition("+")
        file = peers.gguf_model(self._model, kind, self._importance_text if weighted else None)
        base = self._folder / "llama.kld"
        tool = [peers.llama_program("llama-perplexity"), "-c", LENGTH, "--chunks", ROWS]
        tool += [*peers.LLAMA_THREADS, "-f", self._text, "--kl-divergence-base"]
        if not base.exists():
            partial = base.with_suffix(".partial")
            peers.run(*tool, partial, "-m", peers.gguf_model(self._model, "F16"))
            partial.rename(base)
        output = peers.run(*tool, base, "--kl-divergence", "-m", file)
        kl, same = (re.search(rf"{k}:\s+([\d.]+)", output)[1] for k in ("Mean +KLD", "Same top p"))
        return Result(file.stat().st_size, float(kl), float(same) / 100)

    def _compare(self, size: int, logits) -> Result:
        pairs = [
            (kl_divergence(theirs, ours), theirs.argmax() == ours.argmax())
            for expected, actual in zip(self._reference, logits, strict=True)
            for theirs, ours in zip(expected, actual, strict=True)
        ]
        return Result(size, *np.mean(pairs, axis=0).tolist())

    @cached_property
    def _reference(self):
        file = self._folder / "pytorch.npy"
        if not file.exists():
            rows = reference_logits(self._model, self._rows.tolist())
            np.save(file, np.stack([row[SCORED] for row in rows]))
        return np.load(file, mmap_mode="r")


def _decoded(model: Model, rows: list[list[int]]) -> list[list[np.ndarray]]:
    """All rows in one batch, with the text's next token in place of each that the model chose."""
    model.limits = replace(model.limits, speculates=False)  # A step must add one token at most.
    logits = [[] for _ in rows]
    settings = {"max_tokens": SCORED.stop - SCORED.start, "temperature": 0, "ignore_eos": True}
    with model.generation(lambda key, _, seen: logits[key].append(seen.copy())) as generation:
        requests = (parse_request({"prompt": row[: SCORED.start + 1], **settings}) for row in rows)
        answers = [generation.add(key, request)[0] for key, request in enumerate(requests)]
        while generation.busy:
            generation.step()
            for answer, row in zip(answers, rows, strict=True):
                answer.row.tokens[-1] = row[len(answer.row.tokens) - 1]
    return logits


def _size(folder: Path, *patterns: str) -> int:
    return sum(file.stat().st_size for pattern in patterns for file in folder.glob(pattern))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("entries", nargs="*", default=ENTRIES)
    parser.add_argument("--importance-text", type=Path)
    parser.add_argument("--chart", type=Path)
    given = parser.parse_args()
    if not given.importance_text and any("+imatrix" in entry for entry in given.entries):
        parser.error("+imatrix needs --importance-text")

    scorer, results = Scorer(given.model, given.text, given.importance_text), {}
    print("| Entry | MB | KL | Same top token |\n|---|--:|--:|--:|")
    for entry in given.entries:
        size, kl, same_top = results[entry] = scorer.score(entry)
        print(f"| {entry} | {size / 1e6:.1f} | {kl:.4f} | {same_top:.1%} |", flush=True)
    if given.chart:
        points = {entry: (result.size / 1e6, result.kl) for entry, result in results.items()}
        charts.kl_against_size(points, peers.model_name(given.model), given.chart)


if __name__ == "__main__":
    main()
