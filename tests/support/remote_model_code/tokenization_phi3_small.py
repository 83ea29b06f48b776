"""A tiktoken tokenizer that downloads its split pattern and ranks whenever it is built."""

import tiktoken
from transformers import PreTrainedTokenizer
from transformers.models.auto.tokenization_auto import get_tokenizer_config

LIVE = {1: "endoftext", 5: "system", 6: "user", 7: "assistant", 10: "end"}
UNUSED = {2: "fim_prefix", 3: "fim_middle", 4: "fim_suffix", 20: "endofprompt"}
DUMMY_OFFSETS = [8, 9, 0, *range(11, 20), *range(21, 96)]
NAMES = LIVE | UNUSED | {at: f"dummy_id_{number}" for number, at in enumerate(DUMMY_OFFSETS)}
# The ids of the full vocabulary. With a smaller one they move down, to follow its last rank.
FULL_RANKS = 100256
SPECIAL_TOKENS = {f"<|{name}|>": FULL_RANKS + offset for offset, name in NAMES.items()}


class Phi3SmallTokenizer(PreTrainedTokenizer):
    def __init__(self, vocab_file=None, **settings):
        base = tiktoken.get_encoding("cl100k_base")
        ranks = base._mergeable_ranks
        self.special_tokens = {
            token: index - FULL_RANKS + len(ranks) for token, index in SPECIAL_TOKENS.items()
        }
        self.ids = ranks | self.special_tokens
        self.tokens = {index: token for token, index in self.ids.items()}
        self.encoding = tiktoken.Encoding(
            "test", pat_str=base._pat_str, mergeable_ranks=ranks, special_tokens=self.special_tokens
        )
        super().__init__(**settings)

    @classmethod
    def from_pretrained(cls, folder, *args, **kwargs):
        return cls(**get_tokenizer_config(folder))

    @property
    def dummy_token_indices(self):
        return sorted(i for t, i in self.special_tokens.items() if t[2:-2] not in LIVE.values())

    @property
    def vocab_size(self):
        return len(self.ids)

    def get_vocab(self):
        return self.ids

    def tokenize(self, text, **options):
        return [self.tokens[index] for index in self.encoding.encode(text, allowed_special="all")]

    def convert_tokens_to_ids(self, tokens):
        return (
            self.ids[tokens] if isinstance(tokens, str | bytes) else [self.ids[t] for t in tokens]
        )

    def _add_tokens(self, tokens, special_tokens=False):
        return 0

    def _convert_id_to_token(self, index):
        return self.tokens[index]

    def _decode(self, token_ids, skip_special_tokens=False, **options):
        hidden = self.special_tokens.values() if skip_special_tokens else ()
        return self.encoding.decode([index for index in token_ids if index not in hidden])
