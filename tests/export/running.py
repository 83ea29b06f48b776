"""Runs each graph as its users would, and measures the distance to PyTorch."""

import numpy as np
import onnxruntime as ort

import onnxmill
from onnxmill.artifact import GENAI_GRAPH, LOGITS_GRAPH, ModelSpec
from onnxmill.quantize.rotation import rotate
from tests.support.models import tiny_model
from tests.support.patching import apply_patches
from tests.support.remote_model import patched_remote_model

PADDED_LENGTH = 256


def engine_logits(artifact, rows):
    """The rows' logits on the stock operators, and then on our kernels."""
    for kernels in ("stock", "onnxmill"):
        yield list(map(onnxmill.load(artifact, threads=1, kernels=kernels).logits, rows))


def source_model(folder, name, **overrides):
    """A tiny model as the patch stage leaves it."""
    if name.startswith("Phi-3-small"):
        return patched_remote_model(folder, name.split("-")[3], **overrides)
    return apply_patches(
        tiny_model(folder / "source", name, **overrides), folder / "patched"
    ).folder


def random_rows(*lengths):
    random = np.random.default_rng(7)
    return [random.integers(3, 300, length).tolist() for length in lengths]


def mean_kl(expected, actual):
    return token_kls(expected, actual).mean()


def token_kls(expected, actual):
    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

    p, q = log_softmax(np.concatenate(expected)), log_softmax(np.concatenate(actual))
    return (np.exp(p) * (p - q)).sum(axis=-1)


def padded_logits(artifact, rows, side):
    """`logits.onnx` in a session with no options at all."""
    ids = np.zeros((len(rows), PADDED_LENGTH), np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        real = slice(-len(row), None) if side == "left" else slice(len(row))
        ids[index, real], mask[index, real] = row, 1
    session = ort.InferenceSession(artifact / LOGITS_GRAPH)
    (logits,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
    assert np.isfinite(logits).all()
    return [row[real == 1] for row, real in zip(logits, mask, strict=True)]


def cached_logits(artifact, rows, decoded=3):
    """`model.onnx` on a shared cache: each row's prompt, then its last tokens one by one."""
    spec, options = ModelSpec.read(artifact), ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = ort.InferenceSession(artifact / GENAI_GRAPH, options)

    shapes = {
        (f"past_key_values.{layer}.{part}", f"present.{layer}.{part}"): (heads, PADDED_LENGTH, size)
        for layer, (heads, size) in spec.kv_shapes.items()
        for part in ("key", "value")
    } | {(f"past_state.{n}", f"present_state.{n}"): shape for n, shape in spec.state_shapes.items()}

    def run(row):
        binding = session.io_binding()
        cache = {names: np.zeros((1, *shape), spec.float_type) for names, shape in shapes.items()}
        for (past, present), array in cache.items():
            shared = ort.OrtValue.ortvalue_from_numpy(array)
            binding.bind_ortvalue_input(past, shared)
            binding.bind_ortvalue_output(present, shared)
        start = 0
        for end in range(len(row) - decoded, len(row) + 1):
            logits = np.empty((1, end - start, spec.vocab_size), np.float32)
            binding.bind_cpu_input("input_ids", np.array([row[start:end]]))
            binding.bind_cpu_input("attention_mask", np.ones((1, end), np.int64))
            binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
            session.run_with_iobinding(binding)
            yield logits[0]
            start = end

    return [np.concatenate(list(run(row))) for row in rows]


def matrix_of(rounded):
    """The weights that a calibrated matrix stands for."""
    rows = rotate(rounded.blocks.values())
    return rows if rounded.balance is None else rows * rounded.balance
