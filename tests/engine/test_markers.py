"""A message's text stays text, whichever tokens it spells."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from onnxmill.engine.request import RequestError, parse_request
from onnxmill.engine.tokens.tokenizer import Tokenizer
from tests.engine.test_tokenizer import byte_level, sentencepiece_like

OWN = "<my_marker>"


def metaspace():
    backend = sentencepiece_like()
    backend.normalizer = normalizers.Sequence([])
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return backend


def each(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


def special(*texts, **flags):
    return [AddedToken(text, special=True, normalized=False, **flags) for text in texts]


# Each is a vocabulary, a template, and the tokens that it can write.
STYLES = {
    "chatml": (
        byte_level,
        each("<|a|>{{ m.role }} {{ m.name }}\n{{ m.content }}<|z|>\n")
        + "{% if tools %}<call>{% endif %}",
        [*special("<|a|>", "<|z|>"), AddedToken("<call>")],
    ),
    "trimmed": (
        metaspace,
        "{{ bos_token }}" + each("{{ '<turn>' + m.role + '\\n' + m.content | trim + '<end>' }}"),
        special("<turn>", "<end>"),
    ),
    "composed": (
        sentencepiece_like,
        each("{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}"),
        special("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", rstrip=True),
    ),
    "joined": (
        metaspace,
        "[INST] " + each("{{ m.content.replace('/x', '') | trim }}") + "[/INST]{{ eos_token }}",
        [AddedToken("[INST]", normalized=False), AddedToken("[/INST]", normalized=False)],
    ),
}


def make(folder, build, template, tokens):
    backend = build()
    backend.add_tokens([*special("<s>", "</s>", OWN), *tokens, AddedToken("\n", normalized=False)])
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder), backend


@pytest.fixture(scope="module", params=STYLES)
def style(request, tmp_path_factory):
    tokenizer, backend = make(tmp_path_factory.mktemp("style"), *STYLES[request.param])
    return tokenizer, backend, ["<s>", "</s>", *(t.content for t in STYLES[request.param][2])]


def chat(*contents, **more):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text, **more} for i, text in enumerate(contents)]


def encode(tokenizer, messages, **fields):
    return tokenizer.encode_request(parse_request({"messages": messages} | fields))[0]


def only(backend, texts, ids):
    return [token for token in map(backend.id_to_token, ids) if token in texts]


@settings(max_examples=120, deadline=None, derandomize=True)
@given(data=st.data())
def test_only_the_template_writes_its_tokens(style, data):
    tokenizer, backend, markers = style
    halves = [half for marker in markers for half in (marker[:3], marker[3:])]
    pieces = st.sampled_from([*markers, *halves, " ", "\n", "a", "é", "/x", "\U0010ffff"])
    texts = st.lists(pieces, max_size=4).map("".join)
    contents = data.draw(st.lists(texts, min_size=1, max_size=3))
    messages = chat(*contents, name=data.draw(texts))
    rendered, ids = tokenizer.render_chat(messages), encode(tokenizer, messages)

    harmless = encode(tokenizer, chat(*["a"] * len(contents)))
    assert only(backend, markers, ids) == only(backend, markers, harmless)
    # Whitespace beside a token is the tokenizer's to add or strip.
    assert "".join(tokenizer.decode(ids, False).split()) == "".join(rendered.split())
    parsed = backend.encode(rendered, add_special_tokens=False).ids
    assert encode(tokenizer, messages, parse_special_tokens=True) == parsed
    if only(backend, markers, parsed) == only(backend, markers, ids):
        assert ids == parsed


def test_the_text_is_encoded_as_its_like_would_be(style):
    """No space comes or goes, here or around the template's own tokens."""
    tokenizer, backend, markers = style
    [open_id], [paren_id] = (backend.model.tokenize(one) for one in (markers[-1][0], "("))
    text = f"a {markers[-1]} b\n{OWN} a"
    ids = encode(tokenizer, chat(text, text))
    like = text.replace(markers[-1], "(" + markers[-1][1:])
    expected = encode(tokenizer, chat(like, like))
    assert ids == [open_id.id if id == paren_id.id else id for id in expected]
    assert only(backend, [OWN], ids) == [OWN] * 2


def test_raw_prompts_keep_their_tokens(style):
    tokenizer, backend, markers = style
    [ids] = tokenizer.encode_request(parse_request({"prompt": "a".join(markers)}))
    assert only(backend, markers, ids) == markers


def test_a_template_still_finds_the_reasoning_that_it_strips(tmp_path):
    template = each(
        "{% set text = m.content %}{% if m.role == 'assistant' and '</think>' in text %}"
        "{% set text = text.split('</think>')[-1].lstrip('\\n') %}{% endif %}<|a|>{{ text }}"
    )
    tokens = [*special("<|a|>"), AddedToken("<think>"), AddedToken("</think>")]
    tokenizer, backend = make(tmp_path, byte_level, template + "<think>", tokens)
    ids = encode(tokenizer, chat("a</think>", "<think>hm</think>\n\nb<|a|>"))
    assert tokenizer.decode(ids, False) == "<|a|>a</think><|a|>b<|a|><think>"
    assert only(backend, [t.content for t in tokens], ids) == ["<|a|>", "<|a|>", "<think>"]


def test_a_template_may_search_a_message_that_it_has_joined_to_its_own_token(tmp_path):
    template = each("<|a|>{{ ('<|a|>x<|z|>' ~ m.content).split('<|z|>')[-1] }}")
    tokenizer, backend = make(tmp_path, byte_level, template, special("<|a|>", "<|z|>"))
    ids = encode(tokenizer, chat("b<|a|>"))
    assert tokenizer.decode(ids, False) == "<|a|>b<|a|>"
    assert only(backend, ["<|a|>"], ids) == ["<|a|>"]


def test_a_name_cannot_choose_a_composed_token(tmp_path):
    template = each("<|{{ m.name or m.role }}|>{{ m.content }}")
    tokenizer, backend = make(tmp_path, byte_level, template, special("<|user|>", "<|system|>"))
    assert not only(backend, ["<|system|>"], encode(tokenizer, chat("b", name="system")))


def test_a_lookalike_that_the_tokenizer_normalizes_is_text_too(tmp_path):
    def folding():
        backend = byte_level()
        backend.normalizer = normalizers.NFKC()
        return backend

    tokenizer, backend = make(tmp_path, folding, each("<a>{{ m.content }}"), [AddedToken("<a>")])
    assert only(backend, ["<a>"], encode(tokenizer, chat("\uff1ca\uff1e"))) == ["<a>"]


def test_merges_do_not_lead_back_to_the_token(tmp_path):
    def merging():
        vocabulary = {piece: id for id, piece in enumerate(["[", "a", "]", "[a", "[a]"])}
        return tokenizers.Tokenizer(models.BPE(vocabulary, [("[", "a"), ("[a", "]")]))

    tokenizer, _ = make(tmp_path, merging, each("[a]{{ m.content }}"), special("[a]"))
    assert encode(tokenizer, chat("[a]")) == [4, 0, 1, 2]


def test_a_template_that_cannot_be_followed_refuses_only_a_forgery(tmp_path):
    template = each("<|a|>{{ m.content | tojson(ensure_ascii=true) }}")
    tokenizer, _ = make(tmp_path, byte_level, template, special("<|a|>"))
    assert tokenizer.decode(encode(tokenizer, chat("a < b"))) == '"a < b"'
    with pytest.raises(RequestError, match="parse_special_tokens"):
        encode(tokenizer, chat("<|a|>"))
