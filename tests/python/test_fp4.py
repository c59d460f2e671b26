"""FP4 weights: how `quantize` rounds to them and how a product reads them, against the definitions."""

import pytest
import torch
from random_layers import E2M1
from support import assert_same, error

import hotgemm

both_formats = pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])


def block_scales(weight):
    """One for each weight, in fp64."""
    state, is_nvfp4 = weight.cpu().state_dict(), weight.format == "nvfp4"
    scales = state["block_scales"].view(torch.float8_e4m3fn if is_nvfp4 else torch.float8_e8m0fnu).double()
    return (scales * state.get("scales", 1)).repeat_interleave(16 if is_nvfp4 else 32, 1)[:, : weight.shape[1]]


@both_formats
@pytest.mark.parametrize("size", [2.0**-100, 2.0**-20, 1, 2.0**100])
def test_each_weight_takes_its_nearest_code(device, name, size):
    matrix = torch.randn(7, 203) * torch.rand(203) ** 4 * size
    weight = hotgemm.quantize(matrix.to(device), name)
    candidates = block_scales(weight).unsqueeze(-1) * E2M1
    nearest = candidates.gather(-1, (candidates - matrix.unsqueeze(-1)).abs().argmin(-1, keepdim=True))
    assert_same(weight.dequantize(torch.float64).cpu(), nearest.squeeze(-1))


@both_formats
def test_a_tie_goes_to_the_even_code(device, name):
    ties, rounded = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], [0, 1, 1, 2, 2, 4, 4, 6]
    step = 448 if name == "nvfp4" else 1
    matrix = torch.tensor([ties, [-each for each in ties]], device=device) * step
    assert (hotgemm.quantize(matrix, name).dequantize().cpu() / step).tolist() == [rounded, [-each for each in rounded]]


def test_an_mxfp4_scale_is_the_least_that_clips_nothing(device):
    largest = torch.tensor([0, 2.0**-149, 6 * 2.0**-127, 3, 3.0001, 6, 6.0001, 2.0**127], device=device)
    state = hotgemm.quantize(largest.unsqueeze(1), "mxfp4").state_dict()
    assert state["block_scales"].flatten().tolist() == [0, 0, 0, 126, 127, 127, 128, 252]


def test_the_largest_nvfp4_weight_of_a_row_takes_the_largest_scale_and_code(device):
    state = hotgemm.quantize(torch.tensor([[672.0]], device=device), "nvfp4").state_dict()
    assert [state[name].item() for name in ("scales", "block_scales", "codes")] == [0.25, 0x7E, 7]


@pytest.mark.parametrize(
    ("code", "arrays", "expected"),
    [
        (6, {"block_scales": [125]}, [0.125, 0.25, 1.5]),
        (6, {"block_scales": [0]}, [2**-128, 2**-127, 6 * 2**-127]),
        (7, {"block_scales": [0x44], "scales": [0.25]}, [0.375, 0.75, 4.5]),
        (7, {"block_scales": [0x01], "scales": [2.0**40]}, [2**30, 2**31, 6 * 2**31]),
    ],
)
def test_the_plain_form_is_read_and_written_as_documented(device, code, arrays, expected):
    state = {"header": torch.tensor([1, code, 1, 3, 0, 3])}
    for key, row in (arrays | {"codes": [0x21, 0x07]}).items():
        state[key] = torch.tensor([row], dtype=torch.float32 if key == "scales" else torch.uint8, device=device)
    weight = hotgemm.QuantizedWeight(state)
    assert weight.dequantize().tolist() == [expected]
    assert_same(weight.state_dict(), state)


@pytest.mark.parametrize(("name", "byte"), [("mxfp4", 255), ("nvfp4", 0x7F), ("nvfp4", 0xFF)])
def test_a_nan_scale_in_a_state_dict_is_refused(name, byte):
    state = hotgemm.quantize(torch.randn(2, 64), name).state_dict()
    state["block_scales"][1, 1] = byte
    with pytest.raises(ValueError, match="block_scales holds a NaN"):
        hotgemm.QuantizedWeight(state)


@both_formats
@pytest.mark.parametrize("size", [2.0**-30, 2.0**20])
@pytest.mark.parametrize("m", [1, 70])
def test_weights_beyond_the_range_of_an_fp16_x(device, name, size, m):
    weight = hotgemm.quantize(torch.randn(40, 256, device=device) * size, name)
    x = torch.randn(m, 256, device=device).half()
    found = hotgemm.linear(x, weight, out_dtype=torch.float32)
    assert error(found, x.double() @ weight.dequantize(torch.float64).T) < 1e-5


@pytest.mark.parametrize(("name", "scales"), [("mxfp4", range(255)), ("nvfp4", range(0x7F))])
def test_a_product_reads_every_code_under_every_scale_exactly(device, name, scales):
    state = hotgemm.quantize(torch.ones(len(scales), 16, device=device), name).state_dict()
    state["codes"][:] = torch.arange(0, 16, 2) * 17 + 16
    state["block_scales"][:, 0] = torch.tensor(scales)
    weight = hotgemm.QuantizedWeight(
        state | ({"scales": torch.ones_like(state["scales"])} if "scales" in state else {})
    )
    exact = weight.dequantize(torch.float64).T
    fits = exact.abs().amax(0) < 2.0**127
    for dtype in (torch.float16, torch.bfloat16):
        found = hotgemm.linear(torch.eye(16, device=device, dtype=dtype), weight, out_dtype=torch.float32)
        assert_same(found[:, fits].double(), exact[:, fits])


@both_formats
@pytest.mark.parametrize("is_grouped", [False, True])
def test_gradients_through_weights_beyond_the_range_of_fp16(device, name, is_grouped):
    stack = hotgemm.quantize(torch.randn(1, 40, 64, device=device) * 2.0**17, name)
    x, gradient = ((torch.randn(3, size, device=device) * 2.0**-10).half() for size in (64, 40))
    offsets, exact = torch.tensor([3], device=device), stack.dequantize(torch.float64)[0]
    x.requires_grad_()
    y = hotgemm.grouped_linear(x, stack, offsets) if is_grouped else hotgemm.linear(x, stack[0])
    y.backward(gradient)
    assert y.dtype is torch.float16
    assert error(y, x.double() @ exact.T) < 1e-3
    assert error(x.grad, gradient.double() @ exact) < 1e-3
