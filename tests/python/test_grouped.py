import pytest
import torch
import torch.nn.functional as F
from support import assert_same, error, whole

import hotgemm


def exact(x, weight, sizes, bias=None, activation=lambda y: y):
    used, bias = sum(sizes), torch.zeros(weight.shape[:2], device=x.device) if bias is None else bias
    groups = zip(x[:used].double().split(sizes), weight.double(), bias, strict=True)
    return F.pad(activation(torch.cat([rows @ w.T + b for rows, w, b in groups])), (0, 0, 0, len(x) - used))


def operands(m, groups, device, dtype=torch.float16):
    return [whole(*shape, device=device, dtype=dtype) for shape in [(m, 72), (groups, 24, 72), (groups, 24)]]


@pytest.mark.parametrize("sizes", [[3, 0, 70, 9, 0], [0, 0], [1] * 9, [0, 5]], ids=str)
@pytest.mark.parametrize("spare", [0, 3])
def test_rows_past_the_last_offset_are_zero(spare, sizes, device, dtype):
    x, weight, bias = operands(sum(sizes) + spare, len(sizes), device, dtype)
    offsets = torch.tensor(sizes, device=device).cumsum(0)
    x[sum(sizes) :] = torch.nan
    assert_same(hotgemm.grouped_linear(x, weight, offsets.int(), bias), exact(x, weight, sizes, bias).to(dtype))


@pytest.mark.parametrize(
    ("offsets", "sizes"),
    [([-4, 6, 2], [0, 6, 0]), ([7, 3, 9], [7, 0, 2]), ([2, 2**40, 5], [2, 8, 0]), ([-(2**63), 2**32, 0], [0, 10, 0])],
    ids=str,
)
def test_wrong_offsets_stay_within_the_rows(offsets, sizes, device):
    x, weight, _ = operands(10, 3, device)
    assert_same(hotgemm.grouped_linear(x, weight, torch.tensor(offsets, device=device)), exact(x, weight, sizes).half())


def test_a_gate_strides_and_out(device):
    x, weight, bias = operands(10, 3, device)
    offsets, out = torch.tensor([4, 0, 5, 0, 9], device=device)[::2], torch.ones(12, 10, device=device).T
    views = x.T.contiguous().T, weight.mT.contiguous().mT, offsets, bias.float().T.contiguous().T
    assert hotgemm.grouped_linear(*views, activation="relu2_glu", out=out) is out
    assert_same(out, exact(x, weight, [4, 1, 4], bias, lambda y: y[:, :12].relu() ** 2 * y[:, 12:]).float())


def test_a_quantized_stack(device):
    x, weight, bias = operands(10, 3, device)
    weight, offsets = hotgemm.quantize(weight, "int4", group_size=32), torch.tensor([4, 5, 9], device=device)
    expected = exact(x, weight.dequantize(torch.float64), [4, 1, 4], bias)
    assert error(hotgemm.grouped_linear(x, weight, offsets, bias), expected) < 1e-3


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients(compiled, device):
    ours = [(each / 4).requires_grad_() for each in operands(12, 3, device)]
    theirs = [each.detach().double().requires_grad_() for each in ours]
    torch.compiler.reset()
    function = hotgemm.grouped_linear
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    y = function(*ours[:2], torch.tensor([4, 4, 9], device=device), ours[2], activation="silu")
    upstream = torch.randn_like(y)
    y.backward(upstream)
    exact(*theirs[:2], [4, 0, 5], theirs[2], F.silu).backward(upstream.double())
    assert max(error(found.grad, wanted.grad) for found, wanted in zip(ours, theirs, strict=True)) < 2e-3


WRONG = {
    "x's rank": ("x", lambda x: x[None], r"x must have shape \[M, 72\].*\[1, 10, 72\]"),
    "weight is a matrix": ("weight", lambda w: w[0], r"weight must have shape \[E, N, K\].*\[24, 72\]"),
    "too many groups": ("weight", lambda w: w[0].expand(1025, -1, -1), "between 1 and 1024 experts.*1025"),
    "offsets is a list": ("offsets", lambda offsets: offsets.tolist(), "offsets must be a tensor.*list"),
    "offsets' dtype": ("offsets", lambda offsets: offsets.float(), "offsets must be int32 or int64.*float32"),
    "a leading zero": ("offsets", lambda offsets: F.pad(offsets, (1, 0)), r"offsets must have shape \[3\].*\[4\]"),
    "bias": ("bias", lambda bias: bias.T, r"bias must have shape \[3, 24\].*\[24, 3\]"),
    "out": ("out", lambda out: out.T, r"out must have shape \[10, 24\].*\[24, 10\]"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_call_is_refused(case, device):
    name, change, message = WRONG[case]
    x, weight, bias = operands(10, 3, device)
    offsets, out = torch.tensor([4, 5, 9], device=device), x.new_zeros(10, 24)
    good = {"x": x, "weight": weight, "offsets": offsets, "bias": bias, "out": out}
    with pytest.raises((RuntimeError, TypeError), match=message):
        hotgemm.grouped_linear(**good | {name: change(good[name])})
    assert not out.any()
