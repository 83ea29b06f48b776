"""The facts about an architecture that an artifact states for its readers."""

from onnxmill.artifact import ModelSpec, Precision, Provider
from onnxmill.families.architecture import Architecture
from onnxmill.source.tokenizer_files import SpecialTokens


def model_spec(
    architecture: Architecture,
    precision: Precision,
    provider: Provider,
    graphs: tuple[str, ...],
    special_tokens: SpecialTokens,
) -> ModelSpec:
    layout = architecture.head_layout
    patterns = [mixer.sparsity for mixer in architecture.mixers if mixer.sparsity]
    return ModelSpec(
        model_type=architecture.model_type,
        precision=precision,
        provider=provider,
        graphs=graphs,
        vocab_size=architecture.vocab_size,
        context_length=architecture.context_length,
        bos_token_id=special_tokens.bos_token_id,
        eos_token_ids=tuple(special_tokens.eos_token_ids),
        masked_token_ids=architecture.masked_token_ids,
        layers=len(architecture.layers),
        heads=layout.heads,
        kv_heads=layout.kv_heads,
        head_size=layout.head_size,
        kv_type="float32" if provider == "cpu" else "float16",
        sliding_window=architecture.sliding_window,
        sparse_window=min((one.block_size * one.local_blocks for one in patterns), default=None),
        rope_switch=layout.long_rope.switch if layout.long_rope else None,
    )
