"""At fp32 a router's near-tie may fall either way. Nothing else is forgiven for it."""

import shutil

import pytest

from onnxmill.config.gate import GateSettings
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.gate import validation as gate
from onnxmill.gate.prompts import choose_prompts
from onnxmill.gate.reference.loading import load_reference
from tests.gate.editing import edit_tensor
from tests.support.models import build, tiny_model

SETTINGS = GateSettings(prompt_count=2, positions=16)
# The first router chooses by its softmax, and the second by its logits.
ROUTERS = {
    "Qwen3-30B-A3B": ("mlp.gate", "mlp.gate.weight"),
    "granite-3.1-1b-a400m-instruct": (
        "block_sparse_moe.router",
        "block_sparse_moe.router.layer.weight",
    ),
}
ACTIVE = 3


def with_margin(source, name, margin, out):
    """A copy whose first router, at the first prompt's end, keeps its last expert by `margin`."""
    module, tensor = ROUTERS[name]
    reference, seen = load_reference(source, trust_remote_code=False), []
    router = reference.module.model.layers[0].get_submodule(module)
    router.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][-1]))
    prompt = choose_prompts(SETTINGS)[0].encode(Tokenizer(source), vocab_size=320)
    list(reference.logits([prompt], [[0]]))

    def move_the_runner_up(stored):
        x, weight = seen[0], stored.float()
        logits, ranking = (weight @ x).sort(descending=True)
        weight[ranking[ACTIVE]] += x / (x @ x) * (logits[ACTIVE - 1] - logits[ACTIVE] - margin)
        return weight

    edit_tensor(shutil.copytree(source, out), f"model.layers.0.{tensor}", move_the_runner_up)
    return out


@pytest.fixture
def judge(tmp_path, in_process):
    def validate(name, margin, **faults):
        source = tiny_model(tmp_path / "source", name)
        theirs = with_margin(source, name, margin, tmp_path / "theirs")
        ours = with_margin(source, name, -margin, tmp_path / "ours")
        shutil.copy(tiny_model(tmp_path / "config", name, **faults) / "config.json", ours)
        return gate.validate(build(ours, tmp_path / "artifact", "fp32"), theirs, SETTINGS, tmp_path)

    return validate


# In transformers 4.57, Granite's layers have no module named `experts`.
@pytest.mark.parametrize(
    "name",
    [pytest.param(one, marks=[pytest.mark.compat] if "granite" in one else []) for one in ROUTERS],
)
def test_a_near_tie_may_fall_the_other_way(judge, name):
    report = judge(name, margin=3e-5)

    assert report.reasons == []
    assert report.limits == GateSettings().limits("fp32")
    assert "the artifact took the other expert" in report.markdown()


def test_a_clear_choice_may_not(judge):
    report = judge("Qwen3-30B-A3B", margin=0.002)

    assert "the largest logit error" in report.summary()
    assert "the other expert" not in report.markdown()


def test_a_near_tie_excuses_no_fault_beside_it(judge):
    assert "mean KL" in " ".join(judge("Qwen3-30B-A3B", 3e-5, norm_topk_prob=False).reasons)
