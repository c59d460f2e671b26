import pickle

import pytest
import torch
from support import Operators, assert_same, error, reference, whole

import hotgemm

# Written out from the definitions, so that they share nothing with the package's own table.
PLAIN = {
    "relu": lambda y: y.clamp(min=0),
    "relu2": lambda y: y.clamp(min=0) ** 2,
    "gelu": lambda y: y * torch.special.ndtr(y),
    "gelu_tanh": lambda y: y / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3))),
    "silu": lambda y: y / (1 + torch.exp(-y)),
}
GATES = {"swiglu": PLAIN["silu"], "geglu": PLAIN["gelu_tanh"], "relu2_glu": lambda y: y.clamp(min=0) ** 2}
CLAMPED = hotgemm.ClampedSwiGLU(0.75, alpha=1.702, offset=1)  # a limit that many values reach
TOLERANCE = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2, torch.float32: 1e-5}
EPS = 0.3


def layer(x, weight, bias, gain, residual, activation):
    y = x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * gain @ weight.T + bias
    if activation == CLAMPED:
        gate, up = y.tensor_split(2, dim=-1)
        gate, up = gate.where(gate < 0.75, 0.75), up.where(up.abs() < 0.75, 0.75 * up.sign())
        return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1) + residual
    if activation in GATES:
        gate, up = y.tensor_split(2, dim=-1)
        return GATES[activation](gate) * up + residual
    return (PLAIN[activation](y) if activation else y) + residual


def fused(x, weight, bias, gain, residual, activation):
    return hotgemm.linear(x, weight, bias, rms_norm=(gain, EPS), activation=activation, residual=residual)


def operands(leading, n, k, activation, **where):
    shapes = (*leading, k), (n, k), (n,), (k,), (*leading, n // 2 if activation in (*GATES, CLAMPED) else n)
    tensors = [torch.randn(shape, **where) for shape in shapes]
    tensors[1] /= k**0.5
    return tensors


@pytest.mark.parametrize("activation", [None, *PLAIN, *GATES, CLAMPED], ids=str)
def test_a_whole_layer(activation, device, dtype):
    large = [((1,), 1104, 2048), ((90,), 1104, 520), ((500,), 816, 520)] if device == "cuda" else []
    for sizes in [((2, 3), 48, 64), *large]:
        tensors = operands(*sizes, activation, device=device, dtype=dtype)
        y = fused(*tensors, activation)
        assert y.dtype == dtype
        assert error(y, layer(*(tensor.double() for tensor in tensors), activation)) < TOLERANCE[dtype]


@pytest.mark.parametrize("activation", [None, "gelu", "relu2", "swiglu", CLAMPED], ids=str)
def test_the_gradients_of_a_whole_layer(activation, device):
    ours = [tensor.requires_grad_() for tensor in operands((2, 5), 48, 64, activation, device=device, dtype=torch.half)]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    y = fused(*ours, activation)
    upstream = torch.randn_like(y)
    y.backward(upstream)
    layer(*exact, activation).backward(upstream.double())
    assert max(error(found.grad, wanted.grad) for found, wanted in zip(ours, exact, strict=True)) < 3e-3


@pytest.mark.parametrize("activation", ["relu2", CLAMPED], ids=str)
@pytest.mark.parametrize("name", ["dense", "int4"])
def test_a_compiled_layer(name, activation, device):
    x, weight, *rest = operands((3,), 48, 64, activation, device=device, dtype=torch.float16)
    ours = weight if name == "dense" else hotgemm.quantize(weight, name)
    exact = layer(*(each.double() for each in (x, weight if name == "dense" else ours.dequantize(), *rest)), activation)
    torch.compiler.reset()
    for function in (fused, torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")):
        assert error(function(x, ours, *rest, activation), exact) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("activation", ["silu", "swiglu"])
@pytest.mark.parametrize("m", [1, 20, 130])
def test_silu_keeps_an_infinity(m, activation, device):
    x, weight = (torch.ones(rows, 64, device=device, dtype=torch.float16) for rows in (m, 16))
    x[0, 3] = torch.inf
    y = hotgemm.linear(x, weight, activation=activation)
    assert y[0].isposinf().all()
    assert y[1:].isfinite().all()


def test_a_clamped_swiglu_is_a_value():
    assert hotgemm.ClampedSwiGLU(10) == hotgemm.ClampedSwiGLU(limit=10.0, alpha=1.0, offset=0.0)
    assert pickle.loads(pickle.dumps(CLAMPED)) == CLAMPED
    assert b"_activations" not in pickle.dumps(CLAMPED)


@pytest.mark.parametrize("wrong", [{"limit": 0}, {"limit": torch.nan}, {"limit": None}, {"alpha": torch.inf}], ids=str)
def test_a_wrong_clamp_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(wrong))} must be"):
        hotgemm.ClampedSwiGLU(**{"limit": 7} | wrong)


def test_a_whole_layer_is_one_operator(kernels):
    tensors = operands((4,), 48, 64, "swiglu", device=kernels, dtype=torch.float16)
    with Operators() as called:
        fused(*tensors, "swiglu")
    assert called.names == ["hotgemm::linear"]


def test_the_residual_may_be_out(device):
    x, weight, stream = whole(2, 3, 32, device=device), whole(16, 32, device=device), whole(2, 3, 16, device=device)
    expected = reference(x, weight) + stream
    hotgemm.linear(x, weight, residual=stream, out=stream)
    assert_same(stream, expected)


RESIDUALS = {
    "one row": ((16,), lambda r: r),
    "one column": ((2, 3, 4, 1), lambda r: r),
    "one for each position": ((4, 16), lambda r: r),
    "transposed": ((2, 3, 16, 4), lambda r: r.mT),
    "no two dimensions merge": ((3, 4, 5, 16), lambda r: r[:2, :3, :4]),
}


@pytest.mark.parametrize("layout", RESIDUALS)
def test_any_view_as_the_residual(layout, device):
    shape, view = RESIDUALS[layout]
    x, weight, residual = whole(2, 3, 4, 32, device=device), whole(16, 32, device=device), whole(*shape, device=device)
    assert_same(hotgemm.linear(x, weight, residual=view(residual)), reference(x, weight) + view(residual))


@pytest.mark.parametrize("residual_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
def test_the_residual_and_the_result_may_each_be_float32(residual_dtype, out_dtype, device):
    x, weight = whole(3, 32, device=device), whole(16, 32, device=device)
    residual = whole(3, 16, device=device, dtype=residual_dtype)
    y = hotgemm.linear(x, weight, residual=residual, out_dtype=out_dtype)
    assert_same(y, reference(x, weight, residual, out_dtype))
