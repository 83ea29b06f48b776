"""`genai_config.json`, which tells onnxruntime-genai how to run `model.onnx`."""

from typing import Any

from onnxmill.artifact import EXACT_INT8, GENAI_GRAPH, ModelSpec

# onnxruntime-genai allocates the cache for this many tokens at once. Callers can raise it.
_MAX_LENGTH = 4096
_PREFILL_CHUNK = 512
# It refuses a type that it does not know, and takes some for multimodal ones. Most other models are
# a plain "decoder", whose caches it finds by their names and shapes in the graph.
_OWN_TYPES = ("gemma", "gemma2", "llama", "mistral", "phi3", "phi3small", "qwen2", "qwen3")
_STATE_WORDS = {"convolution": "conv", "recurrent": "recurrent"}


def genai_config(spec: ModelSpec, hidden_size: int, pad_token_id: int | None) -> dict[str, Any]:
    on_cpu = spec.provider == "cpu"
    session_options: dict[str, Any] = {"provider_options": [] if on_cpu else [{spec.provider: {}}]}
    if spec.precision == "int8":
        session_options[EXACT_INT8] = "1"

    search = {
        "max_length": min(spec.context_length, _MAX_LENGTH),
        "past_present_share_buffer": True,
    }
    # The sparse bias grows with the square of a call's length, and chunks bound it. A LongRoPE
    # model cannot have them: its first chunks would take the short regime.
    if on_cpu and spec.sparse_window and not spec.rope_switch:
        search["chunk_size"] = _PREFILL_CHUNK

    token_ids = {
        "bos_token_id": spec.bos_token_id,
        "eos_token_id": list(spec.eos_token_ids) or None,
        "pad_token_id": next(iter(spec.eos_token_ids), 0) if pad_token_id is None else pad_token_id,
    }
    model = {
        "type": _model_type(spec),
        "vocab_size": spec.vocab_size,
        "context_length": spec.context_length,
        **{key: value for key, value in token_ids.items() if value is not None},
        "decoder": {
            "filename": GENAI_GRAPH,
            "head_size": spec.head_size,
            "hidden_size": hidden_size,
            "num_attention_heads": spec.heads,
            "num_hidden_layers": spec.layers,
            "num_key_value_heads": spec.kv_heads,
            "session_options": session_options,
            **_state_settings(spec),
        },
    }
    return {"model": model, "search": search}


def _model_type(spec: ModelSpec) -> str:
    if _state_kinds(spec) == ["convolution"]:
        return "lfm2"  # A "decoder" expects a recurrent state beside each convolution.
    return spec.model_type if spec.model_type in _OWN_TYPES else "decoder"


def _state_kinds(spec: ModelSpec) -> list[str]:
    return sorted({kind for memory in spec.memories for kind in memory.states})


def _state_settings(spec: ModelSpec) -> dict[str, Any]:
    if not (kinds := _state_kinds(spec)):
        return {}
    settings: dict[str, Any] = {
        side: {f"{time}_{_STATE_WORDS[kind]}_names": f"{time}_state.%d.{kind}" for kind in kinds}
        for side, time in (("inputs", "past"), ("outputs", "present"))
    }
    if _model_type(spec) == "lfm2":
        settings["layer_types"] = ["conv" if m.states else "full_attention" for m in spec.memories]
    return settings
