"""`linear` and `explain` with a quantized weight."""

import pytest
import torch
import torch.nn.functional as F
from support import Operators, assert_same, error, reference, whole
from torch._subclasses import FakeTensorMode

import hotgemm

# Against the product with the dequantized weight, as docs/quantization.md gives them for bf16.
ERRORS = {"int4": 0.004, "ternary": 0.012, "int8": 0.012, "fp8": 0.035, "fp8_block": 0.035}
ERRORS |= dict.fromkeys(["mxfp4", "nvfp4", "int8_weight_only"], 0.004)
every_format = pytest.mark.parametrize("name", ERRORS)
both_dtypes = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def operands(device, name, m=3, n=40, k=200, dtype=torch.bfloat16):
    weight = hotgemm.quantize(torch.randn(n, k, device=device, dtype=dtype) * k**-0.5, name)
    return torch.randn(m, k, device=device, dtype=dtype), weight, torch.randn(n, device=device, dtype=dtype)


@every_format
@both_dtypes
@pytest.mark.parametrize("m", [1, 70])
def test_products_with_a_bias_on_awkward_sizes(device, name, half, m):
    x, weight, bias = operands(device, name, m, n=130, k=299, dtype=half)
    result = hotgemm.linear(x, weight, bias)
    assert result.dtype is half
    assert error(result, reference(x, weight.dequantize(torch.float64), bias, torch.float64)) < ERRORS[name]


@pytest.mark.parametrize("group_size", [32, 64, 128, None])
@pytest.mark.parametrize("name", ["int4", "int8_weight_only"])
def test_groups_with_an_order_are_exact(device, name, group_size):
    state = hotgemm.quantize(torch.randn(24, 300, device=device), name, group_size=group_size).state_dict()
    scales = 2.0 ** torch.randint_like(state["scales"], -2, 1)
    weight = hotgemm.QuantizedWeight(state | {"scales": scales, "order": torch.randperm(300).int()})
    x = whole(5, 300, device=device)
    assert_same(hotgemm.linear(x, weight), reference(x, weight.dequantize()))


@every_format
def test_norm_activation_and_residual(device, name):
    x, weight, bias = operands(device, name)
    gain, residual = torch.rand_like(x[0]) + 0.5, torch.randn_like(x[:, :20])
    keywords = {"rms_norm": (gain, 0.1), "activation": "swiglu", "residual": residual}
    result = hotgemm.linear(x, weight, bias, out_dtype=torch.float32, **keywords)
    assert result.dtype is torch.float32
    assert error(result, hotgemm.linear(x.double(), weight, bias.double(), **keywords)) < 1.5 * ERRORS[name]


@every_format
def test_a_nan_or_zeros_in_one_token_change_no_other(device, name):
    x, weight, _ = operands(device, name, m=4)
    clean = hotgemm.linear(x, weight)
    x[1, 7], x[2] = torch.nan, 0
    result = hotgemm.linear(x, weight)
    assert result[1].isnan().all()
    assert not result[2].any()
    assert_same(result[[0, 3]], clean[[0, 3]])


@every_format
def test_a_sum_beyond_fp16_before_its_scale_does_not_overflow(device, name):
    weight = hotgemm.quantize(torch.full((8, 512), 2**-10, device=device, dtype=torch.float16), name)
    result = hotgemm.linear(torch.full((1, 512), 2.0**14, device=device, dtype=torch.float16), weight)
    torch.testing.assert_close(result, torch.full_like(result, 2.0**13), rtol=2e-3, atol=0)


def test_leading_dimensions_at_any_strides(kernels):
    _, weight, _ = operands(kernels, "int8", n=16, k=64)
    x = torch.randn(3, 5, 64, device=kernels, dtype=torch.bfloat16)[:, :4]
    residual, frame = torch.randn_like(x[0, :, :16]), x.new_zeros(3, 6, 16)
    expected = hotgemm.linear(x.reshape(12, 64), weight, residual=residual.repeat(3, 1)).view(3, 4, 16)
    out = frame[:, 1:5]
    assert hotgemm.linear(x, weight, residual=residual, out=out) is out
    assert_same(frame, F.pad(expected, (0, 0, 1, 1)))
    assert_same(hotgemm.linear(x[0, 0], weight), hotgemm.linear(x[0, :1], weight)[0])
    assert hotgemm.linear(x[:, :0], weight).shape == (3, 0, 16)


@every_format
def test_a_weight_without_rows(device, name):
    x, weight, bias = operands(device, name, n=0)
    assert hotgemm.linear(x, weight, bias).shape == (3, 0)
    assert weight.dequantize().shape == (0, 200)


def test_an_eager_call_is_one_operator(kernels):
    x, weight, bias = operands(kernels, "int4")
    with Operators() as seen:
        hotgemm.linear(x, weight, bias, constant_weight=True)
    assert (seen.names, seen.flags) == (["hotgemm::quantized_linear"], [hotgemm._options.CONSTANT_WEIGHT])


def test_autocast_casts_x(device):
    x, weight, bias = operands(device, "int4")
    with torch.autocast(device, torch.bfloat16):
        result = hotgemm.linear(x.float(), weight, bias)
    assert_same(result, hotgemm.linear(x, weight, bias))


def test_gradients_reach_x_and_the_bias(device):
    x, weight, bias = operands(device, "int8")
    with torch.inference_mode():  # as a model is often loaded
        weight = hotgemm.quantize(weight.dequantize(), "int8")
    result = hotgemm.linear(x.requires_grad_(), weight, bias.requires_grad_())
    assert_same(result.detach(), hotgemm.linear(x.detach(), weight, bias.detach()))
    gradient = torch.randn_like(result)
    result.backward(gradient)
    assert error(x.grad, gradient.double() @ weight.dequantize(torch.float64)) < 0.004
    assert error(bias.grad, gradient.double().sum(0)) < 0.004


@pytest.mark.parametrize("name", ["int4", "fp8_block"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_compiles_as_one_graph(device, name, needs_gradient):
    def layer(x, weight, bias):
        y = hotgemm.linear(x, weight, bias, activation="relu", constant_weight=True)
        return hotgemm.linear(x, weight, out=torch.empty_like(y), residual=y)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for m, n in [(3, 40), (5, 24)]:
        x, weight, bias = operands(device, name, m, n)
        x.requires_grad_(needs_gradient)
        results = compiled(x, weight, bias), layer(x, weight, bias)
        assert_same(*results)
        if needs_gradient:
            assert_same(*(torch.autograd.grad(result.sum(), x) for result in results))


@every_format
def test_a_cuda_graph_replays_a_chain(gpu, name):
    x, weight, _ = operands(gpu, name, n=512, k=512)

    def chain(**keywords):
        return hotgemm.linear(hotgemm.linear(x, weight, **keywords), weight, **keywords)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(constant_weight=True)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(result, chain())


@every_format
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(("n", "k"), [(32, 2880), (1000, 7392), (2048, 10944)])
def test_the_sizes_of_real_models_at_every_m(gpu, name, portable, n, k):
    x, weight, _ = operands(gpu, name, 600, n, k)
    exact = x.double() @ weight.dequantize(torch.float64).T
    with hotgemm.options(portable=portable):
        for m in (4, 40, 600):
            assert error(hotgemm.linear(x[:m], weight), exact[:m]) < ERRORS[name]


@every_format
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_explain_plans_for_a_card_that_is_not_here(name, where):
    x, weight, bias = operands(where, name)
    assert f"_{name.replace('_', '')}" in hotgemm.explain(x, weight, bias, card="H100")["kernel"]


@every_format
def test_a_fake_weight_has_the_size_of_a_real_one(kernels, name):
    real = operands(kernels, name)[1]
    with FakeTensorMode():
        x, weight, bias = operands(kernels, name)
        assert hotgemm.linear(x, weight, bias).shape == (3, 40)
    assert weight.nbytes == real.nbytes


@pytest.mark.parametrize("bias_dtype", [torch.float16, torch.float32])
def test_an_fp64_x_takes_the_layers_own_bias(device, bias_dtype):
    x, weight, bias = operands(device, "int4")
    x, bias = x.double(), bias.to(bias_dtype)
    torch.testing.assert_close(hotgemm.linear(x, weight, bias), x @ weight.dequantize(torch.float64).T + bias)


def test_explain_says_when_pytorch_computes():
    assert hotgemm.explain(*operands("cpu", "int4"))["kernel"] == "pytorch"


def test_refusals_name_the_argument(kernels):
    x, weight, bias = operands(kernels, "fp8")
    for arguments, cause in [
        ((x.float(), weight), "x must be float16 or bfloat16 for a quantized weight"),
        ((x[:, 1:], weight), r"x must have shape \[..., 200\]"),
        ((x, weight, bias[1:]), r"bias must have shape \[40\]"),
        ((x, weight.to("meta")), "weight must be on .* but is on meta"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            hotgemm.linear(*arguments)
