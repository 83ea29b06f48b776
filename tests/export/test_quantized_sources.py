"""FP8 and MXFP4 checkpoints, as the builder and the gate's reference each read them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.gate.reference import reference_logits
from onnxmill.gate.reference.weights import WeightFiles
from onnxmill.source.checkpoint import Checkpoint
from onnxmill.source.quantization import check_quantization
from tests.export.running import padded_logits, random_rows
from tests.support.adapters import staged, trained
from tests.support.models import build, tiny_model

WEIGHT, EXPERTS = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.experts.down_proj"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RUNTIME_SCALES = [
    *(WEIGHT.replace("weight", name) for name in ("activation_scale", "input_scale")),
    *(f"model.layers.0.self_attn.{part}_scale" for part in "kv"),
    f"{EXPERTS}_activation_scale",
]


def fp8(block=None):
    return {"quant_method": "fp8", "weight_block_size": block}


def compressed(layout="float-quantized", **weights):
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "group_size": None} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def save(folder, quantization, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    save_file(tensors, folder / "model.safetensors")


def twins(plain, small, quantization, tensors, floats):
    """Gives the model `plain` these floats, and returns a copy that stores them as `tensors`."""
    shutil.copytree(plain, small)
    save_file(tensors, small / "model.safetensors")
    save_file(floats, plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    (small / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return small


def assert_both_read(folder, name, expected):
    for reader in (Checkpoint(folder), WeightFiles(folder)):
        assert set(reader.names) == {name}
        assert tuple(reader.shape(name)) == expected.shape
        for rows in (slice(None), slice(1, 2), slice(2, 19), slice(1, None, 2)):
            np.testing.assert_array_equal(reader.read(name, rows), expected[rows])


def dequantize(values, scales):
    """By transformers, which takes only whole tiles."""
    # Not at the top, since this file is also collected under transformers 4.57.
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    whole = {"weight": values, "weight_scale_inv": scales.float()}
    return Fp8Dequantize(None).convert(whole)["weight"]


@pytest.mark.parametrize(
    ("quantization", "suffix", "shape", "grid", "dtype"),
    [
        (fp8([8, 16]), "_scale_inv", (24, 64), (3, 4), E4M3),
        # The last tiles are cut short, though the grid divides the shape.
        (fp8([8, 16]), "_scale_inv", (18, 52), (3, 4), E4M3),
        (fp8([8, 16]), "_scale_inv", (3, 18, 52), (3, 3, 4), E4M3),
        (fp8(), "_scale_inv", (24, 64), (), E4M3),
        (fp8(), "_scale_inv", (3, 24, 64), (3, 1, 1), E4M3),
        (fp8(), "_scale", (24, 64), (), E5M2),
        (compressed("naive-quantized"), "_scale", (24, 64), (1,), E4M3),
        (compressed(), "_scale", (24, 64), (24, 1), E4M3),
        (compressed(group_size=16), "_scale", (24, 52), (24, 4), E4M3),
        (compressed(block_structure=[8, 16]), "_scale", (18, 52), (3, 4), E4M3),
    ],
)
def test_fp8_reads_as_transformers_dequantizes(tmp_path, quantization, suffix, shape, grid, dtype):
    torch.manual_seed(0)
    name = WEIGHT if len(shape) == 2 else EXPERTS
    values, scales = (50 * torch.randn(*shape[:-2], 24, 64)).to(dtype), torch.rand(grid).bfloat16()
    cut = tuple(map(slice, shape))
    tensors = {name: values[cut].contiguous(), name + suffix: scales}
    save(tmp_path, quantization, tensors | {scale: torch.tensor(3.0) for scale in RUNTIME_SCALES})
    check_quantization({"quantization_config": quantization})
    assert_both_read(tmp_path, name, dequantize(values, scales)[cut])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_an_fp8_scale_may_be_a_bare_exponent(tmp_path, dtype):
    values = torch.randn(24, 64).to(E4M3)
    exponents = torch.randint(120, 130, (24, 2), dtype=torch.uint8)
    tensors = {WEIGHT: values, f"{WEIGHT}_scale": exponents.view(dtype)}
    save(tmp_path, compressed("mxfp8-quantized", group_size=32), tensors)
    assert_both_read(tmp_path, WEIGHT, dequantize(values, exponents.view(torch.float8_e8m0fnu)))


def random_mxfp4(name, experts, inputs, outputs):
    """The stored tensors, and the floats that transformers makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
    floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, floats


def test_mxfp4_reads_as_transformers_dequantizes(tmp_path):
    tensors, expected = random_mxfp4(EXPERTS, 3, 64, 40)
    save(tmp_path, {"quant_method": "mxfp4"}, tensors)
    assert_both_read(tmp_path, EXPERTS, expected)


def test_an_adapter_merges_into_an_mxfp4_base(tmp_path):
    torch.manual_seed(0)
    plain = tiny_model(tmp_path / "plain", "gpt-oss-20b", intermediate_size=64)
    tensors, floats = (load_file(plain / "model.safetensors") for _ in range(2))
    for name in [name for name in tensors if name.endswith("_proj")]:
        packed, floats[name] = random_mxfp4(name, *tensors.pop(name).shape)
        tensors |= packed
    small = twins(plain, tmp_path / "mxfp4", {"quant_method": "mxfp4"}, tensors, floats)
    peft = trained(
        plain,
        tmp_path / "lora",
        target_parameters=["gate_up_proj", "down_proj"],
        target_modules=["q_proj"],
    )
    model, rows = staged(tmp_path / "lora", small, tmp_path / "model"), random_rows(20)
    with torch.no_grad():
        expected = peft(input_ids=torch.tensor(rows)).logits.numpy()

    np.testing.assert_allclose(reference_logits(model, rows), expected, atol=1e-3)
    exported = padded_logits(build(model, tmp_path / "out", "fp32"), rows, "right")
    np.testing.assert_allclose(exported, expected, atol=1e-3)


def test_an_fp8_model_exports_as_the_model_that_it_stands_for(tiny_source, tmp_path):
    tensors, floats = (load_file(tiny_source / "model.safetensors") for _ in range(2))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = 0.002 + torch.rand([size // 16 for size in tensors[name].shape]) / 500
        tensors[name] = (300 * tensors[name]).to(E4M3)
        tensors[f"{name}_scale_inv"], floats[name] = scales, dequantize(tensors[name], scales)
    plain = shutil.copytree(tiny_source, tmp_path / "plain")
    small = twins(plain, tmp_path / "fp8", fp8([16, 16]), tensors, floats)

    rows = random_rows(20)
    expected = reference_logits(plain, rows)
    np.testing.assert_array_equal(reference_logits(small, rows), expected)
    exported = padded_logits(build(small, tmp_path / "out", "fp32"), rows, "right")
    np.testing.assert_allclose(exported, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("quantization", "words"),
    [
        *(({"quant_method": method}, method) for method in ("gptq", "awq", "bitsandbytes")),
        (compressed("pack-quantized", type="int", num_bits=4), "int4"),
        (compressed("naive-quantized", type="int"), "int8"),
        (compressed("nvfp4-pack-quantized", num_bits=4), "float4"),
        (compressed(symmetric=False), "zero points"),
        (compressed("dense"), "dense"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    ],
)
def test_other_forms_are_refused_by_their_config(quantization, words):
    config = {"quantization_config": quantization}
    for holder in (config, {"text_config": config}):
        with pytest.raises(UnsupportedModelError, match=rf"{words}\).*model that it was made from"):
            check_quantization(holder)


@pytest.mark.parametrize(
    ("scales", "words"),
    [({}, "stored as F8_E4M3"), ({f"{WEIGHT}_scale_inv": torch.ones(5, 4)}, "do not fit")],
)
def test_fp8_without_fitting_scales_is_refused(tmp_path, scales, words):
    save(tmp_path, fp8([8, 16]), {WEIGHT: torch.ones(24, 64).to(E4M3), **scales})
    with pytest.raises(BadInputError, match=words):
        Checkpoint(tmp_path).read(WEIGHT)
