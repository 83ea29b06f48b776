"""Everything that the gate asks of PyTorch and transformers, as one call for a child process."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from onnxmill.artifact import ModelSpec
from onnxmill.engine.limits import choose_threads
from onnxmill.parity.passes import Pass
from onnxmill.parity.prompts import Prompt
from onnxmill.parity.traces import append_logits
from onnxmill.progress import Progress


@dataclass(frozen=True)
class Findings:
    description: str
    tokenizer_cases: int
    tokenizer_faults: list[str]
    # The largest magnitude, and the module that saw it. Only fp16 artifacts need it.
    peak_activation: tuple[float, str] | None


def run_reference(
    artifact: Path,
    model: Path,
    prompts: list[Prompt],
    passes: list[Pass],
    trust_remote_code: bool,
    progress: Progress,
) -> Findings:
    """Compare the tokenizers, then write each pass's logits to its file."""
    progress("Loading PyTorch", 0, 1)
    import torch

    from onnxmill.parity.reference.activations import ActivationPeak
    from onnxmill.parity.reference.loading import load_reference
    from onnxmill.parity.reference.tokenizer import compare_tokenizers

    torch.set_num_threads(choose_threads())
    cases, faults = compare_tokenizers(artifact, model, prompts, trust_remote_code)
    reference = load_reference(model, trust_remote_code)
    progress("Loading PyTorch", 1, 1)

    half = ModelSpec.read(artifact).kv_type == "float16"
    watcher = ActivationPeak(reference.module) if half else None
    rows, positions = [one.tokens for one in passes], [one.positions for one in passes]
    for one, logits in zip(passes, reference.logits(rows, positions, progress), strict=True):
        append_logits(one.file, logits)
    return Findings(
        description=f"{type(reference.module).__name__} in fp32, with transformers "
        f"{version('transformers')} and torch {version('torch')}",
        tokenizer_cases=cases,
        tokenizer_faults=faults,
        peak_activation=watcher.peak if watcher else None,
    )
