"""`kernels` chooses between onnxmill's operators and the stock ones."""

import numpy as np
import onnxruntime as ort
import pytest

import onnxmill
from onnxmill.engine.kernel_choice import with_our_kernels
from onnxmill.engine.model import Model
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.kernels import library
from tests.export.test_read_back import edited
from tests.support.missing_library import without_library
from tests.support.models import ROPE_SWITCH, build, tiny_model

TOKENS = list(range(3, 40))


def test_each_choice_runs_its_own_path(tiny_int8):
    auto, ours, stock = (onnxmill.load(tiny_int8, kernels=k) for k in ("auto", "onnxmill", "stock"))
    assert (auto.kernels, ours.kernels, stock.kernels) == ("onnxmill", "onnxmill", "stock")
    assert np.array_equal(auto.logits(TOKENS), ours.logits(TOKENS))
    assert not np.array_equal(ours.logits(TOKENS), stock.logits(TOKENS))


@pytest.mark.parametrize("load", [onnxmill.load, Model])
def test_an_unknown_choice_is_refused(tiny_int8, load):
    with pytest.raises(BadInputError, match=r"kernels.*auto, onnxmill, stock"):
        load(tiny_int8, kernels="fast")


def test_without_the_library_auto_says_once_that_it_uses_stock(tiny_int8, caplog):
    with without_library():
        assert Model(tiny_int8, kernels="stock").kernels == "stock" and not caplog.text
        assert [Model(tiny_int8).kernels for _ in range(2)] == ["stock", "stock"]
        with pytest.raises(OnnxmillError, match=r"cannot be loaded.*set `kernels` to stock"):
            Model(tiny_int8, kernels="onnxmill")
    assert caplog.text.count("stock operators") == 1


def test_a_library_that_lacks_a_function_is_not_blamed_on_the_model(
    tiny_int8, tmp_path, monkeypatch
):
    stale = tmp_path / library.LIBRARY.name
    stale.write_bytes(library.LIBRARY.read_bytes().replace(b"onnxmill_pack", b"onnxmill_fold"))
    monkeypatch.setattr(library, "LIBRARY", stale)
    assert Model(tiny_int8).kernels == "stock"
    with pytest.raises(OnnxmillError, match="kernel library cannot be loaded"):
        Model(tiny_int8, kernels="onnxmill")


def test_an_edited_graph_runs_as_it_is_written(tiny_fp32, tmp_path, caplog):
    def negate(graph):
        graph.node[-1].output[0] = "before"
        graph.node.add(op_type="Neg", input=["before"], output=["logits"])

    model = Model(edited(tiny_fp32, tmp_path, negate))
    assert np.array_equal(model.logits(TOKENS), -Model(tiny_fp32, kernels="stock").logits(TOKENS))
    assert model.kernels == "stock" and "not a graph that onnxmill's kernels know" in caplog.text
    with pytest.raises(BadInputError, match="Export the model again"):
        Model(tmp_path, kernels="onnxmill")


def test_an_optimum_artifact_takes_stock_quietly(caplog):
    with without_library():
        assert with_our_kernels("auto", "optimum", pytest.fail) is None
    assert not caplog.text
    with pytest.raises(BadInputError, match="native exporter"):
        with_our_kernels("onnxmill", "optimum", pytest.fail)


def test_a_callers_options_serve_any_number_of_models(tiny_int8):
    options = ort.SessionOptions()
    for kernels in ("onnxmill", "onnxmill", "stock", "stock", "onnxmill"):
        logits = Model(tiny_int8, 1, session_options=options, kernels=kernels).logits(TOKENS)
        assert np.array_equal(logits, Model(tiny_int8, 1, kernels=kernels).logits(TOKENS))


@pytest.mark.parametrize("kernels", ["onnxmill", "stock"])
def test_following_a_text_gives_the_logits_of_each_of_its_starts(tmp_path, kernels):
    source = tiny_model(tmp_path / "source", "Phi-3-mini-128k-instruct")
    model = Model(build(source, tmp_path / "artifact", "fp32"), 1, max_slots=2, kernels=kernels)
    looping = [5, 6, 7] * 8 + [9, 5, 6, 8]
    texts = [(list(range(3, ROPE_SWITCH + 8)), ROPE_SWITCH - 4), (looping, 9), ([4, 4], 2)]
    followed = [[] for _ in texts]
    for index, logits in model.follow(texts):
        followed[index].append(logits.copy())
    for (text, prompt), logits in zip(texts, followed, strict=True):
        expected = [model.logits(text[:end], last=1)[0] for end in range(prompt, len(text) + 1)]
        np.testing.assert_allclose(logits, expected, atol=1e-3)
