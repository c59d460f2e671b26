import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support import Operators, assert_same, error, whole

import hotgemm
from hotgemm import _options

SIZES = st.one_of(st.sampled_from([1, 8, 16, 64, 72]), st.integers(0, 40))


@st.composite
def views(draw, shape, *, may_repeat, **where):
    """A tensor of `shape` with its dimensions stored in any order, padded, strided or repeated."""
    if draw(st.booleans()):
        return whole(*shape, **where)
    order = draw(st.permutations(range(len(shape))))
    cuts = [(0, 1, 0), (0, 1, 0), (0, 1, 3), (1, 1, 0), (0, 2, 0)] + [(0, 0, 0)] * may_repeat  # start, step, padding
    strides, offset, span = [0] * len(shape), 0, 1
    for dim in order:
        start, step, padding = draw(st.sampled_from(cuts))
        strides[dim], offset = step * span, offset + start * span
        span *= max(1, start + step * shape[dim] + padding)
    return whole(span, **where).as_strided(shape, strides, offset)


@hypothesis.settings(
    max_examples=300, deadline=None, derandomize=True, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(data=st.data())
def test_agrees_with_torch_matmul(data, kernels):
    where = {"device": kernels, "dtype": data.draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))}
    m, n, k = data.draw(st.tuples(SIZES, SIZES, SIZES))
    left, right = data.draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3)).input_shapes
    a = data.draw(views(data.draw(st.sampled_from([(*left, m, k)] * 4 + [(k,)])), may_repeat=True, **where))
    b = data.draw(views(data.draw(st.sampled_from([(*right, k, n)] * 4 + [(k,)])), may_repeat=True, **where))
    exact = torch.matmul(a.double(), b.double())
    if data.draw(st.booleans()):
        assert_same(hotgemm.matmul(a, b), exact.to(a.dtype))
    else:
        out = data.draw(views(exact.shape, may_repeat=False, **where))
        expected = (2 * exact - out).to(a.dtype)
        assert_same(hotgemm.matmul(a, b, out=out, alpha=2, beta=-1), expected)


SHAPES = [
    ((24,), (24,)),
    ((24,), (24, 9)),
    ((9, 24), (24,)),
    ((9, 24), (24, 1)),
    ((24,), (3, 24, 9)),
    ((3, 9, 24), (24,)),
    ((3, 5, 24), (24, 9)),
    ((5, 24), (3, 24, 9)),
    ((2, 1, 5, 24), (3, 24, 9)),
    ((2, 3, 1, 24), (3, 24, 9)),
    ((0, 5, 24), (1, 24, 9)),
    ((2, 5, 0), (2, 0, 9)),
]


@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_vectors_batches_and_broadcasting_with_their_gradients(left, right, device):
    ours = [whole(*shape, device=device).requires_grad_() for shape in (left, right)]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    y, expected = hotgemm.matmul(*ours, alpha=0.5), 0.5 * torch.matmul(*exact)
    assert_same(y, expected.half())
    upstream = whole(*y.shape, device=device)
    y.backward(upstream)
    expected.backward(upstream.double())
    for found, wanted in zip(ours, exact, strict=True):
        assert_same(found.grad, wanted.grad.half())


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_large_batches_in_each_layout(layout, gpu, dtype):
    def operand(rows, columns, order):
        if order == "n":
            return whole(3, rows, columns, device=gpu, dtype=dtype)
        return whole(3, columns, rows, device=gpu, dtype=dtype).mT

    for m, n, k in [(8, 1024, 2048), (96, 520, 1024), (640, 776, 328), (333, 515, 259)]:
        a, b = operand(m, k, layout[0]), operand(k, n, layout[1])
        assert_same(hotgemm.matmul(a, b), (a.double() @ b.double()).to(dtype))


def test_beta_accumulates_and_zero_beta_does_not_read_out(device, dtype):
    a, b = whole(6, 32, device=device, dtype=dtype), whole(32, 24, device=device, dtype=dtype)
    out = torch.full((6, 24), torch.nan, device=device)
    hotgemm.matmul(a, b, out=out, alpha=0.25)
    hotgemm.matmul(a, b, out=out, beta=1)
    hotgemm.matmul(a, b, out=out, alpha=-1, beta=2)
    assert_same(out, 1.5 * (a.double() @ b.double()).float())


def test_fp32_follows_the_precision_setting(kernels, precision):
    a, b = torch.randn(40, 96, device=kernels), torch.randn(96, 48, device=kernels)
    for setting, allows_tf32, bound in [("highest", False, 5e-7), ("high", True, 1e-3), ("medium", True, 1e-3)]:
        precision(setting)
        with Operators() as called:
            y = hotgemm.matmul(a, b)
        assert called.flags == [_options.ALLOW_TF32 if allows_tf32 else 0]
        assert error(y, a.double() @ b.double()) < bound


def test_fp32_follows_the_newer_setting_too(kernels, precision):
    a = whole(8, 8, device=kernels, dtype=torch.float32)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with Operators() as called:
        hotgemm.matmul(a, a)
    assert called.flags == [_options.ALLOW_TF32]


def test_integers_go_to_pytorch():
    a = torch.arange(6).view(2, 3)
    assert_same(hotgemm.matmul(a, a.T), a @ a.T)
