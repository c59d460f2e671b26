"""The products under torch.func, a FLOP counter and nested tensors, each against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F
from expert_layer import exact, operands
from support import Operators, assert_same, error, whole
from torch import func
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import hotgemm

pytestmark = pytest.mark.filterwarnings(
    "error:There is a performance drop", "ignore:.*torch.jit.script", "ignore:The PyTorch API of nested"
)


def products(kind, device):
    """Ours and PyTorch's, as functions of an x of 16 columns."""
    weight, bias = whole(8, 16, device=device) / 4, whole(8, device=device)
    if kind == "matmul":
        return lambda x: hotgemm.matmul(x, weight.T), lambda x: x @ weight.T
    ours = hotgemm.quantize(weight, "int4") if kind == "quantized" else weight
    theirs = ours.dequantize() if kind == "quantized" else weight
    return lambda x: hotgemm.linear(x, ours, bias), lambda x: F.linear(x, theirs, bias)


def loss(function):
    return lambda x: function(x).float().square().sum()


def backward_through_vmap(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(loss(torch.vmap(function))(x), x)[0]


def dual(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


TRANSFORMS = {
    "grad": lambda f, x: func.grad(loss(f))(x),
    "vmap": lambda f, x: torch.vmap(f, in_dims=1)(x.T),
    "vmap of grad": lambda f, x: torch.vmap(func.grad(loss(f)))(x),
    "grad of vmap": lambda f, x: func.grad(loss(torch.vmap(f)))(x),
    "backward through vmap": backward_through_vmap,
    "grad of grad": lambda f, x: func.grad(lambda x: func.grad(lambda y: (f(x * 2) * y[:, :8]).sum())(x).sum())(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.flip(0),))[1],
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(loss(f))(x[0]),
    "jacfwd twice": lambda f, x: func.jacfwd(func.jacfwd(loss(f)))(x[0]),
    "dual": dual,
}
every_kind = pytest.mark.parametrize("kind", ["dense", "quantized", "matmul"])


@every_kind
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(transform, kind, kernels):
    x = whole(3, 16, device=kernels) / 4
    ours, theirs = products(kind, kernels)
    assert error(transform(ours, x), transform(theirs, x).double()) < 0.005


def test_per_sample_gradients_of_a_weight(device):
    x, weight = whole(3, 24, device=device), whole(16, 24, device=device)
    gradient = func.grad(lambda weight, row: hotgemm.linear(row, weight).sum())
    assert_same(torch.vmap(gradient, in_dims=(None, 0))(weight, x), x[:, None].expand(3, 16, 24))
    total = func.grad(lambda weight: torch.vmap(lambda row: hotgemm.linear(row, weight))(x).sum())(weight)
    assert_same(total, x.sum(0).expand(16, 24))


@torch.no_grad()
@pytest.mark.parametrize(
    "mapped", [(0, None, None, None), (0, None, None, 0), (None, 0, None, None), (None, None, None, 0), (0, 0, 0, 0)]
)
def test_vmap_over_each_argument_of_linear(mapped, kernels):
    def ours(x, weight, bias, residual):
        return hotgemm.linear(x, weight, bias, residual=residual)

    shapes = zip([(2, 16), (8, 16), (8,), (8,)], mapped, strict=True)
    arguments = [whole(*([] if dimension is None else [3]), *shape, device=kernels) for shape, dimension in shapes]
    theirs = torch.vmap(lambda x, weight, bias, residual: x @ weight.T + bias + residual, mapped)
    assert_same(torch.vmap(ours, mapped)(*arguments), theirs(*arguments))


@torch.no_grad()
def test_vmap_over_no_samples(kernels):
    x, weight, none = whole(2, 16, device=kernels), whole(8, 16, device=kernels), whole(0, 8, device=kernels)
    assert torch.vmap(lambda bias: hotgemm.linear(x, weight, bias))(none).shape == (0, 2, 8)
    routed = torch.vmap(lambda bias: hotgemm.route(x[:, :8], 3, bias=bias))(none)
    assert [each.shape for each in routed] == [(0, 2, 3)] * 2


@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("shapes", [((8,), (8,)), ((8,), (2, 8, 4)), ((2, 5, 8), (8,)), ((5, 8), (2, 8, 4))], ids=str)
def test_vmap_of_matmul_is_one_product(shapes, mapped, kernels):
    pairs = zip(shapes, mapped, strict=True)
    a, b = (whole(*([] if dimension is None else [3]), *shape, device=kernels) for shape, dimension in pairs)
    with Operators() as called:
        found = torch.vmap(hotgemm.matmul, mapped)(a, b)
    assert_same(found, torch.vmap(torch.matmul, mapped)(a, b))
    assert called.names.count("hotgemm::matmul") == 1


@torch.no_grad()
@pytest.mark.parametrize(
    ("names", "calls"), [("x ids weights", 1), ("x", 1), ("ids residual", 1), ("down", 3), ("x gate_up", 3)]
)
def test_vmap_over_the_arguments_of_experts(names, calls, kernels):
    samples = [operands((2,), device=kernels) for _ in range(3)]
    samples = [each | {"residual": each["x"][0], "activation": hotgemm.ClampedSwiGLU(2)} for each in samples]
    samples = [samples[0] | {name: each[name] for name in names.split()} for each in samples]
    mapped = {name: torch.stack([each[name] for each in samples]) for name in names.split()}
    with Operators() as called:
        found = torch.vmap(lambda own: hotgemm.experts(**samples[0] | own))(mapped)
    assert error(found, torch.stack([exact(**each) for each in samples])) < 2e-3
    assert called.names.count("hotgemm::experts") == calls


@torch.no_grad()
def test_vmap_of_route_and_grouped_linear(kernels):
    x, weight, offsets = whole(3, 4, 8, device=kernels), whole(2, 5, 8, device=kernels), torch.tensor([1, 4])
    for function in [
        lambda x: hotgemm.route(x, 2),
        lambda x: hotgemm.route(x, 2, bias=x[0]),
        lambda x: (hotgemm.grouped_linear(x, weight, offsets.to(kernels)),),
    ]:
        assert_same(torch.vmap(function)(x), [torch.stack(each) for each in zip(*map(function, x), strict=True)])


def flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@every_kind
def test_flops_forward_and_backward(kind, kernels):
    x = whole(2, 3, 16, device=kernels).requires_grad_()
    ours, theirs = products(kind, kernels)
    assert flops(lambda: ours(x).sum().backward()) == flops(lambda: theirs(x).sum().backward()) > 0


def test_flops_with_out_and_a_gate(kernels):
    x, weight, out = whole(3, 16, device=kernels), whole(8, 16, device=kernels), whole(3, 8, device=kernels)
    quantized = hotgemm.quantize(weight, "int8")
    assert flops(lambda: hotgemm.linear(x, weight, activation="swiglu")) == 2 * 3 * 16 * 8
    assert flops(lambda: hotgemm.linear(x, weight, out=out)) == 2 * 3 * 16 * 8
    assert flops(lambda: hotgemm.linear(x, quantized, out=out)) == 2 * 3 * 16 * 8
    assert flops(lambda: hotgemm.matmul(x, weight.T, out=out)) == 2 * 3 * 16 * 8


every_layout = pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=["jagged", "strided"])


@every_kind
@every_layout
def test_nested_tensors_and_their_gradients(layout, kind, kernels):
    parts = [whole(rows, 16, device=kernels).requires_grad_() for rows in (2, 5)]
    ours, theirs = products(kind, kernels)
    y = ours(torch.nested.as_nested_tensor(parts, layout=layout))
    assert y.layout is layout
    found, expected = torch.cat(y.unbind()), theirs(torch.cat(parts))
    assert error(found, expected.double()) < 0.005
    gradients = (torch.cat(torch.autograd.grad(each.sum(), parts)) for each in (found, expected))
    assert error(next(gradients), next(gradients).double()) < 0.005


@every_layout
def test_a_nested_residual(layout, device):
    parts, weight = [whole(rows, 16, device=device) for rows in (2, 5)], whole(16, 16, device=device)
    x = torch.nested.nested_tensor(parts, layout=layout)
    y = hotgemm.linear(x, weight, activation="relu", residual=x) + x
    assert_same(list(y.unbind()), [F.linear(part, weight).relu() + 2 * part for part in parts])
    with pytest.raises(RuntimeError, match="residual must be nested like x"):
        hotgemm.linear(x, weight, residual=torch.cat(parts))
    with pytest.raises(RuntimeError, match="out must be None"):
        hotgemm.linear(x, weight, out=x)
