"""Each kernel on each target, in turns with ONNX Runtime's operator.

python -m benchmarks.kernels [--threads N] [--rounds N] [--only TEXT]

The shapes are SmolLM2-360M's, but Granite 3.1 1B-A400M's for experts and Qwen3.5-35B-A3B's for
states.

A stock product only multiplies. Ours also rotates and rounds its input, and applies the gate.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxmill.artifact import WEIGHTS
from onnxmill.engine.runners.session import WEIGHTS_FOLDER, register_library, session_options
from onnxmill.graph.index import (
    BlockMatrix,
    ExpertMatrices,
    Int8Matrix,
    StoredMatrix,
    StoredTensor,
    WeightIndex,
)
from onnxmill.graph.tape import Operand, Tape
from onnxmill.kernels.library import Library, load_library
from onnxmill.kernels.memory import zeroed_bytes
from onnxmill.kernels.nodes import Activation
from onnxmill.kernels.pages import PAGE_TOKENS, PageLayout
from onnxmill.kernels.weights import pack_weights

LAYERS, HIDDEN, MLP, VOCAB, HEADS, KV_HEADS, HEAD_SIZE = 32, 960, 2560, 49152, 15, 5, 64
QKV = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
MANY, CONTEXT = 192, 512
PRODUCTS = {  # inputs, outputs, matrices
    "qkv": (HIDDEN, QKV, 1),
    "gate and up": (HIDDEN, MLP, 2),
    "down": (MLP, HIDDEN, 1),
    "head": (HIDDEN, VOCAB, 1),
}

EXPERTS, ACTIVE, EXPERT_INPUTS, EXPERT_SIZE = 32, 8, 1024, 512
KEY_HEADS, VALUE_HEADS, STATE_SIZE, TAPS = 16, 32, 128, 4
CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * STATE_SIZE

_random = np.random.default_rng(0)


class Graph:
    """Copies of one operator, each on data of its own. Without a library, of a stock one."""

    def __init__(self, library: Library | None, threads: int, folder: Path) -> None:
        self.library, self._threads, self._folder = library, threads, folder
        self._tape, self._inputs, self._results, self._in_place = Tape(), {}, [], {}

    def input(self, array: np.ndarray) -> ir.Value:
        value = ir.val(f"input_{len(self._inputs)}", ir.DataType.from_numpy(array.dtype))
        self._inputs[value] = ort.OrtValue.ortvalue_from_numpy(array)
        return value

    def store(self, array: np.ndarray) -> StoredTensor:
        with (self._folder / WEIGHTS).open("ab") as file:
            offset, dtype = file.tell(), ir.DataType.from_numpy(array.dtype)
            array.tofile(file)
        return StoredTensor(f"at_{offset}", dtype, array.shape, offset, array.nbytes)

    def pack(self, matrices: list[StoredMatrix], experts: int = 1) -> tuple[ir.Value, list[int]]:
        stacks = {str(i): ExpertMatrices(experts, matrix) for i, matrix in enumerate(matrices)}
        index = WeightIndex({}, {}, stacks)
        packed = pack_weights(self.library, self._folder / WEIGHTS, index, self._threads)
        return self.input(packed.data), list(packed.offsets.values())

    def add(self, operator: str, *inputs: Operand, caches=(), **attributes) -> None:
        """`caches` are inputs that the later outputs overwrite."""
        if self.library:
            attributes |= {"target": self.library.target_number, "threads": self._threads}
        result, *present = self._tape.ops(1 + len(caches), operator, *inputs, **attributes)
        result.dtype = ir.DataType.FLOAT
        self._results.append(result)
        self._in_place |= zip(present, caches, strict=True)

    def timer(self) -> Callable[[], float]:
        """It runs the graph, and gives the microseconds that one copy took."""
        options = session_options(None, self._threads)
        options.add_session_config_entry(WEIGHTS_FOLDER, str(self._folder))
        # The threads of a session that waits its turn must leave the cores to the others.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        register_library(options, load_library().path)
        for present, past in self._in_place.items():
            present.dtype = past.dtype
        model = self._tape.model(list(self._inputs), [*self._results, *self._in_place])
        session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)
        binding = session.io_binding()
        for value, data in self._inputs.items():
            binding.bind_ortvalue_input(value.name, data)
        for value in self._results:
            binding.bind_output(value.name)
        for present, past in self._in_place.items():
            binding.bind_ortvalue_output(present.name, self._inputs[past])

        def run() -> float:
            start = time.perf_counter()
            session.run_with_iobinding(binding)
            return (time.perf_counter() - start) * 1e6 / len(self._results)

        run()
        return run


def product(graph: Graph, name: str, precision: str, rows: int) -> None:
    inputs, outputs, count = PRODUCTS[name]
    # One row is bound by memory, so it meets as many weights as in the model.
    copies = 1 if name == "head" else LAYERS if rows == 1 else 4
    if not graph.library:
        outputs *= count
    bits, block = (8, 64) if name == "head" else (4, 32)
    if precision == "int8":
        matrix = _int8_matrix(graph, inputs, outputs)
    else:
        matrix = _block_matrix(graph, inputs, outputs, bits, block)

    if graph.library:
        x, (weights, offsets) = (
            graph.input(_normal(rows, inputs)),
            graph.pack(copies * count * [matrix]),
        )
        for first, second in zip(offsets[:copies], offsets[-copies:], strict=True):
            gate = {"up_matrix": second, "activation": int(Activation.SILU)} if count == 2 else {}
            graph.add("onnxmill.Linear", x, weights, matrix=first, scale=1.0, **gate)
        return
    own_codes = [replace(matrix.codes, name=f"codes_{copy}") for copy in range(copies)]
    if precision == "int8":
        x = graph.input(_bytes(rows, inputs))
        for codes in own_codes:
            operands = (x, codes, 1.0, matrix.scales, np.uint8(128))
            graph.add("com.microsoft.MatMulIntegerToFloat", *operands)
        return
    x, steps = graph.input(_normal(rows, inputs)), np.full(matrix.scales.shape, 1e-3, np.float32)
    shape = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
    for codes in own_codes:
        operands = (x, codes, steps, matrix.zeros)
        graph.add("com.microsoft.MatMulNBits", *operands, accuracy_level=4, **shape)


def experts(graph: Graph, bits: int, rows: int) -> None:
    """The stock operator has one scale for each output, and no rotation."""
    copies = 8 if rows == 1 else 4  # more weights than the CPU's caches hold
    x = graph.input(_normal(rows, EXPERT_INPUTS))
    routers = [graph.input(_normal(rows, EXPERTS)) for _ in range(copies)]
    inner, outer = (EXPERT_INPUTS, EXPERT_SIZE), (EXPERT_SIZE, EXPERT_INPUTS)
    if not graph.library:
        for logits in routers:
            operands = []
            for inputs, outputs in ((EXPERT_INPUTS, 2 * EXPERT_SIZE), outer):
                codes = graph.store(_bytes(EXPERTS, outputs, inputs * bits // 8))
                operands += [codes, np.full((EXPERTS, outputs), 1e-3, np.float32), None]
            kind = {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": bits}
            graph.add("com.microsoft.QMoE", x, logits, *operands, k=ACTIVE, **kind)
        return
    stacks = [
        _int8_matrix(graph, inputs, outputs, EXPERTS)
        if bits == 8
        else _block_matrix(graph, inputs, EXPERTS * outputs, bits, 32)
        for inputs, outputs in (inner, inner, outer)
    ]
    weights, offsets = graph.pack(copies * stacks, EXPERTS)
    for logits, own in zip(routers, np.reshape(offsets, (-1, 3)).tolist(), strict=True):
        places = dict(zip(("matrix", "up_matrix", "down_matrix"), own, strict=True))
        options = {"active": ACTIVE, "activation": int(Activation.SILU)}
        graph.add("onnxmill.Experts", x, weights, logits, **places, **options)


def convolution(graph: Graph, rows: int, tokens: int) -> None:
    kernel = _normal(CHANNELS, 1, TAPS)
    for _ in range(4):
        if graph.library:
            x = graph.input(_normal(rows * tokens, CHANNELS))
            inputs = (x, *_slots(graph, rows, tokens, CHANNELS * (TAPS - 1)), kernel[:, 0].T.copy())
            graph.add("onnxmill.Convolution", *inputs, activation=int(Activation.SILU))
        else:
            x, past = (graph.input(_normal(rows, CHANNELS, n)) for n in (tokens, TAPS - 1))
            name = "com.microsoft.CausalConvWithState"
            graph.add(name, x, kernel, None, past, caches=[past], activation="silu")


def delta_rule(graph: Graph, rows: int, tokens: int) -> None:
    """Ours also computes its two gates, and normalizes its queries, keys and results."""
    for _ in range(4):
        if graph.library:
            qkv, *gates = (
                graph.input(_normal(rows * tokens, width))
                for width in (CHANNELS, VALUE_HEADS, VALUE_HEADS)
            )
            slots = _slots(graph, rows, tokens, VALUE_HEADS * STATE_SIZE**2)
            inputs = (qkv, *slots, *gates, _normal(VALUE_HEADS), _normal(STATE_SIZE))
            graph.add("onnxmill.DeltaRule", *inputs, key_heads=KEY_HEADS, key_size=STATE_SIZE)
            continue
        qkv = (
            graph.input(_normal(rows, tokens, heads * STATE_SIZE) / STATE_SIZE**0.5)
            for heads in (KEY_HEADS, KEY_HEADS, VALUE_HEADS)
        )
        gates = (graph.input(np.full((rows, tokens, VALUE_HEADS), x, "f4")) for x in (-0.1, 0.5))
        past = graph.input(_normal(rows, VALUE_HEADS, STATE_SIZE, STATE_SIZE))
        graph.add(
            "com.microsoft.LinearAttention",
            *(*qkv, past, *gates),
            caches=[past],
            q_num_heads=KEY_HEADS,
            kv_num_heads=VALUE_HEADS,
            update_rule="gated_delta",
        )


def _slots(graph: Graph, rows: int, tokens: int, floats: int) -> tuple[Operand, ...]:
    states = zeroed_bytes(4 * rows * floats).view(np.float32).reshape(rows, floats)
    chunks = np.int32(rows * [(tokens, CONTEXT, 0, 0)])
    return graph.input(states), chunks, np.arange(rows, dtype=np.int32)


def attention(graph: Graph, int8: bool, rows: int, tokens: int) -> None:
    """Each row's new tokens fill its context."""
    copies = LAYERS if rows * tokens == 1 else 4
    angles = _normal(CONTEXT, HEAD_SIZE // 2)
    tables, dtype = (np.cos(angles), np.sin(angles)), np.int8 if int8 else np.float32
    content = (_normal(HEAD_SIZE) * (30 if int8 else 1)).astype(dtype)
    if not graph.library:
        qkv = graph.input(_normal(rows, tokens, QKV))
        lengths = (np.full(rows, CONTEXT - 1, np.int32), np.int32(CONTEXT))
        scales = (None, None, None, *2 * [np.float32([1 / 30])]) if int8 else ()
        kinds = dict.fromkeys(("k_quant_type", "v_quant_type"), "PER_TENSOR")
        for _ in range(copies):
            past = [graph.input(np.tile(content, (rows, KV_HEADS, CONTEXT, 1))) for _ in "kv"]
            graph.add(
                "com.microsoft.GroupQueryAttention",
                *(qkv, None, None, *past, *lengths, *tables, *scales),
                caches=past,
                num_heads=HEADS,
                kv_num_heads=KV_HEADS,
                do_rotary=1,
                **(kinds | {"kv_cache_bit_width": 8} if int8 else {}),
            )
        return
    layout = PageLayout(dict.fromkeys(range(copies), (KV_HEADS, HEAD_SIZE)), int8)
    own = CONTEXT // PAGE_TOKENS
    cache = zeroed_bytes(rows * own * layout.page_bytes).reshape(rows * own, -1)
    cache[:] = 0x3C  # an ordinary number, as a code, a step or a float
    chunks = np.int32([(tokens, CONTEXT - tokens, row * own, 0) for row in range(rows)])
    gains = np.repeat(np.float32([1 / 30, 30]), [HIDDEN, QKV - HIDDEN])
    inputs = (graph.input(_normal(rows * tokens, QKV)), graph.input(cache), chunks)
    inputs += (np.arange(len(cache), dtype=np.int32), *tables)
    for layer in range(copies):
        graph.add(
            "onnxmill.PagedAttention",
            *inputs,
            *((gains, gains[:HIDDEN]) if int8 else ()),
            heads=HEADS,
            kv_heads=KV_HEADS,
            offset=layout.offset(layer),
            scale=HEAD_SIZE**-0.5,
        )


def add_norm(graph: Graph, rows: int) -> None:
    """The stock operator adds before it normalizes, which is as much work."""
    name = "onnxmill.AddNorm" if graph.library else "com.microsoft.SkipSimplifiedLayerNormalization"
    x, residual = (graph.input(_normal(rows, HIDDEN)) for _ in range(2))
    for _ in range(LAYERS):
        graph.add(name, x, residual, _normal(HIDDEN), epsilon=1e-5)


def look_up(graph: Graph, rows: int) -> None:
    """Ours decodes an int8 table. The stock operator copies from a float one."""
    tokens = [graph.input(_random.integers(VOCAB, size=rows, dtype="i4")) for _ in range(LAYERS)]
    if graph.library:
        weights, [offset] = graph.pack([_int8_matrix(graph, HIDDEN, VOCAB)])
        for some in tokens:
            graph.add("onnxmill.LookUp", some, weights, matrix=offset, scale=1.0)
    else:
        table = graph.input(np.ones((VOCAB, HIDDEN), np.float32))
        for some in tokens:
            graph.add("Gather", table, some)


def _int8_matrix(graph: Graph, inputs: int, outputs: int, experts: int = 1) -> Int8Matrix:
    codes = _bytes(experts * inputs, outputs).view(np.int8)
    scales = np.full(experts * outputs, 1e-3, np.float32)
    return Int8Matrix(graph.store(codes), graph.store(scales))


def _block_matrix(graph: Graph, inputs: int, outputs: int, bits: int, size: int) -> BlockMatrix:
    blocks = inputs // size
    shapes = [(blocks, size * bits // 8), (blocks * bits // 8,), (blocks,)]
    parts = [*(_bytes(outputs, *shape) for shape in shapes), np.full((outputs, 1), 1e-5, "f4")]
    return BlockMatrix(bits, size, *map(graph.store, parts))


def _bytes(*shape: int) -> np.ndarray:
    return _random.integers(2**64, size=np.prod(shape) // 8, dtype="u8").view("u1").reshape(shape)


def _normal(*shape: int) -> np.ndarray:
    return _random.standard_normal(shape, np.float32)


def works() -> Iterator[tuple[str, int, Callable[[Graph], None]]]:
    """Each with its title and its tokens."""
    for precision in ("int8", "int4"):
        for name in PRODUCTS:
            for rows in (1, 32 if name == "head" else MANY):
                record = partial(product, name=name, precision=precision, rows=rows)
                yield f"{precision} {name}", rows, record
    for bits in (8, 4):
        for rows in (1, 96, 512):
            yield f"int{bits} experts", rows, partial(experts, bits=bits, rows=rows)
    steps = (("decoding", 1, 1), ("decoding", 16, 1), ("prefill", 1, MANY))
    for title, work in (("convolution", convolution), ("delta rule", delta_rule)):
        for step, rows, tokens in steps:
            yield f"{step}, {title}", rows * tokens, partial(work, rows=rows, tokens=tokens)
    for cache in ("int8", "float"):
        for step, rows, tokens in steps:
            record = partial(attention, int8=cache == "int8", rows=rows, tokens=tokens)
            yield f"{step}, {CONTEXT} keys in {cache}", rows * tokens, record
    for title, work in (("add and norm", add_norm), ("look-up", look_up)):
        yield from ((title, rows, partial(work, rows=rows)) for rows in (1, MANY))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="the works with this text in their titles")
    given = parser.parse_args()

    targets = list(load_library().targets)
    print(
        f"| Microseconds | Tokens | ONNX Runtime | {' | '.join(targets)} | Stock ÷ {targets[0]} |"
    )
    print(f"|---|{'--:|' * (len(targets) + 3)}")
    for title, tokens, record in works():
        if given.only not in title:
            continue
        with tempfile.TemporaryDirectory() as folder:
            libraries = [None, *map(load_library, targets)]
            graphs = [Graph(library, given.threads, Path(folder)) for library in libraries]
            for graph in graphs:
                record(graph)
            timers = [graph.timer() for graph in graphs]
            rounds = [[timer() for timer in timers] for _ in range(given.rounds)]
        times = list(map(statistics.median, zip(*rounds, strict=True)))
        cells = " | ".join(f"{taken:.1f}" for taken in times)
        print(f"| {title} | {tokens} | {cells} | {times[0] / times[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
