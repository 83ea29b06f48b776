"""Both graphs of a layer with a state, against its formula, on sizes that suit no vector code."""

from itertools import pairwise

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnxmill.artifact import WEIGHTS
from onnxmill.families.architecture import Architecture, Convolution, DeltaRule, DenseMlp, Layer
from onnxmill.graph.cached_attention import Step
from onnxmill.graph.index import StoredTensor, WeightIndex
from onnxmill.graph.states import CachedStates, PlainStates, state_shapes
from onnxmill.graph.tape import Tape

LENGTH = 70
MIXERS = {
    "convolution": Convolution(channels=37, taps=3),
    "rule": DeltaRule(key_heads=2, value_heads=6, key_size=10, value_size=7, taps=4),
    "wide rule": DeltaRule(key_heads=1, value_heads=1, key_size=128, value_size=128, taps=4),
}


class OneLayer:
    def __init__(self, mixer, folder):
        self.mixer, self.folder, random = mixer, folder, np.random.default_rng(0)
        channels, taps = state_shapes(mixer)["convolution"][0], mixer.taps
        heads = getattr(mixer, "value_heads", 0)
        shapes = {"convolution": (channels, 1, taps)}
        shapes |= {"decay_log": (heads,)} if heads else {"convolution.bias": (channels,)}
        self.weights = {name: random.normal(size=s).astype("f4") for name, s in shapes.items()}
        self.x = random.normal(size=(3, LENGTH, channels + 2 * heads)).astype("f4")
        self.x[2, :, :channels] *= 1e-3  # Here the epsilon under a head's length counts.

    def expected(self, x):
        mixer, taps = self.mixer, self.weights["convolution"][:, 0].astype(float)
        padded = np.pad(x[:, : len(taps)], ((mixer.taps - 1, 0), (0, 0)))
        mixed = sum(padded[tap : tap + len(x)] * taps[:, tap] for tap in range(mixer.taps))
        if isinstance(mixer, Convolution):
            return mixed + self.weights["convolution.bias"]
        heads, outputs = mixer.value_heads, []
        state = np.zeros((heads, mixer.key_size, mixer.value_size))
        for qkv, gates in zip(mixed / (1 + np.exp(-mixed)), x[:, len(taps) :], strict=True):
            *query_and_key, value = np.split(qkv, np.cumsum(mixer.qkv_sizes[:2]))
            both = np.reshape(query_and_key, (2, mixer.key_heads, -1))
            both /= np.sqrt((both**2).sum(-1, keepdims=True) + 1e-6)
            query, key = both.repeat(heads // mixer.key_heads, axis=1)
            decay = np.exp(self.weights["decay_log"]) * np.log1p(np.exp(gates[heads:]))
            state *= np.exp(-decay)[:, None, None]
            error = value.reshape(heads, -1) - np.einsum("hkv,hk->hv", state, key)
            state += np.einsum("h,hk,hv->hkv", 1 / (1 + np.exp(-gates[:heads])), key, error)
            outputs.append(np.einsum("hkv,hk->hv", state, query).ravel() / mixer.key_size**0.5)
        return np.array(outputs)

    def session(self, kind, threads=1):
        tensors, data = {}, b""
        for name, array in self.weights.items():
            place = (array.shape, len(data), array.nbytes)
            tensors[f"layers.0.{name}"] = StoredTensor(name, ir.DataType.FLOAT, *place)
            data += array.tobytes()
        (self.folder / WEIGHTS).write_bytes(data)
        layers = (Layer(self.mixer, DenseMlp(1, "silu")),)
        model = (Tape(), Architecture("any", 1, 1, 1, layers, True, 1.0), WeightIndex({}, tensors))
        x = ir.val("x", ir.DataType.FLOAT, ["tokens", "width"])
        if kind is PlainStates:
            mask = ir.val("mask", ir.DataType.INT64, ["rows", "length"])
            inputs, outputs = [x, mask], [PlainStates(*model, mask)(0, x)]
        else:
            length = ir.val("length", ir.DataType.INT64, [])
            states = CachedStates(*model, Step(length, None, None, None))
            outputs = [states(0, x), *states.present]
            inputs = [x, length, *states.past]
        outputs[0].name, outputs[0].dtype = "y", ir.DataType.FLOAT
        ir.save(model[0].model(inputs, outputs), self.folder / "layer.onnx")
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        return ort.InferenceSession(self.folder / "layer.onnx", options)

    def in_chunks(self, session, rows, cuts):
        """With the states bound in place, as the engine binds them."""
        binding, outputs, states = session.io_binding(), [], []
        for kind, shape in state_shapes(self.mixer).items():
            states.append(ort.OrtValue.ortvalue_from_numpy(np.zeros((len(rows), *shape), "f4")))
            binding.bind_ortvalue_input(f"past_state.0.{kind}", states[-1])
            binding.bind_ortvalue_output(f"present_state.0.{kind}", states[-1])
        for start, end in pairwise([0, *cuts, LENGTH]):
            x, length = np.concatenate(rows[:, start:end]), np.array(end - start)
            binding.bind_cpu_input("x", x)
            binding.bind_cpu_input("length", length)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
            outputs.append(binding.copy_outputs_to_cpu()[-1].reshape(len(rows), end - start, -1))
        return np.concatenate(outputs, axis=1)


@pytest.fixture(params=MIXERS)
def layer(request, tmp_path):
    return OneLayer(MIXERS[request.param], tmp_path)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_cached_row_has_the_same_bits_in_any_batch_and_chunks(layer):
    together = layer.in_chunks(layer.session(CachedStates), layer.x, [])
    threaded = layer.session(CachedStates, threads=2)
    for row, cuts in enumerate([range(1, LENGTH), [2, 3, 40], []]):
        assert_close(together[row], layer.expected(layer.x[row]))
        [alone] = layer.in_chunks(threaded, layer.x[row : row + 1], cuts)
        assert alone.tobytes() == together[row].tobytes()


def test_padding_on_either_side_never_reaches_the_state(layer):
    mask = np.ones((3, LENGTH), np.int64)
    mask[0, :9] = mask[1, -20:] = mask[2, :1] = mask[2, -1:] = 0
    x = np.where(mask[..., None], layer.x, np.float32("nan"))
    [y] = layer.session(PlainStates).run(None, {"x": np.concatenate(x), "mask": mask})
    for own, output, real in zip(x, y.reshape(3, LENGTH, -1), mask == 1, strict=True):
        assert_close(output[real], layer.expected(own[real]))
