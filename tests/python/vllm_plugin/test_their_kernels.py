"""vLLM's real kernels give what our operators give, from the same bytes."""

import pytest
import torch
import vllm_platform
from support import Operators, error

import hotgemm
from hotgemm import _activations, _options
from hotgemm._ops import binding

FORMATS = [None, "fp8", "fp8_block", "int8"]


@pytest.fixture
def their_kernels():
    from hotgemm._integrations.vllm import their_kernels

    return their_kernels


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def noise(request, gpu):
    return lambda *shape: torch.randn(shape, dtype=request.param, device=gpu)


def weight_in(name, noise):
    weight = noise / noise.shape[-1] ** 0.5
    return weight if name is None else hotgemm.quantize(weight, name)


def assert_alike(theirs, ours, name):
    assert theirs.dtype == ours.dtype
    assert error(theirs, ours.double()) < (0.01 if name is None else 0.06)


@vllm_platform.needs_all_of_vllm
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("activation", [None, "swiglu", "geglu", "gelu", "relu", "relu2", "relu2_glu"])
def test_linear(their_kernels, noise, name, activation):
    x, weight, code = noise(2, 5, 256), weight_in(name, noise(512, 256)), _activations.encode(activation)[0]
    rest = noise(512), noise(256), 1e-5, code, noise(2, 5, _activations.columns(code, 512)) / 8
    flags = _options.CONSTANT_WEIGHT
    if name is None:
        theirs = their_kernels.linear(x, weight, flags, *rest)
    else:
        theirs = their_kernels.quantized_linear(x, weight._any_tensor(), *weight._for_operators, flags, *rest)
    assert_alike(theirs, binding.linear(None, x, weight, 0, rest), name)


@vllm_platform.needs_all_of_vllm
def test_a_router_with_an_fp32_result(their_kernels, noise):
    x, weight, bias, flags = noise(7, 256), noise(16, 256), noise(16), _options.FLOAT_RESULT
    theirs = their_kernels.linear(x, weight, flags, bias)
    torch.testing.assert_close(theirs, binding.linear(None, x, weight, flags, (bias,)), rtol=0, atol=1e-3)


@vllm_platform.needs_all_of_vllm
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("activation", ["swiglu", "relu2", hotgemm.ClampedSwiGLU(1, 1.702, 1)], ids=str)
@pytest.mark.parametrize("tokens", [2, 100])  # vLLM sorts only the second
def test_experts_with_some_slots_on_other_ranks(their_kernels, noise, name, activation, tokens):
    rows = 256 if activation == "relu2" else 512
    x, gate_up, down = noise(tokens, 128), weight_in(name, noise(32, rows, 128)), weight_in(name, noise(32, 128, 256))
    ids = noise(tokens, 32).topk(4).indices.int()
    ids[::2, 1:3] = ids[-1] = -1
    rest = *_activations.encode(activation), noise(32, rows), noise(32, 128) / 8, noise(128), 1e-5, x / 8
    layer = binding.Layer(x, gate_up, down, ids, noise(tokens, 4).float(), 0, *rest)
    ours = binding.experts(None, layer)
    poisoned = [x.new_full((2**18,), torch.nan) for _ in range(16)]
    del poisoned  # the allocator hands this memory out again, for rows that nothing writes
    theirs = their_kernels.experts(x, *binding.planned_stack(gate_up), *binding.planned_stack(down), *layer[3:])
    assert_alike(theirs, ours, name)


@pytest.mark.parametrize("name", ["fp8", "fp8_block", "int8"])
@pytest.mark.parametrize("shape", [(131, 144), (3, 131, 384)])
def test_vllm_reads_a_packed_weight_where_it_lies(kernels, their_kernels, name, shape):
    weight = hotgemm.quantize(torch.randn(shape, dtype=torch.bfloat16, device=kernels), name)
    plain, packed = weight.state_dict(), weight._any_tensor()
    with Operators() as operators:
        codes, scales, _ = their_kernels.views(packed, len(plain["codes"]) if shape[2:] else 1, *weight._for_operators)
    assert not any("copy" in each or "clone" in each for each in operators.names)
    assert torch.equal(codes.view(torch.uint8).squeeze(0), plain["codes"])
    assert torch.equal(scales.squeeze(0), plain["scales"])
