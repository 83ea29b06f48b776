"""Reasoning is switched as asked, and comes back apart from the answer."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.engine.label_tree import LabelTree
from onnxmill.engine.labels import LabelSearch
from onnxmill.errors import RequestError
from tests.chat.speaker import QUESTION, held_to

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"
# What the model writes before its reasoning, between that and its answer, and after it.
TURNS = {
    "qwen3": ("<think>\n", "\n</think>\n\n", ""),
    "qwen3.5": ("", "\n</think>\n\n", ""),
    "always": ("", "</think>\n\n", ""),
    "smollm3": ("<think>\n", "\n</think>\n", ""),
    "granite": ("<think>", "</think><response>", "</response>"),
    "gemma": ("<|channel>thought\n", "\n<channel|>", ""),
    "harmony": (ANALYSIS, f"<|end|>{FINAL}", ""),
}
ON = {"thinking": True}
ASKED_IN_SYSTEM = {"messages": [{"role": "system", "content": "/think"}, *QUESTION]}
TEXTS = st.lists(st.sampled_from(["a", "é", " ", "\n", "<", "</", "<t", ">", "|"])).map("".join)


def turn(family, reasoning, answer):
    before, between, after = TURNS[family]
    return before + reasoning + between + answer + after


@pytest.mark.parametrize("family", TURNS)
@settings(max_examples=20, deadline=None, derandomize=True)
@given(reasoning=TEXTS, answer=TEXTS)
def test_reasoning_and_answer_come_apart(speaker, family, reasoning, answer):
    said = speaker(family).say(turn(family, reasoning, f"A{answer}"), logprobs=True, **ON)
    assert (said.reasoning, said.text) == (reasoning.strip() or None, f"A{answer}")
    assert b"".join(entry.utf8 for entry in said.logprobs).decode().count("A") == 1
    assert 0 < said.reasoning_tokens < len(said.token_ids)


@pytest.mark.parametrize("text", ["Hello", " \n<b>Hi", "<thin", "Write <think> and </think>."])
def test_an_answer_with_no_reasoning_is_untouched(speaker, text):
    said = speaker("qwen3").say(text)
    assert said.message == {"role": "assistant", "content": text, "refusal": None}
    assert said.reasoning_tokens == 0


@pytest.mark.parametrize("family", TURNS)
def test_a_schema_binds_only_the_answer(speaker, family):
    model, schema = speaker(family), held_to({"const": {"tag": "</response><think>"}})
    said = model.say(turn(family, "No JSON.", "Not JSON"), **schema, **ON)
    assert (said.reasoning, said.finish_reason) == ("No JSON.", "stop")
    assert json.loads(said.text) == {"tag": "</response><think>"}


@pytest.mark.parametrize("family", TURNS)
def test_a_model_that_would_skip_or_never_close_its_reasoning_reaches_its_answer(speaker, family):
    model = speaker(family)
    writer = model.writer(labels=["a", "b"], **ON)
    start = len(writer.row.tokens)
    assert not writer.at_answer
    next(_ for _ in model.steps(writer, "Hm") if writer.at_answer)
    before, between, _ = TURNS[family]
    written = model.spelled(writer.row.tokens[start:])
    assert written.startswith(before.strip())
    assert written.endswith(f"Hm{between.lstrip()}")
    assert (writer.visible_reasoning(), writer.visible_text()) == ("Hm", "")


def test_what_shares_a_token_with_the_closing_tag_stays_out_of_a_held_answer(speaker):
    said = speaker("granite").say("<think>Hm</think>.", **held_to({"const": 1}), **ON)
    assert (said.reasoning, said.text) == ("Hm", "1")


@pytest.mark.parametrize("family", ["plain", "qwen3", "qwen3.5", "smollm3", "granite", "gemma"])
def test_with_thinking_off_the_answer_begins_at_once(speaker, family):
    assert speaker(family).writer(labels=["a", "b"], thinking=False).at_answer
    assert speaker(family).writer(labels=["a", "b"], reasoning_effort="none").at_answer


@pytest.mark.parametrize("family", TURNS)
def test_unset_thinking_is_the_templates_own(speaker, family):
    by_default = family not in ("granite", "gemma")
    assert speaker(family).prompt() == speaker(family).prompt(thinking=by_default)
    assert speaker(family).writer(labels=["a", "b"]).at_answer is not by_default


def test_a_system_message_may_turn_thinking_on(speaker):
    assert not speaker("smollm3").writer(labels=["a", "b"], **ASKED_IN_SYSTEM, **ON).at_answer


def test_reasoning_that_just_fits_in_max_tokens_is_followed_by_a_label(speaker):
    model = speaker("qwen3")
    writer = model.writer(labels=["a", "b"], max_tokens=4)  # the two tags and two line breaks
    search = LabelSearch(LabelTree(["a", "b"], model.tokenizer, model.spec), writer)
    logits = np.zeros(model.spec.vocab_size, np.float32)
    logits[[model.id_of("</think>"), model.id_of("b")]] = 2, 1
    while search.pending:
        assert not writer.finish_reason  # which would end a stream
        search.take(min(search.pending), logits)
    assert (writer.choice().text, writer.choice().finish_reason) == ("b", "stop")


def test_a_stop_string_ends_only_the_answer(speaker):
    said = speaker("qwen3").say(turn("qwen3", "One.\nTwo.", "Yes\nNo"), stop="\n")
    assert (said.reasoning, said.text, said.finish_reason) == ("One.\nTwo.", "Yes", "stop")


@pytest.mark.parametrize("fields", [{}, held_to({"type": "object"})])
def test_an_answer_cut_off_while_reasoning_is_empty(speaker, fields):
    said = speaker("qwen3").say(turn("qwen3", "Let me see", "Yes"), max_tokens=5, **fields)
    assert (said.reasoning, said.text, said.finish_reason) == ("Let", "", "length")
    assert said.reasoning_tokens == 5


def test_reasoning_can_be_left_in_the_text(speaker):
    whole = turn("qwen3", "Hm", "Yes")
    assert speaker("qwen3").say(whole, separate_reasoning=False).text == whole
    assert speaker("qwen3").writer(labels=["a", "b"], separate_reasoning=False).at_answer


def test_the_effort_and_the_templates_own_switch_reach_it(speaker):
    harmony, qwen = speaker("harmony"), speaker("qwen3")
    assert "Reasoning: low" in harmony.spelled(harmony.prompt(reasoning_effort="low"))
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert qwen.prompt(**off) == qwen.prompt(**off, **ON) == qwen.prompt(thinking=False)


@pytest.mark.parametrize(
    ("family", "fields", "advice"),
    [
        ("plain", ON, "has no switch"),
        ("always", {"thinking": False}, "cannot turn thinking off"),
        ("harmony", {"thinking": False}, "`reasoning_effort` to low"),
        ("qwen3", {"reasoning_effort": "high"}, "set `thinking`"),
        ("smollm3", {"thinking": False} | ASKED_IN_SYSTEM, "ignores"),
        ("granite", ON | {"messages": [{"role": "system", "content": "a"}, *QUESTION]}, "ignores"),
    ],
)
def test_what_a_template_cannot_do_is_refused(speaker, family, fields, advice):
    with pytest.raises(RequestError, match=advice) as caught:
        speaker(family).prompt(**fields)
    assert (caught.value.code, caught.value.param) == ("unsupported_parameter", next(iter(fields)))
