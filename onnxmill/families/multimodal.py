"""A multimodal model is exported as the text model inside it."""

from collections.abc import Callable

from onnxmill.families.architecture import Architecture
from onnxmill.families.config import Config
from onnxmill.families.stored_names import HEAD_TENSOR
from onnxmill.families.weights import EMBEDDING_TENSOR, Layout, Rows

# model_type -> that of its text model, where `text_config` names none
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_TIE = "tie_word_embeddings"


def describe(
    config: Config, describe_text: Callable[[Config], tuple[Architecture, Layout]]
) -> tuple[Architecture, Layout]:
    wrapper = config.get("model_type")
    text = Config(config.table("text_config")).with_defaults(model_type=WRAPPERS[wrapper])
    ties = {level.flag(_TIE) for level in (config, text) if level.get(_TIE) is not None}
    if len(ties) == 1:
        return describe_text(text.with_values(tie_word_embeddings=ties.pop()))
    if not ties and wrapper != "mistral3":
        return describe_text(text)

    # The two levels disagree, as Mistral 3's defaults do. The head is then the files' own, if any.
    architecture, layout = describe_text(text.with_values(tie_word_embeddings=False))
    shape = (architecture.vocab_size, architecture.hidden_size)
    head = Rows(HEAD_TENSOR, shape, otherwise=Rows(EMBEDDING_TENSOR, shape))
    return architecture, layout | {"head": (head,)}
