"""The patches that let Phi-3-small's remote code, 8k and 128k, run offline on a CPU.

They leave the model's own layers, RoPE and scaling alone: those are what the gate compares with.
Where it can, an edit adds to a class, which asks nothing of the code but the class's name.
"""

from pathlib import Path

from onnxmill.config.patches import Edit, Patch

_MODEL = "modeling_phi3_small.py"
_CONFIG = "configuration_phi3_small.py"
_TOKENIZER = "tokenization_phi3_small.py"

_STAND_INS = Path(__file__).with_name("remote_phi3small.py").read_text(encoding="utf-8")

_ATTENTION = """
def {method}(self, q, k, v, attention_mask, return_attention_probs=False):
    from .cpu_stand_ins import attend

    if return_attention_probs:
        raise NotImplementedError("The CPU stand-in does not keep attention probabilities.")
    return attend(q, k, v, self.softmax_scale, attention_mask, {pattern})
"""


def _attention(method: str, pattern: str) -> Edit:
    return Edit(
        file=_MODEL,
        definition=f"Phi3SmallSelfAttention.{method}",
        new=_ATTENTION.format(method=method, pattern=pattern),
    )


PATCHES = (
    Patch(name="phi3small-stand-ins", edits=(Edit(file="cpu_stand_ins.py", new=_STAND_INS),)),
    Patch(
        name="phi3small-no-flash-assert",
        edits=(Edit(file=_MODEL, code="assert is_flash_attention_available, ...", new="pass"),),
    ),
    Patch(
        name="phi3small-no-triton",
        edits=(
            Edit(
                file=_MODEL,
                code="from .triton_flash_blocksparse_attn import BlockSparseParams",
                new="from .cpu_stand_ins import BlockSparseParams",
            ),
            Edit(
                file=_MODEL,
                code="from .triton_blocksparse_attention_layer import BlockSparseAttentionLayer",
                new="",
            ),
            Edit(file=_MODEL, code="BlockSparseAttentionLayer(...)", new="None"),
        ),
    ),
    Patch(
        name="phi3small-cpu-attention",
        edits=(
            _attention("_apply_dense_attention", "None"),
            _attention("_apply_blocksparse_attention", "self.blocksparse_params"),
        ),
    ),
    Patch(
        name="phi3small-offline-tokenizer",
        edits=(
            Edit(
                file=_TOKENIZER,
                code="tiktoken.get_encoding(...)",
                new="self.local_encoding(vocab_file)",
            ),
            Edit(
                file=_TOKENIZER,
                definition="Phi3SmallTokenizer.from_pretrained",
                new="""
                @classmethod
                def from_pretrained(cls, folder, *args, **kwargs):
                    from pathlib import Path

                    from transformers.models.auto.tokenization_auto import get_tokenizer_config

                    settings = get_tokenizer_config(folder)
                    settings["vocab_file"] = str(Path(folder, "cl100k_base.tiktoken"))
                    if (template := Path(folder, "chat_template.jinja")).exists():
                        settings["chat_template"] = template.read_text(encoding="utf-8-sig")
                    return cls(**settings)

                @staticmethod
                def local_encoding(vocab_file):
                    # tiktoken's own cl100k_base, with the ranks read from the model's file.
                    from unittest import mock

                    from tiktoken_ext import openai_public

                    with mock.patch.dict("os.environ", TIKTOKEN_CACHE_DIR=""):
                        ranks = openai_public.load_tiktoken_bpe(vocab_file)
                    with mock.patch.object(openai_public, "load_tiktoken_bpe", return_value=ranks):
                        return tiktoken.Encoding(**openai_public.cl100k_base())

                @classmethod
                def without_vocabulary(cls):
                    # Enough to list the dummy ids, which is all that the config asks for.
                    tokenizer = cls.__new__(cls)
                    tokenizer.__dict__["special_tokens"] = SPECIAL_TOKENS
                    return tokenizer
                """,
            ),
            Edit(
                file=_CONFIG,
                code="Phi3SmallTokenizer()",
                new="Phi3SmallTokenizer.without_vocabulary()",
            ),
        ),
    ),
    Patch(
        name="phi3small-tied-head",
        edits=(
            Edit(
                file=_CONFIG,
                extend="Phi3SmallConfig",
                new="""
                # transformers 5 takes a missing key for false, and draws a random head.
                tie_word_embeddings = True
                """,
            ),
            Edit(
                file=_MODEL,
                extend="Phi3SmallForCausalLM",
                new='_tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}',
            ),
        ),
    ),
    Patch(
        name="phi3small-raw-rope-scaling",
        edits=(
            Edit(
                file=_CONFIG,
                extend="Phi3SmallConfig",
                new="""
                # Hides the property through which transformers 5 rewrites this value.
                rope_scaling = None
                """,
            ),
        ),
    ),
    Patch(
        name="phi3small-keep-weights",
        edits=(
            Edit(
                file=_MODEL,
                definition="Phi3SmallPreTrainedModel._init_weights",
                new="""
                def _init_weights(self, module):
                    # transformers 5 calls this after loading. It must draw no weights, and must
                    # rebuild the buffers that no file holds. They come from the config: the
                    # saved `inv_freq` may be rounded to bf16.
                    if isinstance(module, RotaryEmbedding):
                        with torch.device("cpu"):
                            fresh = RotaryEmbedding.from_config(self.config)
                        for name in fresh._non_persistent_buffers_set:
                            setattr(module, name, getattr(fresh, name))
                    if hasattr(module, "dummy_tokens_mask"):
                        mask = torch.zeros(self.config.vocab_size, dtype=torch.bool)
                        mask[self.config.dummy_token_indices] = True
                        module.dummy_tokens_mask = mask
                """,
            ),
            Edit(
                file=_MODEL,
                code="self.rotary_emb = RotaryEmbedding.from_config(...)",
                new="""
                with torch.device("cpu"):  # its autocast fails on transformers 5's meta device
                    self.rotary_emb = RotaryEmbedding.from_config(self.config)
                """,
            ),
        ),
    ),
    # The cache methods that the code calls are gone, and a reference needs no cache.
    Patch(
        name="phi3small-no-cache",
        edits=(Edit(file=_MODEL, code="self.config.use_cache", new="False"),),
    ),
)
