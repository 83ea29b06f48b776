import json
from pydoc_data.topics import topics

import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from onnxmill.errors import BadInputError
from onnxmill.source.tokenizer_files import SpecialTokens, write_tokenizer

pytestmark = pytest.mark.compat

CORPUS = topics["assignment"].splitlines()
TEXTS = ["The target list", " two  spaces\nand é 日本 🙂", "a<tool>b <turn> c</s>d"]
FAST = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save(folder, config={"model_type": "llama"}, tokenizer_config=FAST)
    trained().save(str(folder / "tokenizer.json"))
    return folder


def trained():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, 300, show_progress=False, special_tokens=["<s>", "</s>"])
    return tokenizer


def save(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def convert(model):
    out = model.with_name("out")
    special = write_tokenizer(model, out)
    settings = json.loads((out / "tokenizer_config.json").read_text())
    return Tokenizer.from_file(str(out / "tokenizer.json")), settings, special


def assert_like_transformers(model, tokenizer):
    for folder in (model, model.with_name("out")):
        expected = AutoTokenizer.from_pretrained(folder)
        assert [tokenizer.encode(t).ids for t in TEXTS] == [expected.encode(t) for t in TEXTS]


def test_a_fine_tune_keeps_its_added_tokens_and_template(model):
    tuned = PreTrainedTokenizerFast.from_pretrained(model)
    tuned.add_tokens(["<tool>"])
    tuned.add_special_tokens({"eos_token": "<turn>", "additional_special_tokens": ["<x>"]})
    tuned.chat_template = "{{ messages[0].content }}<turn>"
    tuned(TEXTS[0], truncation=True, max_length=2)  # which the saved file remembers
    tuned.save_pretrained(model)
    save(model, generation_config={"eos_token_id": [1, 7], "pad_token_id": -1})

    tokenizer, settings, special = convert(model)

    assert_like_transformers(model, tokenizer)
    assert special == SpecialTokens(0, (1, 7, tuned.eos_token_id), None)
    assert settings["chat_template"] == tuned.chat_template


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens": {"<turn>": 301, "<tool>": 300}},
        {"special_tokens_map": {"eos_token": {"content": "<turn>"}, "pad_token": None}},
        {
            "tokenizer_config": FAST
            | {"added_tokens_decoder": {"300": {"content": "<turn>", "rstrip": True}}}
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_tokens_that_only_the_side_files_know_are_added(model, files):
    save(model, **files)
    tokenizer, _, _ = convert(model)
    assert tokenizer.token_to_id("<turn>") >= 300
    assert_like_transformers(model, tokenizer)


def test_settings_are_made_plain_and_lose_what_is_private(model):
    saved = {
        "tokenizer_class": "TokenizersBackend",
        "extra_special_tokens": ["<tool>"],
        "eos_token": {"__type": "AddedToken", "content": "</s>"},
        "chat_template": [{"name": "rag", "template": "R"}, {"name": "default", "template": "D"}],
        "token": "hf_example",
        "vocab_file": "/home/someone/vocab.json",
    }
    save(model, tokenizer_config=saved)
    tokenizer, settings, _ = convert(model)
    assert tokenizer.token_to_id("<tool>") == 300
    assert settings == {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "additional_special_tokens": ["<tool>"],
        "eos_token": "</s>",
        "chat_template": "D",
        "add_bos_token": False,
        "add_eos_token": False,
    }


def test_a_sentencepiece_model_alone_is_enough(model):
    (model / "tokenizer.json").unlink()
    with (model / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    save(model, tokenizer_config=FAST | settings, added_tokens={"<tool>": 400})

    tokenizer, _, special = convert(model)

    assert_like_transformers(model, tokenizer)
    original = sentencepiece.SentencePieceProcessor(str(model / "tokenizer.model"))
    text = "The target of 日本\nis assigned."
    assert tokenizer.encode(text).ids == original.encode(text, add_bos=True)
    assert tokenizer.token_to_id("<tool>") == 400
    assert special == SpecialTokens(1, (2,), None)


def test_a_vocabulary_with_merges_alone_is_enough(model):
    (model / "tokenizer.json").unlink()
    trained().save_model(str(model))
    save(model, config={"model_type": "gpt2"}, tokenizer_config={})
    tokenizer, _, _ = convert(model)
    assert_like_transformers(model, tokenizer)


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "{", "not a readable tokenizer"),
        ("tokenizer_config.json", "{", "not valid JSON"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("tokenizer_config.json", '{"eos_token": 2}', "malformed"),
        ("added_tokens.json", '{"<tool>": 5}', "'<tool>' the id 5"),
    ],
)
def test_broken_files_are_refused(model, file, content, complaint):
    if content is None:
        (model / file).unlink()
    else:
        (model / file).write_text(content)
    with pytest.raises(BadInputError, match=complaint):
        convert(model)
