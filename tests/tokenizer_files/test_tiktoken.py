import base64
import json
from unittest import mock

import pytest
import tiktoken
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiktoken._educational import bpe_train
from tiktoken_ext import openai_public
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from onnxmill.errors import BadInputError
from onnxmill.source import tiktoken_vocabulary
from onnxmill.source.tokenizer_files import SpecialTokens, write_tokenizer
from tests.support.remote_model import tiny_remote_model

pytestmark = pytest.mark.compat

# Where the two regex engines could part: digit runs, contractions, and kinds of white space.
PIECES = [
    *["1", "23", "4567", "٣", "'s", "'LL", "'ſ", "a", "aa", "the", "É", "日本", "🙂", "!", "..."],
    *[" ", "  ", "\t", "\n", "\r\n", "\n\n", "\xa0", "\x85", "\x1c", "\u2028", "\u180e"],
    *["<|end|>", "<|end", "|>"],
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """Trained with no splitting, so that a wrong split changes the ids.

    As in the real vocabulary, no token of white space goes on past its last line end.
    """
    corpus = "".join(a + b for a in PIECES for b in PIECES[::2]).replace("<|end", "")
    ranks = bpe_train(corpus, 500, r"[^\r\n]{0,11}[\r\n]+|[^\r\n]{1,12}", visualise=None)
    path = tmp_path_factory.mktemp("vocabulary") / "cl100k_base.tiktoken"
    path.write_bytes(b"".join(b"%s %d\r\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    with mock.patch.object(openai_public, "load_tiktoken_bpe", return_value=ranks):
        definition = openai_public.cl100k_base() | {"special_tokens": {"<|end|>": 510}}
    original = tiktoken.Encoding(**definition)
    return original, tiktoken_vocabulary.convert(path)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(text=st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=20).map("".join))
@example(text="a \n \n  <|end|>\n 1234567 \n ")
def test_ids_are_tiktokens(both, text):
    original, converted = both
    ids = converted.encode(text).ids
    assert ids == original.encode(text, allowed_special="all")
    assert converted.decode(ids, skip_special_tokens=False) == text


def test_the_artifact_has_the_real_special_ids_and_needs_no_remote_code(tmp_path):
    source = tiny_remote_model(tmp_path / "source", vocab_size=100352, hidden_size=16)
    special = write_tokenizer(source, tmp_path / "out")
    assert special == SpecialTokens(100257, (100257, 100266), 100257)
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).get_vocab_size() == 100352
    assert "auto_map" not in json.loads((tmp_path / "out/tokenizer_config.json").read_text())

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    chat = [{"role": "system", "content": "!"}, {"role": "user", "content": "?"}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert tokenizer.encode(text) == [
        *(100257, 100261, 10, 33, 100266, 10),
        *(100262, 10, 63, 100266, 10, 100263, 10),
    ]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "line 1.*LFS"),
        (b"IQ== 0\n\nIg==\n", "line 3"),
        (b"IQ== 0\n", "incomplete"),
    ],
)
def test_a_damaged_vocabulary_is_refused(tmp_path, content, complaint):
    (tmp_path / "cl100k_base.tiktoken").write_bytes(content)
    with pytest.raises(BadInputError, match=complaint):
        write_tokenizer(tmp_path, tmp_path / "out")
