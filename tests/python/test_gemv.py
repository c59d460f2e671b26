"""A lone token times an int4 weight, for which the kernels turn x into fixed point."""

import pytest
import torch
from support import assert_same, error

import hotgemm

both_dtypes = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
N, K = 48, 800


@pytest.fixture
def device(kernels):
    x = torch.zeros(1, K, device=kernels, dtype=torch.float16)
    if x.is_cuda and hotgemm.explain(x, weight_of(kernels, x.dtype))["family"] != "gemv":
        pytest.skip("this kernel needs Hopper")
    return kernels


def weight_of(device, half, **keywords):
    return hotgemm.quantize(torch.randn(N, K, device=device, dtype=half), "int4", **keywords)


def exact(x, weight):
    return x.double() @ weight.dequantize(torch.float64).T


def in_fp32(x, weight, **keywords):
    return hotgemm.linear(x, weight, out_dtype=torch.float32, **keywords)


def test_it_takes_one_aligned_token_on_hopper():
    def family(m, k=K, card="H100"):
        x, dense = (torch.empty(rows, k, dtype=torch.float16, device="meta") for rows in (m, N))
        return hotgemm.explain(x, hotgemm.quantize(dense, "int4"), card=card)["family"]

    assert family(1) == family(1, card="H200") == "gemv"
    assert family(2) == family(1, k=K + 8) == family(1, card="RTX 5090") == "swapped"
    with hotgemm.options(batch_invariant=True):
        assert family(1) == "swapped"


@both_dtypes
@pytest.mark.parametrize("group_size", [32, 64, 128, None])
def test_sums_are_as_good_as_fp32(device, half, group_size):
    x, weight = torch.randn(1, K, device=device, dtype=half), weight_of(device, half, group_size=group_size)
    assert error(in_fp32(x, weight), exact(x, weight)) < 1e-6


@pytest.mark.parametrize(
    ("half", "size"),
    [(torch.float16, 2.0**-22), (torch.float16, 2.0**13), (torch.bfloat16, 2.0**-100), (torch.bfloat16, 2.0**110)],
)
def test_x_may_have_any_size(device, half, size):
    x, weight = (size * torch.randn(1, K, device=device)).to(half), weight_of(device, half)
    assert error(in_fp32(x, weight).double() / size, exact(x, weight) / size) < 1e-6


@both_dtypes
@pytest.mark.parametrize("sign", [1, -1])
def test_no_digit_overflows(device, half, sign):
    """The largest numbers come from a lone value that meets a low code, just below each power of two."""
    weight = weight_of(device, half)
    for value in (1 - 2.0**-8, 0.9921875, 0.98828125, 0.984375, 1):
        x = torch.zeros(1, K, device=device, dtype=half)
        x[0, ::256] = sign * value
        assert error(in_fp32(x, weight), exact(x, weight)) < 1e-6


@both_dtypes
def test_a_huge_value_that_meets_zeros_leaves_the_others_their_bits(device, half):
    dense = torch.randn(N, K, device=device, dtype=half)
    dense[:, 300] = 0
    x, weight = torch.randn(1, K, device=device, dtype=half), hotgemm.quantize(dense, "int4")
    x[0, 300] = 20000
    assert error(in_fp32(x, weight), exact(x, weight)) < 5e-4


@both_dtypes
def test_a_unit_vector_gives_the_weights_column(device, half):
    weight = weight_of(device, half)
    for column in (0, 9, 18, 27, 140, K - 1):
        x = torch.eye(K, device=device, dtype=half)[column : column + 1]
        assert_same(in_fp32(x, weight), weight.dequantize(torch.float32)[None, :, column])


@both_dtypes
def test_zeros_give_zeros(device, half):
    x, weight = torch.zeros(1, K, device=device, dtype=half), weight_of(device, half)
    assert not hotgemm.linear(x, weight, rms_norm=(torch.ones_like(x[0]), 1e-6)).any()
    assert not hotgemm.linear(torch.randn_like(x), hotgemm.quantize(x.expand(N, K), "int4")).any()


@both_dtypes
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_reaches_every_result(device, half, value):
    x = torch.randn(1, K, device=device, dtype=half)
    x[0, 555] = value
    assert not hotgemm.linear(x, weight_of(device, half)).isfinite().any()
