import json
from datetime import datetime

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from onnxmill.artifact import ModelSpec
from onnxmill.engine.choice_writer import ChoiceWriter
from onnxmill.engine.prompt import encode_prompts
from onnxmill.engine.request import RequestError, parse_request
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import BadInputError

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
BOS, EOS, END_OF_TURN = 0, 1, 2
SPECIAL = ["<s>", "</s>", "<end>"]
SIZES = {"layers": 1, "heads": 1, "kv_heads": 1, "head_size": 16, "context_length": 600}
SPEC = ModelSpec(
    model_type="none", precision="fp32", graphs=(), vocab_size=300, **SIZES
).model_copy(update={"eos_token_ids": (EOS, END_OF_TURN)})


def sentencepiece_like():
    pieces = [*SPECIAL, "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    model = models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return backend


def byte_level():
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def make(folder, build=sentencepiece_like, template=TEMPLATE):
    backend = build()
    backend.add_special_tokens(SPECIAL)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


def scripted(tokenizer, source, script):
    """The choice that results when the model's favourite tokens are `script`."""
    request = parse_request(source, {"temperature": 0})
    [prompt] = encode_prompts(request, tokenizer, SPEC)
    answer = ChoiceWriter(request, prompt, 0, tokenizer, SPEC)
    for position in range(answer.row.first_scored, SPEC.context_length):
        token = script[max(position + 1 - len(prompt.tokens), 0)]
        answer.take(position, np.eye(300, dtype=np.float32)[token], token)
        if answer.finish_reason:
            return answer.choice()
    raise AssertionError("the answer never ended")


@pytest.mark.parametrize("build", [sentencepiece_like, byte_level])
def test_there_is_exactly_one_bos(tmp_path, build):
    tokenizer = make(tmp_path, build)
    for source in ("a b", {"prompt": "a b"}, {"prompt": "<s>a b"}):
        [ids] = tokenizer.encode_request(parse_request(source))
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("build", [sentencepiece_like, byte_level])
def test_token_bytes_spell_the_whole_text(tmp_path, build):
    tokenizer, text = make(tmp_path, build), "a b  é\n😀 語\x00\xad"
    first, *rest = tokenizer.encode(text, add_special_tokens=False)
    spelled = tokenizer.opening_bytes(first) + b"".join(map(tokenizer.token_bytes, rest))
    assert spelled.decode() == text
    assert tokenizer.token_bytes(299) == b""


def test_a_continuation_keeps_its_leading_space_and_a_new_turn_does_not(tmp_path):
    tokenizer = make(tmp_path)
    script = [*tokenizer.encode("b a", add_special_tokens=False), EOS]
    assert scripted(tokenizer, {"prompt": "a"}, script).text == " b a"
    assert scripted(tokenizer, "a", script).text == "b a"


def test_an_echo_has_offsets_into_its_text(tmp_path):
    tokenizer = make(tmp_path)
    script = [*tokenizer.encode("b", add_special_tokens=False), EOS]
    choice = scripted(tokenizer, {"prompt": "a b", "echo": True, "logprobs": 0}, script)
    assert choice.text == "a b b"
    entries = [(entry.token, entry.text_offset) for entry in choice.logprobs]
    assert entries == [("<s>", 0), ("a", 0), (" b", 1), (" b", 3)]


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_every_end_token_stops_unless_ignored(tmp_path, end):
    tokenizer = make(tmp_path, byte_level)
    a, b = tokenizer.encode("ab", add_special_tokens=False)
    choice = scripted(tokenizer, {"prompt": "x", "max_tokens": 2}, [a, end])
    assert (choice.text, choice.token_ids, choice.finish_reason) == ("a", [a, end], "stop")
    choice = scripted(tokenizer, {"prompt": "x", "max_tokens": 3, "ignore_eos": True}, [a, end, b])
    assert (choice.text, choice.finish_reason) == ("ab", "length")


def test_a_stop_string_may_span_tokens_and_characters(tmp_path):
    tokenizer = make(tmp_path, byte_level)
    script = tokenizer.encode("aé!é😀 never", add_special_tokens=False)
    choice = scripted(tokenizer, {"prompt": "é😀", "stop": "é😀", "logprobs": 0}, script)
    assert (choice.text, choice.finish_reason, len(choice.token_ids)) == ("aé!", "stop", 10)
    assert [entry.token for entry in choice.logprobs] == ["a", "bytes:\\xc3", "bytes:\\xa9", "!"]


def test_without_a_template_a_string_is_raw_text_and_a_chat_is_refused(tmp_path):
    tokenizer = make(tmp_path, template=None)
    assert tokenizer.encode_request(parse_request("a b")) == [tokenizer.encode("a b")]
    with pytest.raises(RequestError, match="no chat template"):
        tokenizer.encode_request(parse_request({"messages": [{"role": "user", "content": "a"}]}))


def test_templates_get_transformers_helpers(tmp_path):
    template = (
        "{{ strftime_now('%Y') }}{% for m in messages %}\n{% generation %}{{ m.content | tojson }}"
        "{% endgeneration %}{% break %}{% endfor %}{{ eos_token if tools is none }}"
    )
    turns = [{"role": "user", "content": "<é{{ 1 }}>"}] * 2
    rendered = make(tmp_path, template=template).render_chat(turns, datetime(2001, 1, 1))
    assert rendered == '2001"<é{{ 1 }}>"</s>'


@pytest.mark.parametrize(
    ("template", "reason"),
    [("{{ raise_exception('No system role') }}", "No system"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_refuses_or_oversteps_costs_one_request(tmp_path, template, reason):
    with pytest.raises(RequestError, match=reason):
        make(tmp_path, template=template).encode_request(parse_request("a"))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_reported(tmp_path, name):
    make(tmp_path)
    (tmp_path / name).write_text("{")
    with pytest.raises(BadInputError, match="Pull the model again"):
        Tokenizer(tmp_path)


def spelled(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("fields", "text", "length"),
    [
        ({}, "ab!c", 7),
        ({"skip_special_tokens": False}, "a<s>b!<s>c", 7),
        ({"stop": "<s>"}, "a", 2),
        ({"stop": "<s>", "skip_special_tokens": False}, "a", 2),
        ({"stop": "!<s>c"}, "ab", 6),
        ({"stop": ["s", "<"]}, "ab!c", 7),
        ({"stop": "</s>", "ignore_eos": True}, "ab!c", 7),
        ({"stop_token_ids": [BOS]}, "a", 2),
        ({"stop_token_ids": [3], "ignore_eos": True}, "ab", 4),  # "!"
    ],
)
def test_special_tokens_can_stop_an_answer_or_be_shown(tmp_path, fields, text, length):
    tokenizer = make(tmp_path, byte_level)
    script = spelled(tokenizer, "a<s>b!<s>c</s>")
    choice = scripted(tokenizer, {"prompt": "x", "logprobs": 0} | fields, script)
    assert (choice.text, choice.finish_reason) == (text, "stop")
    assert choice.token_ids == script[:length]
    assert "".join(entry.token for entry in choice.logprobs).replace("<s>", "") == text.replace(
        "<s>", ""
    )


def test_a_stop_token_ends_json_only_where_it_is_whole(tmp_path):
    tokenizer = make(tmp_path, byte_level)
    number = {"name": "n", "schema": {"type": "integer", "minimum": 10}}
    body = {"prompt": "x", "stop_token_ids": [BOS]}
    body["response_format"] = {"type": "json_schema", "json_schema": number}
    assert scripted(tokenizer, body, spelled(tokenizer, "1<s><s>")).text == "10"


@pytest.mark.parametrize("build", [sentencepiece_like, byte_level])
def test_json_spells_a_special_token_as_text(tmp_path, build):
    named = {"name": "x", "schema": {"const": "a <s>"}}
    body = {"prompt": "x", "response_format": {"type": "json_schema", "json_schema": named}}
    assert scripted(make(tmp_path, build), body, [BOS] * 9).text == '"a <s>"'


@pytest.mark.parametrize("special", [True, False])
def test_a_token_that_the_model_lacks_is_text_and_spoils_no_json(tmp_path, special):
    def unresized():
        backend = byte_level()
        backend.add_tokens([f"<{number}>" for number in range(300 - backend.get_vocab_size())])
        backend.add_tokens([tokenizers.AddedToken("[PAD]", special=special)])
        return backend

    tokenizer = make(tmp_path, unresized)
    assert spelled(tokenizer, "[PAD]") == [SPEC.vocab_size]
    for source in ("a[PAD]<7>", {"prompt": "a[PAD]<7>"}):
        [prompt] = encode_prompts(parse_request(source), tokenizer, SPEC)
        assert prompt.tokens == [BOS, *(spelled(tokenizer, one)[0] for one in [*"a[PAD]", "<7>"])]
    named = {"name": "x", "schema": {"const": "[PAD]"}}
    body = {"prompt": "x", "response_format": {"type": "json_schema", "json_schema": named}}
    assert scripted(tokenizer, body, [EOS] * 9).text == '"[PAD]"'


@pytest.mark.parametrize("raw", [False, True])
def test_a_huge_prompt_is_refused_after_reading_little_of_it(tmp_path, raw):
    tokenizer, read = make(tmp_path, byte_level), []

    class Counter:
        def normalize(self, text):
            read.append(len(text.original))

    tokenizer._backend.normalizer = normalizers.Normalizer.custom(Counter())
    with pytest.raises(RequestError, match="context of 600") as caught:
        encode_prompts(parse_request("word " * 10**6, raw=raw), tokenizer, SPEC)
    assert caught.value.code == "context_length_exceeded"
    assert 0 < sum(read) < 20_000


@pytest.mark.parametrize(
    "text",
    ["x" * 200 * 590, "a<r>" + " " * 200_000 + "b", "a" + "\n" * 200_000 + "<l>b"],
    ids=["long tokens", "stripped after", "stripped before"],
)
def test_a_long_text_of_few_tokens_is_not_refused(tmp_path, text):
    def generous():
        backend, added = byte_level(), tokenizers.AddedToken
        backend.add_tokens(["x" * 200, added("<r>", rstrip=True), added("<l>", lstrip=True)])
        for length in (100, 50, 20, 10, 5):
            backend.add_tokens(["x" * length])
        return backend

    tokenizer = make(tmp_path, generous)
    [prompt] = encode_prompts(parse_request(text, raw=True), tokenizer, SPEC)
    assert prompt.tokens == tokenizer.encode(text)
