"""Gathers a tokenizer's settings from the files in which transformers 4 and 5 keep them."""

import json
from pathlib import Path
from typing import Any

from onnxmill.errors import BadInputError

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# These name remote code, or places and secrets on the machine that saved the files.
_DROPPED = frozenset(
    {"auto_map", "trust_remote_code", "name_or_path", "cache_dir", "token", "use_auth_token"}
)


def read_json(path: Path) -> dict[str, Any]:
    """The object in `path`, or an empty one if there is no such file."""
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise BadInputError(f"{path} is not valid JSON ({error}). Repair or replace it.") from None
    if not isinstance(stored, dict):
        raise BadInputError(f"{path} must hold a JSON object. Repair or replace it.")
    return stored


def read_settings(model: Path) -> dict[str, Any]:
    """One `tokenizer_config.json` that says it all, with special tokens as plain strings."""
    settings = read_json(model / "tokenizer_config.json")
    try:
        # transformers reads the two older files only when this newer key is absent.
        if "added_tokens_decoder" not in settings:
            settings |= read_json(model / "special_tokens_map.json")
            settings["added_tokens_decoder"] = {
                str(token_id): {"content": content}
                for content, token_id in read_json(model / "added_tokens.json").items()
            }
        settings |= {role: _text(settings[role]) for role in ROLES if settings.get(role)}
        settings["additional_special_tokens"] = _extra_tokens(settings)
        settings["chat_template"] = _chat_template(model, settings)
        settings["added_tokens_decoder"] = {
            str(int(token_id)): {**entry, "content": _text(entry)}
            for token_id, entry in settings["added_tokens_decoder"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadInputError(
            f"The tokenizer settings in {model} are malformed ({error!r}). "
            "Save the tokenizer again with `save_pretrained`."
        ) from None
    if "auto_map" in settings or settings.get("tokenizer_class") in (None, "TokenizersBackend"):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # the name that 4 and 5 share
    return {
        key: value
        for key, value in settings.items()
        if value not in (None, "", [], {})
        and key not in _DROPPED
        and not key.startswith("_")
        and not key.endswith("_file")
    }


def processor_template(model: Path) -> str | None:
    """A multimodal model may keep its chat template with its processor alone."""
    template = read_json(model / "chat_template.json").get("chat_template")
    return template if isinstance(template, str) else None


def _text(token: str | dict[str, Any]) -> str:
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise TypeError(f"{text!r} is no token")
    return text


def _extra_tokens(settings: dict[str, Any]) -> list[str]:
    listed = list(settings.get("additional_special_tokens") or ())
    # transformers 5 renamed the list; in 4 the new name means a mapping.
    if isinstance(settings.get("extra_special_tokens"), list):
        listed += settings.pop("extra_special_tokens")
    return list(dict.fromkeys(map(_text, listed)))


def _chat_template(model: Path, settings: dict[str, Any]) -> str | None:
    if (path := model / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    return None if template is None else _text(template)
