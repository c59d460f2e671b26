"""`quantize` and `QuantizedWeight`, apart from products."""

import copy
import gc
import io
import pickle

import pytest
import torch
from support import assert_same, error

import hotgemm
from hotgemm._quantized import rounding
from hotgemm._quantized.weight import concatenate

# The error on normal weights, as docs/quantization.md gives it, and the bits that a weight takes at K = 4096.
FORMATS = {
    "int4": (0.105, 4.26),
    "ternary": (0.45, 2.02),
    "int8": (0.01, 8.02),
    "fp8": (0.03, 8.02),
    "fp8_block": (0.03, 8.02),
    "mxfp4": (0.12, 4.27),
    "nvfp4": (0.1, 4.52),
    "int8_weight_only": (0.007, 8.26),
}
every_format = pytest.mark.parametrize("name", FORMATS)


def assert_same_weight(found, expected):
    assert_same(found.cpu().state_dict(), expected.cpu().state_dict())


def reordered(weight, order):
    return hotgemm.QuantizedWeight(weight.state_dict() | {"order": order.int()})


@every_format
def test_error_on_normal_weights(device, name):
    matrix = torch.randn(16, 4096, device=device, dtype=torch.bfloat16) * 0.02
    weight = hotgemm.quantize(matrix, name)
    assert (weight.format, weight.shape, weight.dtype, weight.device) == (name, (16, 4096), matrix.dtype, matrix.device)
    assert weight.dequantize().dtype is matrix.dtype
    assert error(weight.dequantize(), matrix.double()) < FORMATS[name][0]


@every_format
def test_size_of_a_packed_weight(kernels, name):
    weight = hotgemm.quantize(torch.ones(16, 4096, device=kernels), name)
    assert weight.nbytes - 256 < FORMATS[name][1] * weight.shape.numel() / 8


@every_format
def test_the_kernel_and_pytorch_round_alike(kernels, name, dtype):
    # Eighths make the ternary sums exact in any order.
    matrix = ((torch.randn(131, 130) * 8).round() / 8 if name == "ternary" else torch.randn(131, 130)).to(dtype).T
    matrix[1], matrix[2], matrix[3, 4], matrix[5, 6] = 0, matrix[2].abs(), torch.nan, -torch.inf
    matrix[7] *= 2**-20
    weight = hotgemm.quantize(matrix.to(kernels), name)
    expected = rounding.quantize(matrix, weight._header).arrays()
    assert_same({key: weight.state_dict()[key].cpu() for key in expected}, expected)


@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("name", ["int4", "int8_weight_only"])
def test_groups_are_within_half_a_step_of_a_16_bit_scale(device, dtype, name, group_size):
    matrix = (torch.randn(5, 301, device=device) + torch.arange(-2, 3, device=device)[:, None] * 3).to(dtype)
    weight = hotgemm.quantize(matrix, name, group_size=group_size)
    scales = weight.state_dict()["scales"]
    assert weight.group_size == group_size
    assert_same(scales.to(torch.float16 if dtype is torch.float16 else torch.bfloat16).float(), scales)
    steps = scales.repeat_interleave(group_size or 301, 1)[:, :301]
    assert ((weight.dequantize(torch.float32) - matrix).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize("name", [each for each in FORMATS if each != "mxfp4"])  # whose nearest value is 65536
def test_the_largest_fp16_weights_stay_finite(device, name):
    matrix = torch.full((40, 8), 65504.0, device=device, dtype=torch.float16)
    matrix[:, 0] *= -torch.linspace(0, 1, 40, device=device)
    assert hotgemm.quantize(torch.cat([matrix, -matrix]), name).dequantize().isfinite().all()


@every_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_weight_shows_in_its_own_row_alone(device, name, bad):
    matrix = torch.randn(4, 64, device=device)
    matrix[0], matrix[2, 9] = 0, 0
    clean = hotgemm.quantize(matrix, name).dequantize()
    matrix[2, 9] = bad
    spoilt = hotgemm.quantize(matrix, name).dequantize()
    assert not clean[0].any()
    assert spoilt[2, 9].isnan()
    assert_same(spoilt[[0, 1, 3]], clean[[0, 1, 3]])


@every_format
def test_a_weights_own_format_and_group_size_make_it_again(name):
    matrix = torch.randn(4, 200)
    first = hotgemm.quantize(matrix, name)
    assert_same(hotgemm.quantize(matrix, first.format, group_size=first.group_size).state_dict(), first.state_dict())


def test_ternary_weights_are_kept_as_they_are(device):
    matrix = (torch.randint(-1, 2, (6, 333), device=device) * torch.rand(6, 1, device=device)).bfloat16()
    assert_same(hotgemm.quantize(matrix, "ternary").dequantize(), matrix)


@pytest.mark.parametrize(
    ("header", "arrays", "expected"),
    [
        ([1, 1, 1, 3, 0, 3], {"codes": [0xF1, 0x08], "zero_points": [8]}, [-3.5, 3.5, 0]),
        ([1, 1, 1, 3, 0, 3], {"codes": [0xF1, 0x08], "zero_points": [31], "order": [2, 0, 1]}, [-8, -11.5, -15]),
        ([1, 2, 1, 5, 0, 3], {"codes": [0b01_00_11_01, 0b11]}, [0.5, -0.5, 0, 0.5, -0.5]),
        ([1, 3, 1, 2, 0, 3], {"codes": [0x80, 0x7F]}, [-64, 63.5]),
        ([1, 4, 1, 2, 0, 3], {"codes": [0x38, 0xC4]}, [0.5, -1.5]),
        ([1, 5, 1, 2, 0, 3], {"codes": [0x7E, 0x01]}, [224, 2**-10]),
        ([1, 8, 1, 2, 0, 3], {"codes": [0x00, 0xFF], "zero_points": [200]}, [-100, 27.5]),
    ],
)
def test_version_1_of_the_plain_form_is_read_and_written_as_documented(device, header, arrays, expected):
    state = {"header": torch.tensor(header), "scales": torch.tensor([[0.5]], device=device)}
    for key, row in arrays.items():
        state[key] = (torch.tensor(row).int() if key == "order" else torch.tensor([row]).byte()).to(device)
    weight = hotgemm.QuantizedWeight(state)
    assert weight.dequantize().tolist() == [expected]
    assert_same(weight.state_dict(), state)


@every_format
def test_saving_pickling_and_copying_keep_every_bit(device, name):
    weight = hotgemm.quantize(torch.randn(9, 203, device=device, dtype=torch.float16), name)
    file = io.BytesIO()
    torch.save({"layer": weight}, file)
    for location in (None, "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location=location)["layer"]
        assert loaded.device.type == (location or device)
        assert_same_weight(loaded, weight)
    assert_same_weight(copy.deepcopy(weight), weight)
    assert_same_weight(pickle.loads(pickle.dumps(weight)), weight)
    assert b"_quantized" not in pickle.dumps(weight)


@every_format
def test_a_weight_shares_no_memory_with_a_state_dict(device, name):
    state = hotgemm.quantize(torch.randn(8, 64, device=device), name).state_dict()
    weight = hotgemm.QuantizedWeight(state)
    matrix = weight.dequantize()
    for tensor in (*state.values(), *weight.state_dict().values()):
        tensor.zero_()
    assert_same(weight.dequantize(), matrix)


@every_format
def test_safetensors_takes_the_state_dict(device, name):
    safetensors = pytest.importorskip("safetensors.torch")
    weight = hotgemm.quantize(torch.randn(140, 9, device=device).T, name)
    assert_same_weight(hotgemm.QuantizedWeight(safetensors.load(safetensors.save(weight.state_dict()))), weight)


@pytest.mark.parametrize(("name", "last_place"), [("int4", 2**-18), ("int8_weight_only", 2**-15)])
def test_a_scale_beside_a_zero_point_keeps_the_same_bits_on_every_device(device, name, last_place):
    state = hotgemm.quantize(torch.ones(1, 8, device=device), name).state_dict()
    state["scales"].fill_(1 + 1.5 * last_place)
    assert hotgemm.QuantizedWeight(state).state_dict()["scales"].item() == 1 + last_place


def test_to_takes_a_device_or_a_dtype(device):
    weight = hotgemm.quantize(torch.randn(8, 64, device=device, dtype=torch.float16), "int8")
    assert weight.to(device) is weight.to(torch.float16) is weight
    assert_same(weight.to(device, torch.float32).dequantize(), weight.dequantize(torch.float32))
    assert_same_weight(weight.cpu().to(device), weight)
    assert weight.to("meta").dequantize().is_meta
    with pytest.raises(TypeError, match=r"not torch\.int8"):
        weight.to(torch.int8)


@every_format
def test_a_gpu_holds_the_packed_weight_alone(gpu, name):
    matrix = torch.randn(256, 1024, dtype=torch.float16)
    gc.collect()
    before = torch.cuda.memory_allocated()
    weight = hotgemm.quantize(matrix, name).cuda()
    assert 0 <= torch.cuda.memory_allocated() - before - weight.nbytes < 512
    assert torch.cuda.current_stream().query()


@every_format
def test_rows_merge_exactly(device, name):
    parts = [hotgemm.quantize(torch.randn(n, 70, device=device) * n, name) for n in (128, 3)]
    assert_same(concatenate(parts).dequantize(), torch.cat([part.dequantize() for part in parts]))


def test_rows_merge_only_where_one_weight_can_hold_them(device):
    matrix, order = torch.randn(4, 70, device=device), torch.randperm(70)
    int4, blocks = hotgemm.quantize(matrix, "int4"), hotgemm.quantize(matrix, "fp8_block")
    shuffled = reordered(int4, order)
    assert_same(concatenate([shuffled, shuffled]).dequantize(), shuffled.dequantize().repeat(2, 1))
    for weights, cause in [
        ([shuffled, reordered(int4, order.flip(0))], "same column order"),
        ([shuffled, int4], "differ only in N"),
        ([int4, hotgemm.quantize(matrix, "int4", group_size=32)], "differ only in N"),
        ([blocks, blocks], "whole blocks"),
    ]:
        with pytest.raises(ValueError, match=cause):
            concatenate(weights)


@pytest.mark.parametrize(
    ("matrix", "name", "keywords", "cause"),
    [
        ([[1.0]], "int4", {}, "tensor, but is list"),
        (torch.ones(2, 2).int(), "int4", {}, "tensor, but is torch.int32"),
        (torch.ones(2), "int4", {}, r"\[N, K\], but has shape \[2\]"),
        (torch.ones(2, 0), "int4", {}, "a column at least"),
        (torch.ones(2, 2), "nf4", {}, "int4, ternary, int8, fp8, fp8_block, .*, but is 'nf4'"),
        (torch.ones(2, 2), "int4", {"group_size": 48}, "group_size must be .* but is 48"),
        (torch.ones(2, 2), "int8", {"group_size": 64}, "only int4 and int8_weight_only take a group_size"),
        (torch.ones(1, 2**17 + 1), "ternary", {}, "at most 131072 columns"),
    ],
)
def test_quantize_refuses(matrix, name, keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        hotgemm.quantize(matrix, name, **keywords)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("int4", {"header": None}, "header must be .* missing"),
        ("int4", {"header": torch.tensor([3, 1])}, "version 3 .* upgrade"),
        ("int4", {"header": torch.tensor([1, 99, 2, 8, 128, 3])}, r"header must be \[1, format"),
        ("int4", {"header": torch.tensor([1, 1, 2, 8, 100, 3])}, "group size .* is 100"),
        ("int4", {"header": torch.tensor([1, 1, 3, 8, 128, 3])}, r"codes must be .* \[3, 4\]"),
        ("int4", {"scales": torch.ones(2, 1).half()}, "scales must be torch.float32"),
        ("int4", {"zero_points": torch.full((2, 1), 32).byte()}, "zero_points must be at most 31"),
        ("int4", {"order": torch.zeros(8).int()}, "order must hold each column"),
        ("int8", {"order": torch.arange(8).int()}, "only int4"),
        ("int8", {"zero_points": torch.zeros(2, 1).byte()}, "keys for int8"),
        ("ternary", {"codes": torch.full((2, 2), 0b1000).byte()}, "codes must be -1, 0 or 1"),
    ],
)
def test_a_damaged_state_dict_is_refused(name, change, cause):
    with pytest.raises(ValueError, match=cause):
        hotgemm.QuantizedWeight(hotgemm.quantize(torch.randn(2, 8), name).state_dict() | change)
