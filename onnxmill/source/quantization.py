"""What `config.json` says of how the weights are stored, and whether we can read them."""

from collections.abc import Mapping
from typing import Any

from onnxmill.errors import BadInputError, UnsupportedModelError

_FP8_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized")


def quantization_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Empty for a model that is stored as plain floats."""
    # MLX spells the key without its suffix.
    return (
        _table(config, "quantization_config")
        or _table(_table(config, "text_config"), "quantization_config")
        or _table(config, "quantization")
    )


def check_quantization(config: Mapping[str, Any]) -> None:
    """Refuse all but FP8 and MXFP4, the forms in which makers publish a model itself."""
    quantization = quantization_of(config)
    if quantization and (form := _unread_form(quantization)):
        raise UnsupportedModelError(
            f"The checkpoint is quantized already ({form}), and only FP8 and MXFP4 are read. "
            "Export the bf16, fp16 or fp32 model that it was made from, and choose a size with "
            "`--precision`."
        )


def stated_tiles(quantization: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The (rows, columns) that share an FP8 scale, in each scheme that names them."""
    stated = [quantization.get("weight_block_size")]
    for weights in _weight_schemes(quantization):
        stated += [weights.get("block_structure"), [1, weights.get("group_size")]]
    tiles = []
    for tile in stated:
        match tile:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                tiles.append((rows, columns))
    return tiles


def _unread_form(quantization: Mapping[str, Any]) -> str | None:
    method = quantization.get("quant_method", "method not named")
    if method in ("fp8", "mxfp4"):
        return None
    if method != "compressed-tensors":
        return str(method)
    for weights in _weight_schemes(quantization):
        if (kind := f"{weights.get('type')}{weights.get('num_bits')}") != "float8":
            return f"{method}, {kind}"
        if not weights.get("symmetric", True):
            return f"{method}, with zero points"
    if quantization.get("format") not in _FP8_FORMATS:
        return f"{method}, {quantization.get('format')}"
    if _table(quantization, "sparsity_config").get("format", "dense") != "dense":
        return f"{method}, sparse"
    # Such weights are right only for inputs that are rotated as the model runs.
    return f"{method}, with transforms" if quantization.get("transform_config") else None


def _weight_schemes(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = _table(quantization, "config_groups")
    return [weights for name in groups if (weights := _table(_table(groups, name), "weights"))]


def _table(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise BadInputError(f"In config.json, {key} must be an object. Correct it.")
    return value
