"""`linear` with `x_scales`."""

import pytest
import torch
from support import Operators, assert_same, error, whole

import hotgemm

FORMATS = ["int8", "ternary", "fp8", "fp8_block"]
N, K = 72, 300


def operands(name, leading, device):
    """Codes, a weight, the codes' scales, and their product in fp64."""
    weight = hotgemm.quantize(torch.randn(N, K, device=device).half(), name)
    codes = whole(*leading, K, device=device).to(torch.float8_e4m3fn if "fp8" in name else torch.int8)
    scales = torch.rand(*leading, 3 if name == "fp8_block" else 1, device=device) + 0.5
    x = codes.double() * scales.repeat_interleave(128 if name == "fp8_block" else K, -1)[..., :K]
    return codes, weight, scales, x @ weight.dequantize(torch.float64).T


@pytest.mark.parametrize("leading", [(), (2, 3), (150,)], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_the_product(name, leading, device):
    codes, weight, scales, exact = operands(name, leading, device)
    y = hotgemm.linear(codes, weight, x_scales=scales)
    assert y.dtype == weight.dtype
    assert error(y, exact) < 1e-3


def test_any_result_dtype_and_the_epilogue(device, dtype):
    codes, weight, scales, exact = operands("int8", (5,), device)
    bias, residual = torch.randn(N, device=device).to(dtype), torch.randn(5, N // 2, device=device)
    gate, up = (exact + bias).chunk(2, dim=-1)
    y = hotgemm.linear(codes, weight, bias, x_scales=scales, out_dtype=dtype, activation="swiglu", residual=residual)
    assert y.dtype == dtype
    assert error(y, torch.nn.functional.silu(gate) * up + residual) < 4 * max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("name", ["int8", "fp8_block"])
def test_any_strides(name, device):
    codes, weight, scales, exact = operands(name, (2, 3), device)
    out = torch.empty(3, 2, N, device=device).transpose(0, 1)
    codes, scales = (each.permute(2, 1, 0).contiguous().permute(2, 1, 0) for each in (codes, scales))
    assert hotgemm.linear(codes, weight, x_scales=scales, out=out) is out
    assert error(out, exact) < 1e-3


def test_one_scale_may_serve_every_token(device):
    codes, weight, scales, exact = operands("fp8", (5,), device)
    assert error(hotgemm.linear(codes, weight, x_scales=scales[0, 0]), exact / scales * scales[0]) < 1e-3


def test_no_tokens(device):
    codes, weight, scales, _ = operands("fp8", (0,), device)
    assert hotgemm.linear(codes, weight, x_scales=scales).shape == (0, N)


def test_it_is_one_operator_and_compiles(kernels):
    codes, weight, scales, _ = operands("fp8", (5,), kernels)

    def call(codes, scales):
        return hotgemm.linear(codes, weight, x_scales=scales, out_dtype=torch.bfloat16)

    with Operators() as called:
        y = call(codes, scales)
    assert called.names == ["hotgemm::quantized_linear"]
    torch.compiler.reset()
    assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(codes, scales), y)


@pytest.mark.parametrize("m", [1, 40, 4096])
@pytest.mark.parametrize("name", ["int8", "fp8"])
def test_the_plan_has_no_kernel_that_prepares_x(name, m):
    weight = hotgemm.quantize(torch.empty(4096, 4096, device="meta"), name)
    codes = torch.empty(m, 4096, device="meta", dtype=torch.int8 if name == "int8" else torch.float8_e4m3fn)
    plan = hotgemm.explain(codes, weight, x_scales=torch.empty(m, 1, device="meta"), card="H100")
    assert (plan["packs"], plan["scratch_bytes"]) == ([], 0)


@pytest.mark.parametrize("trained", ["x_scales", "bias"])
def test_gradients(trained, device):
    codes, weight, scales, exact = operands("int8", (5,), device)
    named = {"x_scales": scales, "bias": torch.zeros(N, device=device)}
    expected = (exact / scales).sum(1, keepdim=True) if trained == "x_scales" else exact.new_full((N,), 5)
    named[trained].requires_grad_()
    y = hotgemm.linear(codes, weight, **named, out_dtype=torch.float32)
    y.sum().backward()
    assert error(y, exact) < 1e-5
    assert error(named[trained].grad, expected) < 1e-5


WRONG = {
    "x is not quantized": ("x", lambda x: x.half(), "x must be torch.int8 with x_scales.*float16"),
    "the other encoding": ("x", lambda x: x.half().to(torch.float8_e4m3fn), "x must be torch.int8.*e4m3"),
    "x's columns": ("x", lambda x: x[:, :9], r"x must have shape \[\.\.\., 300\].*\[5, 9\]"),
    "a dense weight": ("weight", lambda w: w.dequantize(), "x_scales needs a weight in one of the formats.*dense"),
    "a 16-bit x's format": ("weight", lambda w: hotgemm.quantize(w.dequantize(), "int4"), "x_scales needs.*int4"),
    "no scales": ("x_scales", lambda scales: None, "x is torch.int8, so it needs x_scales"),
    "the scales' dtype": ("x_scales", lambda scales: scales.half(), "x_scales must be float32.*float16"),
    "the scales' shape": ("x_scales", lambda scales: scales[:, 0], r"x_scales must have shape \[5, 1\].*\[5\]"),
    "a norm": ("rms_norm", lambda _: (torch.ones(K), 0.1), "rms_norm must be None with x_scales"),
    "out_dtype": ("out_dtype", lambda _: torch.int32, "the result must be float16, bfloat16 or float32.*int32"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_call_is_refused(case, device):
    name, change, message = WRONG[case]
    good = dict(zip(("x", "weight", "x_scales"), operands("int8", (5,), device), strict=False))
    with pytest.raises((RuntimeError, ValueError), match=message):
        hotgemm.linear(**good | {name: change(good.get(name))})
