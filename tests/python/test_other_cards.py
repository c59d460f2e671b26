"""Off Hopper, dense products go to PyTorch wherever it is likely to be faster."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import Operators, assert_same, reference, whole

import hotgemm
from hotgemm import _routing, compat
from hotgemm._ops import capi, cards

N, K, MANY = 64, 96, 40


@pytest.fixture
def b200(kernels, monkeypatch):
    """`kernels`, with calls routed as on a B200."""
    monkeypatch.setattr(_routing, "_has_other_cards", lambda: True)
    explain = capi.explain
    monkeypatch.setattr(capi, "explain", lambda problem, card: explain(problem, card="B200"))
    monkeypatch.setattr(cards, "_ask", functools.cache(cards._ask.__wrapped__))
    return kernels


def is_ours(call):
    with Operators() as operators:
        call()
    return any(name.startswith("hotgemm::") for name in operators.names)


def test_only_a_stream_of_16_bit_weights_stays_with_hotgemm(b200):
    x, weight = whole(MANY, K, device=b200), whole(N, K, device=b200)
    assert is_ours(lambda: hotgemm.linear(x[:16], weight))
    assert is_ours(lambda: hotgemm.matmul(x[:16], weight.T))
    assert not is_ours(lambda: hotgemm.linear(x[:17], weight))
    assert not is_ours(lambda: hotgemm.linear(x.view(8, 5, K), weight))
    assert not is_ours(lambda: hotgemm.linear(x[:1].float(), weight.float()))
    assert not is_ours(lambda: hotgemm.linear(x[:1, 8:], weight[:, 1:-7]))
    assert not is_ours(lambda: hotgemm.matmul(x[:1], weight.T.contiguous()))
    quantized = hotgemm.quantize(weight, "int4")
    assert is_ours(lambda: hotgemm.linear(x, quantized))


@pytest.mark.parametrize("option", [{"portable": True}, {"batch_invariant": True}, {"sm_limit": 4}])
def test_options_that_pytorch_would_not_keep_force_our_kernels(b200, option):
    x, weight = whole(MANY, K, device=b200), whole(N, K, device=b200)
    with hotgemm.options(**option):
        assert is_ours(lambda: hotgemm.linear(x, weight))
        assert hotgemm.explain(x, weight, card="B200")["family"] == "portable"


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("activation", [None, "relu", "swiglu", hotgemm.ClampedSwiGLU(7.0, 1.702, 1.0)], ids=str)
def test_pytorch_computes_the_whole_epilogue(b200, activation, out_dtype):
    x, weight, gain = whole(2, MANY, K, device=b200), whole(N, K, device=b200) / 8, whole(K, device=b200)
    bias = whole(N, device=b200, dtype=torch.float32)
    residual = whole(2, MANY, N if activation in (None, "relu") else N // 2, device=b200)
    call = functools.partial(
        hotgemm.linear, x, weight, bias, rms_norm=(gain, 1e-5), activation=activation, out_dtype=out_dtype
    )
    with hotgemm.options(portable=True):
        expected = call(residual=residual)
    assert not is_ours(call)
    torch.testing.assert_close(call(residual=residual), expected, rtol=4e-3, atol=0.05)
    out = residual.to(out_dtype, copy=True)
    assert call(residual=out, out=out) is out
    torch.testing.assert_close(out, expected, rtol=4e-3, atol=0.05)


def test_out_is_written_in_place_and_never_resized(b200):
    x, weight, bias = whole(MANY, K, device=b200), whole(N, K, device=b200), whole(N, device=b200)
    for given in (None, bias):
        out = x.new_full((MANY, N), torch.nan)
        with Operators() as operators:
            assert hotgemm.linear(x, weight, given, out=out) is out
        assert "aten::copy_" not in operators.names
        assert_same(out, reference(x, weight, given))
    with pytest.raises(RuntimeError, match="out must have shape"):
        hotgemm.linear(x, weight, out=x.new_empty(MANY, N + 1))
    with pytest.raises(RuntimeError, match=r"x must have shape \[\.\.\., 96\]"):
        hotgemm.linear(whole(MANY, 2 * K, device=b200), weight)


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "shapes", [((MANY, K), (K, N)), ((K,), (K, N)), ((3, MANY, K), (K,)), ((2, 1, 5, K), (3, K, N))]
)
def test_matmul_scales_before_it_rounds(b200, shapes, out_dtype):
    a, b = (whole(*shape, device=b200) * 128 for shape in shapes)
    exact = a.double() @ b.double() / 2**14
    assert_same(hotgemm.matmul(a, b, alpha=2**-14, out_dtype=out_dtype), exact.to(out_dtype))
    out = torch.ones_like(exact, dtype=out_dtype)
    assert not is_ours(lambda: hotgemm.matmul(a, b, out=out, alpha=2**-14, beta=3))
    assert_same(out, (exact + 3).to(out_dtype))


def test_compat_follows(b200):
    a, b = whole(MANY, K, device=b200), whole(N, K, device=b200)
    c = a.new_empty(MANY, N)
    assert not is_ours(lambda: compat.run(a, b))
    assert not is_ours(lambda: compat.gemm_lowbit(a, b.T, c, w_scale=2))
    assert_same(c, reference(a, b) / 2)
    assert not is_ours(lambda: compat.gemm_lowbit(a.char(), b.char().T, c))
    assert_same(c, reference(a, b))


def test_gradients_go_to_pytorch_too(b200):
    x, weight = (whole(rows, K, device=b200).requires_grad_() for rows in (MANY, N))
    assert not is_ours(lambda: hotgemm.linear(x, weight, activation="relu").sum().backward())
    expected = torch.autograd.grad(F.linear(x, weight).relu().sum(), (x, weight))
    assert_same((x.grad, weight.grad), expected)


def test_compiled_code_chooses_by_static_sizes_and_pins_no_dynamic_one(b200):
    graphs = []

    def backend(graph, _):
        graphs.append("hotgemm.linear" in graph.code)
        return graph

    torch._dynamo.reset()
    weight = torch.nn.Parameter(whole(N, K, device=b200), requires_grad=False)
    compiled = torch.compile(lambda x: hotgemm.linear(x, weight, activation="relu"), backend=backend, fullgraph=True)
    for m in (4, MANY, 8, 50):
        x = whole(m, K, device=b200)
        assert_same(compiled(x), reference(x, weight).relu())
    assert graphs == [True, False]
    torch._dynamo.reset()


def test_explain_says_who_computes(monkeypatch):
    x, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (128, 4096))
    plan = hotgemm.explain(x, weight, card="B200")
    assert (plan["kernel"], plan["family"]) == ("pytorch", "pytorch")
    assert plan["prefer_cublas"] in plan["why"]
    assert hotgemm.explain(x[:8], weight, card="B200")["family"] == "direct"
    assert hotgemm.explain(x, weight, card="H100")["prefer_cublas"] is None

    problem = capi.problem(x, weight)
    monkeypatch.setenv("HOTGEMM_UNPROVEN_KERNELS", "1")
    assert capi.explain(problem, card="B200")["family"] == "tcgen05"
    assert capi.explain(problem, card="RTX 5090")["family"] == "portable"
    monkeypatch.setenv("HOTGEMM_UNPROVEN_KERNELS", "maybe")
    with pytest.raises(ValueError, match="HOTGEMM_UNPROVEN_KERNELS must be 1 or 0"):
        capi.explain(problem, card="B200")
