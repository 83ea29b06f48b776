"""Small tokenizers that are put together as each family's real one is."""

import json
from pydoc_data.topics import topics

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers.convert_slow_tokenizer import generate_merges

from tests.support.models import VOCAB_SIZE

_CORPUS = [*topics["assignment"].splitlines(), *["12 345 2024 it's\n\n    "] * 60]
_SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<|turn|>"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
_O200K = (
    "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{word}{_CONTRACTION}?|" for word in _WORDS)
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _SPACES
)


def _byte_level(pattern=None, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    first = (
        pre_tokenizers.Split(Regex(pattern), "isolated")
        if pattern
        else pre_tokenizers.Digits(individual_digits=True)
    )
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    # Trained on whole lines, so that a wrong split changes the ids.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    corpus = _CORPUS if pattern else [line for line in _CORPUS if not set(line) & set("0123456789")]
    trainer = BpeTrainer(
        vocab_size=VOCAB_SIZE - 1,
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, spelling])
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    return tokenizer


def _sentencepiece(folder, leading_space):
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_CORPUS),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCAB_SIZE - 1,
            character_coverage=0.98,
            byte_fallback=True,
            control_symbols=_SPECIAL[3:],
            add_dummy_prefix=leading_space,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    vocabulary = {pieces.id_to_piece(index): index for index in range(len(pieces))}
    scores = {piece: pieces.get_score(index) for piece, index in vocabulary.items()}
    merges = generate_merges(vocabulary, scores)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁")] * leading_space + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * leading_space)
    tokenizer.add_special_tokens(_SPECIAL)
    return tokenizer


# kind -> how it is made, the class that its settings name, and whether it writes a BOS
_KINDS = {
    "smollm2": (lambda _: _byte_level(), "GPT2Tokenizer", False),
    "llama3": (lambda _: _byte_level(_LLAMA3), "PreTrainedTokenizerFast", True),
    "o200k": (lambda _: _byte_level(_O200K), "GPT2Tokenizer", False),
    "qwen": (
        lambda _: _byte_level(_LLAMA3.replace("{1,3}", ""), normalizers.NFC()),
        "Qwen2Tokenizer",
        False,
    ),
    "llama2": (lambda folder: _sentencepiece(folder, True), "LlamaTokenizer", True),
    "gemma": (lambda folder: _sentencepiece(folder, False), "GemmaTokenizer", True),
}


def save_tokenizer(folder, kind, add_eos_token=False):
    """Replaces the tokenizer of a `tiny_model`, whose BOS and EOS ids it keeps."""
    make, name, add_bos_token = _KINDS[kind]
    tokenizer = make(folder)
    marks = processors.TemplateProcessing(
        single=["<s>"] * add_bos_token + ["$A"] + ["</s>"] * add_eos_token,
        special_tokens=[("<s>", 1)] * add_bos_token + [("</s>", 2)] * add_eos_token,
    )
    offsets = [processors.ByteLevel(trim_offsets=False)] if kind == "llama3" else []
    tokenizer.post_processor = processors.Sequence([*offsets, marks]) if offsets else marks
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": name,
        "chat_template": _TEMPLATE,
        "add_bos_token": add_bos_token,
        "add_eos_token": add_eos_token,
        "legacy": False,
        **{"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
        "mask_token": "<unk>",
        "additional_special_tokens": _SPECIAL[3:],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
