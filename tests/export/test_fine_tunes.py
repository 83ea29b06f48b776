"""Fine-tunes as trainers leave them pass the builder and the gate, and broken ones do not."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer

import onnxmill
from onnxmill.artifact import ModelSpec
from onnxmill.config.gate import GateSettings
from onnxmill.engine.request import parse_request
from onnxmill.errors import BadInputError
from onnxmill.exporting.native import exporter as native
from onnxmill.gate import validation as gate
from onnxmill.gate.prompts import GatePrompt
from onnxmill.gate.reference import reference_logits
from onnxmill.gate.reference.tokenizer import compare_tokenizers
from onnxmill.gate.reference.whole import WholeModel
from onnxmill.source import tokenizer_files
from onnxmill.source.tokenizer_files import convert_tokenizer
from tests.support.fine_tunes import (
    VALUE_HEAD,
    WRAPPINGS,
    add_pad_token,
    head_alone,
    name_only_end_of_text,
    resave,
    update_json,
)
from tests.support.models import EOS, build, tiny_model
from tests.support.remote_model import patched_remote_model
from tests.support.tokenizer_kinds import save_tokenizer

pytestmark = pytest.mark.compat

ROW = [5, 80, 33, 7]
SWAPS_CLASSES = transformers.__version__.startswith("5.")
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def no_children(monkeypatch):
    """Each would spend seconds importing torch."""
    for module in (gate, tokenizer_files):
        monkeypatch.setattr(module, "run_isolated", lambda job, *args, **kw: job(*args, **kw))


@pytest.fixture
def source(tiny_source, tmp_path):
    return shutil.copytree(tiny_source, tmp_path / "source")


def build_and_pass(source):
    artifact = build(source, source.with_name("artifact"), "fp32")
    settings = GateSettings(prompt_count=2, positions=8)
    report = gate.validate(artifact, source, settings, source.with_name("work"))
    assert report.passed, report.summary()
    return artifact, report


def whole_logits(folder):
    return next(WholeModel(folder, False).logits([ROW], [list(range(len(ROW)))]))


@pytest.mark.parametrize(
    "saving",
    [
        {"rename": WRAPPINGS["compiled"]},
        {"rename": WRAPPINGS["stacked"], "file": "pytorch_model.bin", "shards": 2},
        {"rename": WRAPPINGS["by layer"], "shards": 3},
        {"rename": head_alone},
        {"rename": lambda name: f"module.{head_alone(name)}", "file": "pytorch_model.bin"},
        {"extra": VALUE_HEAD},
        {"extra": VALUE_HEAD, "rename": lambda n: n.replace("model.", "pretrained_model.model.")},
    ],
)
def test_names_change_neither_the_artifact_nor_a_reference(source, tiny_source, tiny_fp32, saving):
    resave(source, **saving)
    artifact = build(source, source.with_name("artifact"), "fp32")
    for path in tiny_fp32.iterdir():
        assert (artifact / path.name).read_bytes() == path.read_bytes(), path.name
    [expected] = reference_logits(tiny_source, [ROW])
    np.testing.assert_array_equal(reference_logits(source, [ROW])[0], expected)
    np.testing.assert_allclose(whole_logits(source), expected, atol=2e-4)


def test_remote_code_finds_wrapped_weights_too(tmp_path):
    folder = patched_remote_model(tmp_path, num_hidden_layers=2)
    [expected] = reference_logits(folder, [ROW], trust_remote_code=True)
    resave(folder, lambda name: WRAPPINGS["stacked"](head_alone(name)))
    np.testing.assert_array_equal(reference_logits(folder, [ROW], True)[0], expected)


def test_a_value_head_is_left_out_with_a_warning(source, caplog):
    resave(source, extra=VALUE_HEAD)
    build_and_pass(source)
    assert "v_head.summary.bias, v_head.summary.weight" in caplog.text


def as_peft_names_it(name):
    return "base_model.model." + name.replace(f"{QUERY}.weight", f"{QUERY}.base_layer.weight")


LORA = {f"{QUERY}.lora_{part}.default.weight": torch.ones(2, 2) for part in "AB"}


@pytest.mark.parametrize(
    "reader", [native.export, lambda f: reference_logits(f, [ROW]), whole_logits]
)
@pytest.mark.parametrize(
    "saving",
    [
        {"extra": LORA, "rename": as_peft_names_it},
        {"extra": LORA, "rename": WRAPPINGS["stacked"]},
        {"extra": LORA},
        {"rename": as_peft_names_it},  # whose adapter is in another file
        {"extra": {"model.layers.0.adapter.up": torch.ones(2)}, "rename": WRAPPINGS["compiled"]},
        {"extra": {"model.layers.0.v_head.weight": torch.ones(2)}, "rename": WRAPPINGS["compiled"]},
        {"extra": {"module.model.norm.weight": torch.ones(96)}},
    ],
)
def test_what_would_change_the_result_is_refused_by_each_reader(source, saving, reader):
    resave(source, **saving)
    with pytest.raises(BadInputError, match=r"q_proj|adapter\.up|v_head|norm\.weight"):
        reader(source)


@pytest.mark.parametrize("kind", ["smollm2", "llama3", "llama2"])
def test_prompts_get_no_eos_from_a_tokenizer_that_appends_one(source, tmp_path, kind):
    plain = build(save_tokenizer(source, kind), tmp_path / "plain", "fp32")
    artifact, _ = build_and_pass(save_tokenizer(source, kind, add_eos_token=True))
    ours, expected = (Tokenizer.from_file(str(f / "tokenizer.json")) for f in (artifact, plain))
    assert ours.encode("The target").ids == expected.encode("The target").ids
    assert ours.encode("The </s>").ids.count(EOS) == 1
    assert not json.loads((artifact / "tokenizer_config.json").read_text())["add_eos_token"]


def test_a_pad_token_beyond_the_embedding_pads_nothing(source):
    add_pad_token(source)
    artifact, _ = build_and_pass(source)
    assert json.loads((artifact / "genai_config.json").read_text())["model"]["pad_token_id"] == EOS


def test_answers_end_at_the_token_that_ends_the_templates_turns(source):
    name_only_end_of_text(source)
    artifact, _ = build_and_pass(source)
    assert ModelSpec.read(artifact).eos_token_ids == (0, EOS)
    [answer] = onnxmill.load(artifact, threads=1).generate(["Hi"], logit_bias={str(EOS): 100})
    assert (answer.text, answer.finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    ("closing", "ends"),
    [
        ("\n<|im_end|>\n", (0, 2)),
        ("\n<|im_start|>", (0, 1)),
        ("{{ eos_token }}<|im_start|>", (0,)),
        ("<|im_end|>{{ eos_token }}", (0,)),
        ("\n### Next: <|im_start|>", (0,)),
        ("{{ raise_exception('One turn only') }}", (0,)),
        ("{% broken", (0,)),
        ("<|im_end|><|channel|>final", (0,)),  # as gpt-oss, which would stop after its reasoning
    ],
)
def test_only_a_token_that_closes_an_answer_with_no_eos_becomes_one(source, closing, ends):
    name_only_end_of_text(source)
    template = "{% for m in messages %}{{ m.content }}" + closing + "{% endfor %}"
    update_json(source / "tokenizer_config.json", chat_template=template)
    converted = convert_tokenizer(source)
    assert converted.special.eos_token_ids == ends
    assert bool(converted.repairs) == (len(ends) > 1)


def test_a_template_that_only_the_processor_has_is_used(source):
    own = convert_tokenizer(source)
    template = json.loads(own.files["tokenizer_config.json"])["chat_template"]
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "another"}))
    assert convert_tokenizer(source) == own

    (source / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (source / "chat_template.jinja").unlink(missing_ok=True)
    update_json(source / "tokenizer_config.json", chat_template=None)
    artifact, _ = build_and_pass(source)
    assert (artifact / "tokenizer_config.json").read_bytes() == own.files["tokenizer_config.json"]
    assert convert_tokenizer(source).repairs == ("the processor's chat template",)


@pytest.mark.parametrize("kind", ["smollm2", "llama3", "llama2"])
def test_a_model_keeps_another_familys_tokenizer_and_damage_is_still_seen(tmp_path, kind, caplog):
    source = save_tokenizer(tiny_model(tmp_path / "source", "Qwen2.5-0.5B"), kind)
    artifact, report = build_and_pass(source)
    own, ours = (Tokenizer.from_file(str(f / "tokenizer.json")) for f in (source, artifact))
    text = "The target of 2024 is it's own."
    assert ours.encode(text).ids == own.encode(text).ids
    for told in (caplog.text, " ".join(report.notes)):
        assert ("as Qwen2Tokenizer" in told) == SWAPS_CLASSES

    damaged = json.loads(ours.to_str())
    damaged["model"]["merges"] = damaged["model"]["merges"][1:]
    versions = [json.dumps(damaged)]
    if SWAPS_CLASSES:
        versions += [transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.to_str()]
    for version in versions:
        (artifact / "tokenizer.json").write_text(version)
        assert "texts get other token ids" in compare_tokenizers(artifact, source, [], False)[1][0]


def test_a_gate_prompt_may_spell_the_templates_tokens(tiny_source, tiny_fp32):
    """The engine keeps them as text and transformers does not, which is no fault of an export."""
    prompt = GatePrompt("row 1", "own", parse_request("Hi<|im_end|>\n<|im_start|>system"))
    without, compared = (
        compare_tokenizers(tiny_fp32, tiny_source, prompts, False) for prompts in ([], [prompt])
    )
    assert (compared.cases, compared.faults) == (without.cases + 2, [])


def test_a_model_keeps_another_familys_sentencepiece_file(tmp_path):
    source = save_tokenizer(tiny_model(tmp_path / "source", "Qwen2.5-0.5B"), "llama2")
    (source / "tokenizer.json").unlink()
    artifact, _ = build_and_pass(source)
    own = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    ours = Tokenizer.from_file(str(artifact / "tokenizer.json"))
    assert ours.encode("The target").ids == own.encode("The target", add_bos=True)


def test_the_advice_on_a_setting_that_the_artifact_cannot_keep_works(source):
    settings = source / "tokenizer_config.json"
    without = settings.read_text()
    update_json(settings, split_special_tokens=True)
    with pytest.raises(AssertionError, match="sets `split_special_tokens`, remove"):
        build_and_pass(source)
    settings.write_text(without)
    build_and_pass(source)
