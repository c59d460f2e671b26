"""What users stored with a released version opens, and means what it meant."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import Operators, assert_same, error
from torch.export.passes import move_to_device_pass

import hotgemm

V1, V2 = (Path(__file__).parents[1] / "released" / version / "stored" for version in ("0.1.1", "0.2.0"))
V1_FORMATS, V2_FORMATS = ["int4", "ternary", "int8", "fp8", "fp8_block"], ["mxfp4", "nvfp4", "int8_weight_only"]
V1_WEIGHTS = [*V1_FORMATS, "int4_32", "int4_64", "int4_row", "int4_reordered"]
V2_WEIGHTS = [*V2_FORMATS, *(f"{name}_stack" for name in V1_FORMATS + V2_FORMATS)]
# Each pickled family's release, its quantized form, and the number of hotgemm's operators in a forward pass.
MODELS = {
    "llama": (V1, "int4", 5),
    "qwen2_moe": (V2, "mxfp4", 9),
    "gpt_oss": (V2, "mxfp4", 6),
    "gemma2": (V2, "mxfp4", 5),
    "gpt2": (V2, "mxfp4", 5),
}


def version_of(value):
    return value.parent.name if isinstance(value, Path) else None


@functools.cache
def expected(folder):
    return load_file(folder / "results.safetensors") | (load_file(V1 / "expected.safetensors") if folder == V1 else {})


def assert_near(found, folder, name, tolerance):
    assert error(found.cpu(), expected(folder)[name].double()) < tolerance, name


def packed_and_plain(folder, name, device):
    with np.load(folder / "packed.npz") as file:
        keys = [key for key in file if key.startswith(f"{name}.")]
        plain = {key.split(".")[1]: torch.tensor(file[key], device=device) for key in keys}
    return plain.pop("packed"), plain.pop("n_k_kind").tolist(), plain


@pytest.mark.parametrize(
    ("folder", "name"), [*((V1, name) for name in V1_FORMATS), *((V2, name) for name in V2_WEIGHTS)], ids=version_of
)
def test_the_plain_form(folder, name, device):
    plain = load_file(V1 / f"{name}.safetensors", device) if folder == V1 else packed_and_plain(V2, name, device)[2]
    pickled = torch.load(folder / "weights.pt", weights_only=True)[name].to(device)
    for weight in (hotgemm.QuantizedWeight(plain), pickled):
        assert (weight.format, weight.shape) == (name.removesuffix("_stack"), expected(folder)[name].shape)
        assert_same(weight.dequantize(torch.float32).cpu(), expected(folder)[name])


@torch.no_grad()
def test_a_pickled_module(device):
    module = torch.load(V1 / "module.pt", weights_only=False).to(device)
    assert_near(module(torch.ones(2, 64, dtype=torch.bfloat16, device=device)), V1, "module", 0.03)


@torch.no_grad()
def test_a_saved_model(device):
    pytest.importorskip("transformers")
    model = hotgemm.from_pretrained(V1 / "llama", device_map=device)
    assert_near(model(torch.tensor([[1, 5, 9]], device=device)).logits, V1, "llama", 0.03)


@pytest.mark.parametrize("family", [family for family, (folder, *_) in MODELS.items() if folder == V2])
@torch.no_grad()
def test_a_saved_model_in_fp4(family, device):
    pytest.importorskip("transformers")
    model = hotgemm.from_pretrained(V2 / family, device_map=device)
    assert_near(model(expected(V2)["tokens"].to(device)).logits, V2, f"{family}_mxfp4", 0.01)


def test_a_saved_model_as_tensors():
    saved, loaded = load_file(V1 / "llama/model.safetensors"), hotgemm.load_checkpoint(V1 / "llama")
    quantized = [key.removesuffix("_codes") for key in saved if key.endswith("_codes")]
    assert len(quantized) == 7
    for key in quantized:
        for part in ("codes", "scales"):
            assert_same(loaded[key].state_dict()[part], saved[f"{key}_{part}"])


@pytest.mark.parametrize("is_quantized", [False, True], ids=["dense", "quantized"])
@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_a_pickled_model_that_was_accelerated(family, is_quantized, hopper):
    transformers = pytest.importorskip("transformers")
    folder, quantized, calls = MODELS[family]
    name, tokens = f"{family}_{quantized if is_quantized else 'dense'}", expected(folder)["tokens"]
    try:
        torch.load(folder / f"{family}_control.pt", weights_only=False)(tokens)
    except Exception as cause:
        pytest.skip(f"transformers {transformers.__version__} cannot run this pickle even without hotgemm: {cause!r}")
    model = torch.load(folder / f"{name}.pt", weights_only=False).to(hopper)
    with Operators() as operators:
        assert_near(model(tokens.to(hopper)).logits, folder, name, 0.01)
    assert len(operators.flags) == calls
    hotgemm.restore(model)
    assert_near(model(tokens.to(hopper)).logits, folder, name, 0.01)


@pytest.mark.parametrize(("folder", "count", "calls"), [(V1, 18, 18), (V2, 11, 12)], ids=version_of)
def test_an_exported_program(folder, count, calls, kernels):
    try:
        torch.export.load(folder / "control.pt2")
    except Exception as cause:
        pytest.skip(f"PyTorch {torch.__version__} cannot load such a program even without hotgemm: {cause!r}")
    program = move_to_device_pass(torch.export.load(folder / "products.pt2"), kernels)
    with Operators() as operators:
        results = program.module()(expected(folder)["x"].to(kernels))
    assert (len(results), len(operators.flags)) == (count, calls)
    for i, result in enumerate(results):
        assert result.dtype == expected(folder)[f"products.{i}"].dtype
        assert_near(result, folder, f"products.{i}", 0.003)


@pytest.mark.parametrize("folder", [V1, V2], ids=version_of)
def test_operators_only_gain_arguments_with_defaults(folder):
    for text in json.loads((folder / "schemas.json").read_text()):
        released = torch._C.parse_schema(text)
        operator = getattr(torch.ops.hotgemm, released.name.split("::")[1]).default
        assert operator._schema.is_backward_compatible_with(released), text


@pytest.mark.parametrize(
    ("folder", "name"), [*((V1, name) for name in V1_WEIGHTS), *((V2, name) for name in V2_WEIGHTS)], ids=version_of
)
def test_packed_bytes(folder, name, kernels):
    """An exported program holds these bytes beside their `kind`, so another layout needs another kind."""
    packed, n_k_kind, parts = packed_and_plain(folder, name, kernels)
    names = ["codes", "scales", "zero_points", "order", *["block_scales"] * (folder != V1)]
    plain = [parts.get(part) for part in names]
    assert_same(torch.ops.hotgemm.pack(*n_k_kind, *plain), packed)
    unpacked = [None if array is None else torch.zeros_like(array) for array in plain]
    torch.ops.hotgemm.unpack(packed, *n_k_kind, *unpacked)
    assert_same(unpacked, plain)
