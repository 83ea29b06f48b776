"""A config in the manner of transformers 4.38, with Phi-3-small's keys."""

from functools import cached_property

from transformers import PretrainedConfig


class Phi3SmallConfig(PretrainedConfig):
    model_type = "phi3small"

    def __init__(self, rope_scaling=None, use_cache=True, **settings):
        self.rope_scaling = rope_scaling
        self.use_cache = use_cache
        super().__init__(**settings)

    @cached_property
    def dummy_token_indices(self):
        from .tokenization_phi3_small import Phi3SmallTokenizer

        return [i for i in Phi3SmallTokenizer().dummy_token_indices if i < self.vocab_size]
