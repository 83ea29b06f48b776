"""ONNX Runtime's session options, and the proof that int8 products are exact under them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx.parser
import onnxruntime as ort

from onnxmill.artifact import EXACT_INT8
from onnxmill.config.files import validated
from onnxmill.config.session import AFFINITIES, LEVELS, SessionSettings, pinned_processors
from onnxmill.engine.limits import choose_threads
from onnxmill.errors import BadInputError

# Text is the mapping as JSON.
OptionsLike: TypeAlias = Mapping[str, Any] | str | SessionSettings | ort.SessionOptions

# Where the weights are, for a graph that is given as bytes.
WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

# Our own entry, which marks options that have the kernel library.
_REGISTERED = "onnxmill.kernel_library"

_WIDTH = 64
# The largest codes on both sides: two neighbouring products then overflow 16 bits.
_SATURATING_PRODUCT = f"""
    <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
    probe (uint8[rows, {_WIDTH}] x) => (float[rows, {_WIDTH}] y)
    <float one = {{1}}, uint8 zero = {{128}}>
    {{ y = com.microsoft.MatMulIntegerToFloat(x, w, one, one, zero) }}
"""


def session_options(given: OptionsLike | None, threads: int | None) -> ort.SessionOptions:
    """For the stock operators: with a thread count and with exact int8 products."""
    return with_exact_int8(with_threads(given, threads))


def with_threads(given: OptionsLike | None, threads: int | None) -> ort.SessionOptions:
    """The caller's options or ours, with a thread count."""
    options = given if isinstance(given, ort.SessionOptions) else _from_settings(given)
    threads = (options.intra_op_num_threads or None) if threads is None else threads
    if affinities := _entry(options, AFFINITIES):
        threads = _pinned_threads(affinities, threads)
    options.intra_op_num_threads = choose_threads(threads)
    return options


def with_exact_int8(options: ort.SessionOptions) -> ort.SessionOptions:
    # The entry halves the speed of int8 products, so a CPU that is exact without it goes without.
    if not _int8_is_exact(options):
        options.add_session_config_entry(EXACT_INT8, "1")
    return options


def register_library(options: ort.SessionOptions, library: Path) -> None:
    """A caller may bring the same options again, and no session accepts a library twice."""
    if not _entry(options, _REGISTERED):
        options.register_custom_ops_library(str(library))
        options.add_session_config_entry(_REGISTERED, "1")


def check_int8_is_exact(options: ort.SessionOptions) -> None:
    if not _int8_is_exact(options):
        raise BadInputError(
            "With these session options, int8 products overflow on this CPU, which lacks VNNI. "
            "Set graph_optimization_level to extended or all, or use an int4 or fp32 artifact."
        )


def _int8_is_exact(options: ort.SessionOptions) -> bool:
    probe = onnx.parser.parse_model(_SATURATING_PRODUCT)
    weights = np.full((_WIDTH, _WIDTH), 127, np.int8)
    probe.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    session = ort.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"])
    # One row, a few and many each have their own kernel.
    inputs = (np.full((rows, _WIDTH), 255, np.uint8) for rows in (1, 4, 64))
    return all((session.run(None, {"x": x})[0] == _WIDTH * 127 * 127).all() for x in inputs)


def _from_settings(given: Any) -> ort.SessionOptions:
    settings = validated(SessionSettings, {} if given is None else given, "session_options")
    options = ort.SessionOptions()
    options.enable_mem_pattern = False  # It plans per input shape, and ours seldom repeat.
    level = LEVELS[settings.graph_optimization_level]
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.intra_op_num_threads = settings.intra_op_num_threads or 0
    for key, value in settings.session_config_entries.items():
        options.add_session_config_entry(key, value)
    return options


def _pinned_threads(affinities: str, threads: int | None) -> int:
    """The thread count that the affinities imply. ONNX Runtime only logs a pin that fails."""
    try:
        pinned = pinned_processors(affinities)
    except ValueError as error:
        raise BadInputError(str(error)) from None
    if threads not in (None, len(pinned) + 1):
        raise BadInputError(
            f"{AFFINITIES} pins every thread but the first, so {affinities!r} is for "
            f"{len(pinned) + 1} threads, not {threads}. Change it, or leave the thread count out."
        )
    if (highest := max(map(max, pinned))) > (present := os.cpu_count() or highest):
        raise BadInputError(
            f"{AFFINITIES} names processor {highest}, and this machine's are 1 to {present}."
        )
    return len(pinned) + 1


def _entry(options: ort.SessionOptions, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:  # which is how ONNX Runtime says that there is none
        return None
