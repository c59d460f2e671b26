"""A wrong call names the argument, what was expected and what came, and changes nothing."""

import pytest
import torch
from support import assert_same, reference, whole

import hotgemm

# Each case changes the arguments of a good call: x [4, 32], weight [16, 32] and out [4, 16], in fp16.
WRONG_LINEAR = {
    "K": (lambda x, weight, out: {"weight": weight[:, :24]}, r"x must have shape \[\.\.\., 24\].*\[4, 32\]"),
    "x is a list": (lambda x, weight, out: {"x": x.tolist()}, "x must be a tensor.*list"),
    "weight is None": (lambda x, weight, out: {"weight": None}, "weight must be a tensor.*None"),
    "weight's dtype": (lambda x, weight, out: {"weight": weight.float()}, "weight must be.*float16.*float32"),
    "bias's shape": (lambda x, weight, out: {"bias": x[0]}, r"bias must have shape \[16\].*\[32\]"),
    "bias is a number": (lambda x, weight, out: {"bias": 1.5}, "bias.*float"),
    "out's shape": (lambda x, weight, out: {"out": out[:3]}, r"out must have shape \[4, 16\].*\[3, 16\]"),
    "out's dtype": (lambda x, weight, out: {"out": out.bfloat16()}, "out must be.*float16.*bfloat16"),
    "out_dtype": (lambda x, weight, out: {"out": None, "out_dtype": torch.int8}, "out_dtype must be.*float32.*int8"),
    "out against out_dtype": (lambda x, weight, out: {"out_dtype": torch.float32}, "out must be.*float32.*float16"),
    "activation": (lambda x, weight, out: {"activation": "swish"}, "activation must be.*silu.*'swish'"),
    "odd gate": (lambda x, weight, out: {"weight": weight[:15], "activation": "geglu"}, "even number of rows.*15"),
    "rms_norm without eps": (lambda x, weight, out: {"rms_norm": x[0]}, r"rms_norm must be \(gain, eps\).*Tensor"),
    "gain's shape": (lambda x, weight, out: {"rms_norm": (x[0, :9], 0.1)}, r"gain must have shape \[32\].*\[9\]"),
    "residual's shape": (lambda x, weight, out: {"residual": x}, r"residual must have shape \[4, 16\].*\[4, 32\]"),
    "x is a scalar": (lambda x, weight, out: {"x": x[0, 0]}, r"x must have shape \[\.\.\., 32\].*\[\]"),
    "weight's rank": (
        lambda x, weight, out: {"weight": weight[None]},
        r"weight must have shape \[N, K\].*\[1, 16, 32\]",
    ),
    "bias's dtype": (
        lambda x, weight, out: {"bias": out[0].double()},
        r"bias must be (torch\.)?float16.*float32.*float64",
    ),
}
WRONG_FOR_KERNELS = {
    "out overlaps x": (lambda x, weight, out: {"out": x[:, :16]}, "overlap"),
    "out overlaps the weight": (lambda x, weight, out: {"out": weight[:4, 8:24]}, "overlap"),
    "out overlaps itself": (lambda x, weight, out: {"out": out[0].expand(4, 16)}, "overlap"),
}


def check_refused(change, message, device):
    good = {
        "x": whole(4, 32, device=device),
        "weight": whole(16, 32, device=device),
        "out": whole(4, 16, device=device),
    }
    before = {name: tensor.clone() for name, tensor in good.items()}
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        hotgemm.linear(**good | change(**good))
    assert_same(good, before)
    assert_same(hotgemm.linear(**good), reference(good["x"], good["weight"]))


@pytest.mark.parametrize("case", WRONG_LINEAR)
def test_linear(case, device):
    check_refused(*WRONG_LINEAR[case], device)


@pytest.mark.parametrize("case", WRONG_FOR_KERNELS)
def test_linear_on_our_kernels(case, kernels):
    check_refused(*WRONG_FOR_KERNELS[case], kernels)


@pytest.mark.parametrize("name", ["x", "weight", "out", "bias", "residual"])
def test_one_argument_left_on_the_cpu(name, gpu):
    def change(x, weight, out):
        return {name: {"x": x, "weight": weight, "out": out, "bias": out[0], "residual": out}[name].cpu()}

    check_refused(change, f"(?=.*{name})(?=.*cpu)(?=.*cuda)", gpu)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, meta: hotgemm.linear(x, meta),
        lambda x, meta: hotgemm.linear(x, x, meta[0], out=x.clone()),
        lambda x, meta: hotgemm.matmul(x, meta),
        lambda x, meta: hotgemm.experts(x, x[None], x[None], meta.int(), x, activation=None),
        lambda x, meta: hotgemm.grouped_linear(x, meta[None], x[0, :1].int()),
        lambda x, meta: hotgemm.route(x, 2, bias=meta[0]),
    ],
    ids=["weight", "bias", "matmul", "experts", "grouped_linear", "route"],
)
def test_one_argument_left_on_meta(call, kernels):
    x = whole(8, 8, device=kernels)
    with pytest.raises(RuntimeError, match=f"must be on {x.device} like .*, but is on meta"):
        call(x, x.to("meta"))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("bias", lambda x: hotgemm.linear(x, x, 1.5)),
        ("out", lambda x: hotgemm.matmul(x, x, out=1.5)),
        ("residual", lambda x: hotgemm.experts(x, x[None], x[None], x.int(), x, activation=None, residual=1.5)),
        ("bias", lambda x: hotgemm.grouped_linear(x, x[None], x[0, :1].int(), 1.5)),
        ("bias", lambda x: hotgemm.route(x, 2, bias=1.5)),
    ],
    ids=["linear", "matmul", "experts", "grouped_linear", "route"],
)
def test_a_number_in_place_of_a_tensor(name, call, device):
    with pytest.raises(TypeError, match=f"{name} must be a tensor.*float"):
        call(whole(8, 8, device=device))


def test_grouped_linear_takes_no_nested_x(device):
    x = whole(8, 8, device=device)
    with pytest.raises(RuntimeError, match="x must not be nested"):
        hotgemm.grouped_linear(torch.nested.nested_tensor([x, x], layout=torch.jagged), x[None], x[0, :1].int())


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ((4, 8), (9, 4), r"as many columns.*\[4, 8\].*\[9, 4\]"),
        ((), (8,), r"at least one dimension.*\[\].*\[8\]"),
    ],
)
def test_matmul_shapes(left, right, message, device):
    with pytest.raises(RuntimeError, match=message):
        hotgemm.matmul(whole(*left, device=device), whole(*right, device=device))


def test_matmul_batches(kernels):
    with pytest.raises(RuntimeError, match=r"broadcast.*\[2, 4, 8\].*\[3, 8, 4\]"):
        hotgemm.matmul(whole(2, 4, 8, device=kernels), whole(3, 8, 4, device=kernels))


def test_matmul_arguments(device):
    a = whole(8, 8, device=device)
    with pytest.raises(ValueError, match=r"beta.*no out"):
        hotgemm.matmul(a, a, beta=1)
    with pytest.raises(RuntimeError, match=r"b must be.*float16.*bfloat16"):
        hotgemm.matmul(a, a.bfloat16())
    with pytest.raises(RuntimeError, match=r"out must have shape \[8, 8\].*\[2, 8, 8\]"):
        hotgemm.matmul(a, a, out=whole(2, 8, 8, device=device), beta=1)
    with pytest.raises(TypeError, match=r"tensors.*int"):
        hotgemm.matmul(a, 2)


@pytest.mark.parametrize(
    "product",
    [
        lambda x: hotgemm.linear(x, x),
        lambda x: hotgemm.linear(x.detach().requires_grad_(), x),
        lambda x: hotgemm.linear(x.expand(2**20, -1, -1), hotgemm.quantize(x[:16], "int4")),
        lambda x: hotgemm.matmul(x, x.T),
    ],
    ids=["linear", "with a gradient", "quantized", "matmul"],
)
def test_a_result_too_large_for_memory(product, kernels):
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        product(whole(1, 8, device=kernels).expand(2**28, 8))
