import pytest
import torch
import torch.nn.functional as F
from support import Operators, assert_same, reference, whole

import hotgemm


def leaves(*shapes, **where):
    ours = [whole(*shape, **where).requires_grad_() for shape in shapes]
    return ours, [tensor.detach().double().requires_grad_() for tensor in ours]


def assert_same_gradients(ours, exact):
    for found, wanted in zip(ours, exact, strict=True):
        assert_same(found.grad, wanted.grad.to(found.dtype))


@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_linear(leading, out_dtype, device, dtype):
    ours, exact = leaves((*leading, 24), (16, 24), (16,), device=device, dtype=dtype)
    y = hotgemm.linear(*ours, out_dtype=out_dtype, constant_weight=True)
    upstream = whole(*y.shape, device=device, dtype=y.dtype)
    y.backward(upstream)
    F.linear(*exact).backward(upstream.double())
    assert_same_gradients(ours, exact)


@pytest.mark.parametrize("trained", range(3))
def test_one_trained_argument(trained, device):
    ours, exact = leaves((5, 24), (16, 24), (16,), device=device)
    hotgemm.linear(*(tensor if i == trained else tensor.detach() for i, tensor in enumerate(ours))).sum().backward()
    F.linear(*exact).sum().backward()
    assert_same_gradients([ours[trained]], [exact[trained]])


def test_backward_runs_on_our_kernels(kernels):
    ours, _ = leaves((5, 24), (16, 24), device=kernels)
    y = hotgemm.linear(*ours)
    with Operators() as called:
        y.backward(torch.ones_like(y))
    assert called.names.count("hotgemm::matmul") == 2
    assert not any(name.endswith("mm") for name in called.names)


def test_a_gradient_of_a_gradient(device):
    ours, exact = leaves((5, 8), (4, 8), device=device, dtype=torch.float32)
    for function, (x, weight) in ((hotgemm.linear, ours), (F.linear, exact)):
        (slope,) = torch.autograd.grad(function(x, weight).square().sum(), x, create_graph=True)
        slope.sum().backward()
    assert_same_gradients(ours, exact)


def test_gradients_flow_through_out_and_beta(device):
    ours, exact = leaves((5, 24), (24, 16), (5, 16), device=device)
    hotgemm.matmul(ours[0], ours[1], out=ours[2].clone(), alpha=2, beta=3).sum().backward()
    torch.addmm(exact[2], exact[0], exact[1], alpha=2, beta=3).sum().backward()
    assert_same_gradients(ours, exact)


def test_autograd_notices_that_out_overwrote_a_saved_tensor(device):
    x, out = whole(8, 8, device=device), whole(8, 8, device=device)
    for write in (hotgemm.linear, hotgemm.matmul):
        loss = (x.clone().requires_grad_() * out).sum()
        write(x, x, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
def test_autocast_lowers_the_product_and_keeps_fp32_gradients(low, device):
    ours, exact = leaves((5, 24), (16, 24), (16,), device=device, dtype=torch.float32)
    with torch.autocast(device, low):
        y = hotgemm.linear(*ours)
        with torch.no_grad():
            assert_same(hotgemm.linear(*ours), y)
            assert_same(hotgemm.matmul(ours[0], ours[1].T), reference(*exact[:2], dtype=low))
    assert_same(y, reference(*exact, dtype=low))
    y.sum().backward()
    F.linear(*exact).sum().backward()
    assert_same_gradients(ours, exact)


def test_autocast_leaves_out_fp64_and_an_fp32_residual_as_they_are(device):
    x = whole(8, 8, device=device, dtype=torch.float32)
    fine = x + 2**-12
    with torch.autocast(device, torch.bfloat16):
        with_out = hotgemm.linear(fine, x, out=torch.empty_like(x))
        with_residual = hotgemm.linear(x, x, residual=fine)
        doubles = hotgemm.linear(fine.double(), x.double())
    assert_same(with_out, reference(fine, x))
    assert_same(with_residual, reference(x, x, fine))
    assert_same(doubles, reference(fine, x, dtype=torch.float64))


def test_a_weight_that_autocast_has_just_written_is_not_constant(kernels):
    x = whole(8, 8, device=kernels, dtype=torch.float32)
    with torch.autocast(kernels, torch.float16), Operators() as called:
        hotgemm.linear(x, x, constant_weight=True)
        hotgemm.linear(x, x.half(), constant_weight=True)
    assert called.flags == [0, hotgemm._options.CONSTANT_WEIGHT]
