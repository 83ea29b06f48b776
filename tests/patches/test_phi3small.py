import numpy as np
import pytest
import tiktoken
import torch
import transformers

from onnxmill.config.patches import Patch
from onnxmill.errors import OnnxmillError
from onnxmill.gate.reference import reference_logits
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.source.remote_code import check_weights
from tests.support.patching import apply_patches
from tests.support.remote_model import patched_remote_model, tiny_remote_model

pytestmark = pytest.mark.compat
version_5 = pytest.mark.skipif(transformers.__version__ < "5", reason="4 does not break this")

ROW = np.random.default_rng(0).integers(0, 400, 150).tolist()


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    def refuse(name):
        raise ConnectionError(f"would download {name}")

    monkeypatch.setattr(tiktoken, "get_encoding", refuse)


def without(tmp_path, *names, variant="8k"):
    skipped = [Patch(name=f"phi3small-{name}", edits=[]) for name in names]
    source = tiny_remote_model(tmp_path / "source", variant, num_hidden_layers=2)
    # transformers remembers remote classes by their folder's name.
    return apply_patches(source, tmp_path / "_".join(["without", *names]), skipped, True).folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, dtype=torch.float32
    )


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([ROW])).logits[0].numpy()


@pytest.mark.parametrize("variant", ["8k", "128k"])
def test_loading_whole_gives_what_the_gate_computes_by_layers(tmp_path, variant):
    folder = patched_remote_model(tmp_path, variant, vocab_size=100352, hidden_size=32)
    model = load(folder)
    check_weights(model, WeightFiles(folder))
    [expected] = reference_logits(folder, [ROW], trust_remote_code=True)
    np.testing.assert_allclose(logits(model), expected, atol=1e-4)

    dummies = [100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352)]
    assert np.flatnonzero(expected[-1] < -1e30).tolist() == dummies


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("no-flash-assert", "need flash-attn"),
        ("no-triton", "triton|allows"),
        ("cpu-attention", "not callable"),
        ("offline-tokenizer", "would download"),
        pytest.param("raw-rope-scaling", "_factor", marks=version_5),
        pytest.param("no-cache", "from_legacy_cache", marks=version_5),
    ],
)
def test_the_model_does_not_run_without_the_patch(tmp_path, name, failure):
    with pytest.raises(Exception, match=failure):
        logits(load(without(tmp_path, name)))


@version_5
@pytest.mark.parametrize(
    ("name", "complaint"),
    [("tied-head", "lm_head.weight is not in"), ("keep-weights", "down_proj.weight differs from")],
)
def test_the_weight_check_catches_what_transformers_5_breaks_silently(tmp_path, name, complaint):
    folder = without(tmp_path, name, variant="128k")
    with pytest.raises(OnnxmillError, match=complaint):
        check_weights(load(folder), WeightFiles(folder))


def test_the_weight_check_sees_one_changed_value(tmp_path):
    folder = without(tmp_path)
    model = load(folder)
    model.model.layers[1].mlp.up_proj.weight.data[-1, -1] += 1e-3
    with pytest.raises(OnnxmillError, match=r"layers\.1\.mlp\.up_proj\.weight differs"):
        check_weights(model, WeightFiles(folder))


@pytest.mark.parametrize(
    "change",
    [
        {"gegelu_limit": None},
        {"blocksparse_homo_head_pattern": True},
        {"dense_attention_every_n_layers": 1},
        {"mup_use_scaling": False},
        {"rope_embedding_base": 10_000},
    ],
    ids=str,
)
def test_the_tiny_model_feels_each_quirk(tmp_path, change):
    plain, changed = (
        reference_logits(patched_remote_model(tmp_path / name, **overrides), [ROW], True)[0]
        for name, overrides in (("plain", {}), ("changed", change))
    )
    assert np.abs(plain - changed).max() > 0.5


def test_the_tokenizer_loads_offline_with_a_template_saved_beside_it(tmp_path):
    folder = without(tmp_path)
    (folder / "chat_template.jinja").write_text("<|user|>{{ messages[0].content }}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "!"}], tokenize=False)
    assert tokenizer.encode(text) == [422, ord("!")]
