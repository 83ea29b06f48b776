"""Fits an int8 KV cache to a model, by running its written weights one layer at a time."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import NDArray

from onnxmill.engine.request import Request
from onnxmill.engine.row import shared_length
from onnxmill.engine.runners.session import WEIGHTS_FOLDER, session_options
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import BadInputError
from onnxmill.exporting.native.calibration.text import check_token_ids, encode_prompt
from onnxmill.families.architecture import Architecture
from onnxmill.graph.index import WeightIndex, cache_scale_names
from onnxmill.graph.pieces import embedding_graph, layer_graph
from onnxmill.graph.providers import check_int8_cache, needs_float_cache
from onnxmill.graph.rotary import regimes, turning_pairs
from onnxmill.progress import Progress
from onnxmill.quantize.cache import CacheScales, fit_cache
from onnxmill.quantize.rotation import Floats

logger = logging.getLogger(__name__)

_ROWS, _ROW_LENGTH = 4, 256
# In attention's scores, over all heads. KL grows with its square; docs/quantization.md has figures.
_MOST_NOISE = 0.06


@dataclass(frozen=True)
class CacheFitter:
    """A `native.CacheFit`. Unless `required`, it declines a model whose keys round badly."""

    prompts: list[Request]
    required: bool

    def __call__(
        self, architecture: Architecture, weights: WeightIndex, folder: Path, progress: Progress
    ) -> dict[str, Floats]:
        if self.required:
            check_int8_cache(architecture)
        if needs_float_cache(architecture):
            logger.info("The KV cache is float32: some layers have no keys of their own.")
            return {}
        rows, layers = self._rows(architecture, Tokenizer(folder)), []
        for scales in _fit_layers(architecture, weights, folder, rows):
            layers.append(scales)
            progress("Fitting the KV cache", len(layers), len(architecture.layers))
        pairs = zip(architecture.attentions.values(), layers, strict=True)
        noise = math.sqrt(fmean(mixer.scale**2 * scales.score_variance for mixer, scales in pairs))
        chosen = self.required or noise <= _MOST_NOISE
        logger.info(
            "The KV cache is %s: int8 moves attention's scores by %.3f, and `auto` allows %g.",
            *("int8" if chosen else "float32", noise, _MOST_NOISE),
        )
        return {
            name: tensor
            for number, scales in enumerate(layers if chosen else [])
            for name, tensor in zip(
                cache_scale_names(number), (scales.gains, scales.steps), strict=True
            )
        }

    def _rows(self, architecture: Architecture, tokenizer: Tokenizer) -> NDArray[np.int64]:
        """As varied as may be: a value beyond those that these rows give will be clipped."""
        length, vocab_size = min(_ROW_LENGTH, architecture.context_length), architecture.vocab_size
        check_token_ids(self.prompts, vocab_size)
        encoded = [ids for one in self.prompts if (ids := encode_prompt(one, tokenizer))]
        if not encoded:
            raise BadInputError("calibration.prompts has only empty prompts. Add some text.")
        random = np.random.default_rng(0)
        prompts = cycle(encoded[index] for index in random.permutation(len(encoded)))
        rows = np.empty((_ROWS, length), np.int64)
        first: list[int] = []
        for row in rows:
            previous, first = first, next(prompts)
            # A long system message would otherwise fill every row.
            opening = _opening(previous, first)
            text = first[: min(opening, length // 4)] + first[opening:]
            while len(text) < length:
                # A chat template's opening would otherwise be half of the text.
                more = next(prompts)
                text = text + more[_opening(first, more) :]
            row[:] = text[:length]
        # The first layer's keys and values depend on the token alone, and prompts have few tokens.
        rows[-1, length // 2 :] = random.integers(vocab_size, size=length - length // 2)
        # A tokenizer that does not suit the model is for the gate to report.
        return np.minimum(rows, vocab_size - 1)


def _opening(seen: list[int], prompt: list[int]) -> int:
    """How much of `prompt` to skip. A repeat stays whole, or only its last token would be left."""
    return 0 if prompt == seen else shared_length(seen, prompt[:-1])


def _fit_layers(
    architecture: Architecture, weights: WeightIndex, folder: Path, rows: NDArray[np.int64]
) -> Iterator[CacheScales]:
    options = session_options({"session_config_entries": {WEIGHTS_FOLDER: str(folder)}}, None)
    options.enable_cpu_mem_arena = False  # An output would keep all of the arena alive.

    def run(graph: ir.Model, **feeds: NDArray[np.generic]) -> list[Floats]:
        serialized = ir.to_proto(graph).SerializeToString()
        session = ort.InferenceSession(serialized, options, ["CPUExecutionProvider"])
        return list(session.run(None, {one.name: feeds[one.name] for one in session.get_inputs()}))

    hidden, x = run(embedding_graph(architecture, weights), input_ids=rows)
    for number, mixer in architecture.attentions.items():
        ropes, pairs = regimes(mixer, architecture.context_length), turning_pairs(mixer)
        amplitude = max((rope.amplitude for rope, _ in ropes), default=1.0)
        graph = layer_graph(architecture, weights, number)
        hidden, x, qkv = run(
            graph, hidden=hidden, x=x, mask=np.ones_like(rows), token_ids=rows.ravel()
        )
        # Weights that give NaN are for the gate to report, too.
        by_head = np.nan_to_num(qkv, posinf=0, neginf=0).reshape(rows.size, -1, mixer.head_size)
        first_value = mixer.heads + mixer.kv_heads
        by_head[:, :first_value, : 2 * pairs] *= amplitude
        query, key, value = np.split(by_head, [mixer.heads, first_value], axis=1)
        yield fit_cache(query, key, value, pairs)
