"""What users stored with version 0.1.1 opens, and means what it meant."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import Operators, assert_same, error
from torch.export.passes import move_to_device_pass

import hotgemm

STORED = Path(__file__).parents[1] / "released" / "stored"
EXPECTED = load_file(STORED / "expected.safetensors") | load_file(STORED / "results.safetensors")
FORMATS = ["int4", "ternary", "int8", "fp8", "fp8_block"]


def assert_near(found, name, tolerance):
    assert error(found.cpu(), EXPECTED[name].double()) < tolerance, name


@pytest.mark.parametrize("name", FORMATS)
def test_the_plain_form(name, device):
    plain = load_file(STORED / f"{name}.safetensors", device=device)
    pickled = torch.load(STORED / "weights.pt", weights_only=True)[name].to(device)
    for weight in (hotgemm.QuantizedWeight(plain), pickled):
        assert (weight.format, weight.shape) == (name, EXPECTED[name].shape)
        assert_same(weight.dequantize(torch.float32).cpu(), EXPECTED[name])


@torch.no_grad()
def test_a_pickled_module(device):
    module = torch.load(STORED / "module.pt", weights_only=False).to(device)
    assert_near(module(torch.ones(2, 64, dtype=torch.bfloat16, device=device)), "module", 0.03)


@torch.no_grad()
def test_a_saved_model(device):
    pytest.importorskip("transformers")
    model = hotgemm.from_pretrained(STORED / "llama", device_map=device)
    assert_near(model(torch.tensor([[1, 5, 9]], device=device)).logits, "llama", 0.03)


def test_a_saved_model_as_tensors():
    saved, loaded = load_file(STORED / "llama/model.safetensors"), hotgemm.load_checkpoint(STORED / "llama")
    quantized = [key.removesuffix("_codes") for key in saved if key.endswith("_codes")]
    assert len(quantized) == 7
    for key in quantized:
        for part in ("codes", "scales"):
            assert_same(loaded[key].state_dict()[part], saved[f"{key}_{part}"])


@pytest.mark.parametrize("name", ["dense", "int4"])
@torch.no_grad()
def test_a_pickled_model_with_merged_projections(name, hopper):
    transformers = pytest.importorskip("transformers")
    try:
        torch.load(STORED / "llama_control.pt", weights_only=False)(EXPECTED["tokens"])
    except Exception as cause:
        pytest.skip(f"transformers {transformers.__version__} cannot run this pickle even without hotgemm: {cause!r}")
    model = torch.load(STORED / f"llama_{name}.pt", weights_only=False).to(hopper)
    tokens = EXPECTED["tokens"].to(hopper)
    with Operators() as operators:
        assert_near(model(tokens).logits, f"llama_{name}", 0.01)
    assert len(operators.flags) == 5  # four for the fused layer, and the head
    hotgemm.restore(model)
    assert_near(model(tokens).logits, f"llama_{name}", 0.01)


def test_an_exported_program(kernels):
    try:
        torch.export.load(STORED / "control.pt2")
    except Exception as cause:
        pytest.skip(f"PyTorch {torch.__version__} cannot load such a program even without hotgemm: {cause!r}")
    program = move_to_device_pass(torch.export.load(STORED / "products.pt2"), kernels)
    with Operators() as operators:
        results = program.module()(EXPECTED["x"].to(kernels))
    assert len(operators.flags) == len(results) == 18
    for i, result in enumerate(results):
        assert result.dtype == EXPECTED[f"products.{i}"].dtype
        assert_near(result, f"products.{i}", 0.003)


def test_operators_only_gain_arguments_with_defaults():
    for text in json.loads((STORED / "schemas.json").read_text()):
        released = torch._C.parse_schema(text)
        operator = getattr(torch.ops.hotgemm, released.name.split("::")[1]).default
        assert operator._schema.is_backward_compatible_with(released), text


@pytest.mark.parametrize("name", [*FORMATS, "int4_32", "int4_64", "int4_row", "int4_reordered"])
def test_packed_bytes(name, kernels):
    """An exported program holds these bytes beside their `kind`, so another layout needs another kind."""
    with np.load(STORED / "packed.npz") as file:
        keys = [key for key in file if key.startswith(f"{name}.")]
        stored = {key.split(".")[1]: torch.tensor(file[key], device=kernels) for key in keys}
    n_k_kind = stored["n_k_kind"].tolist()
    plain = [stored.get(part) for part in ("codes", "scales", "zero_points", "order")]
    assert_same(torch.ops.hotgemm.pack(*n_k_kind, *plain), stored["packed"])
    unpacked = [None if array is None else torch.zeros_like(array) for array in plain]
    torch.ops.hotgemm.unpack(stored["packed"], *n_k_kind, *unpacked)
    assert_same(unpacked, plain)
