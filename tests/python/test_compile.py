import pytest
import torch
from expert_layer import operands
from support import assert_same, reference, whole

import hotgemm
from hotgemm import _options

OPERATORS = torch.ops.hotgemm


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def compiled(function, **settings):
    return torch.compile(function, fullgraph=True, **({"backend": "aot_eager"} | settings))


def compiled_recording_flags(function):
    """Compiles `function`, and lists the flags of each of its products every time that it runs."""
    flags = []

    def backend(graph, inputs):
        products = (OPERATORS.linear.default, OPERATORS.matmul.default)
        traced = [node.args[2] for node in graph.graph.nodes if node.target in products]
        return lambda *arguments: (flags.extend(traced), graph(*arguments))[1]

    return compiled(function, backend=backend), flags


def test_a_new_number_of_rows_needs_no_new_graph(device):
    up, down, gain = whole(32, 24, device=device), whole(16, 24, device=device), whole(24, device=device)

    def block(x):
        hidden = hotgemm.linear(x, up, rms_norm=(gain, 1e-5), activation="swiglu", constant_weight=True)
        return hotgemm.linear(hidden, down.T, gain, residual=x), hotgemm.matmul(hidden, down, alpha=0.5)

    fast = compiled(block, dynamic=True)
    fast(whole(50, 24, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 24, 300):
            x = whole(m, 24, device=device)
            assert_same(fast(x), block(x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_out_is_written(backend, kernels):
    def write(x, weight, out, total):
        hotgemm.linear(x, weight, out=out)
        hotgemm.matmul(x, weight.T, out=total, beta=1.0)
        return hotgemm.linear(out, weight.T, out_dtype=torch.float32)

    x, weight, total = whole(5, 24, device=kernels), whole(16, 24, device=kernels), whole(5, 16, device=kernels)
    out, product, before = torch.empty_like(total), reference(x, weight), total.clone()
    returned = compiled(write, backend=backend)(x, weight, out, total)
    assert_same((out, total, returned), (product, before + product, reference(product, weight.T, dtype=torch.float32)))


def test_experts_write_a_residual_stream_in_place(kernels):
    x, *layer = operands((4,), device=kernels).values()

    def update(stream):
        hotgemm.experts(x, *layer, residual=stream, out=stream)
        return stream * 2

    stream, expected = x.float(), x.float()
    assert_same(compiled(update)(stream), update(expected))
    assert_same(stream, expected)


def test_gradients_under_autocast(device):
    def loss(x, weight, bias):
        with torch.autocast(device, torch.float16):
            return hotgemm.matmul(hotgemm.linear(x, weight, bias, activation="relu"), weight).float().sum()

    shapes = (2, 3, 8), (16, 8), (16,)
    leaves = [whole(*shape, device=device, dtype=torch.float32).requires_grad_() for shape in shapes]
    assert_same(torch.autograd.grad(compiled(loss)(*leaves), leaves), torch.autograd.grad(loss(*leaves), leaves))


def test_a_wrong_call_keeps_its_message(kernels):
    x = whole(8, 8, device=kernels)
    with pytest.raises(RuntimeError, match="weight must be on"):
        compiled(hotgemm.linear)(x, x.to("meta"))


def test_options_around_a_compiled_function_reach_it(kernels):
    x = whole(8, 8, device=kernels)
    fast, flags = compiled_recording_flags(lambda x: hotgemm.linear(x, x))
    fast(x)
    with hotgemm.options(portable=True):
        fast(x)
    fast(x)
    assert flags == [0, _options.PORTABLE, 0]


def test_options_inside_a_compiled_function_end_with_their_block(kernels):
    def twice(x):
        with hotgemm.options(batch_invariant=True):
            x = hotgemm.linear(x, x)
        return hotgemm.linear(x, x)

    fast, flags = compiled_recording_flags(twice)
    fast(whole(8, 8, device=kernels))
    assert flags == [_options.BATCH_INVARIANT, 0]
    assert _options.flags(torch.float16) == 0


def test_the_fp32_precision_reaches_a_compiled_function(kernels, precision):
    fast, flags = compiled_recording_flags(lambda x: hotgemm.matmul(x, x))
    for setting in ("highest", "high", "highest"):
        precision(setting)
        fast(whole(8, 8, device=kernels, dtype=torch.float32))
    assert flags == [0, _options.ALLOW_TF32, 0]


def test_schemas_and_fake_kernels_match_the_real_ones(kernels):
    x, weight, out = whole(2, 3, 8, device=kernels), whole(16, 8, device=kernels), whole(2, 3, 16, device=kernels)
    layer = operands((2, 3), device=kernels)
    tokens, gate_up, down, ids, shares = layer.values()
    experts = (tokens, gate_up, None, down, None, ids, shares, 0, 5, None, None, None, None, 0.0, None)
    groups = (tokens[0], gate_up, None, ids.flatten()[:5], _options.FLOAT_RESULT, None, 5)
    for operator, arguments in [
        (OPERATORS.experts, experts),
        (OPERATORS.experts_out, (torch.empty_like(tokens), *experts)),
        (OPERATORS.grouped_linear, groups),
        (OPERATORS.grouped_linear_out, (tokens.new_empty(3, 40), *groups)),
        (OPERATORS.route, (x, 2, 0, 0, True, None, 1, 1, 1.0)),
        (OPERATORS.linear, (x, weight, _options.FLOAT_RESULT, None, None, 0.0, 5)),
        (OPERATORS.linear_out, (out, x, weight, 0)),
        (OPERATORS.matmul, (weight[0], x.mT, 0, 1.0)),
        (OPERATORS.matmul, (x, weight[0], 0, 1.0)),
        (OPERATORS.matmul, (x[:, None], x.mT, 0, 1.0)),
        (OPERATORS.matmul_out, (out, x, weight.T, 0, 1.0, 1.0)),
    ]:
        torch.library.opcheck(operator.default, arguments, test_utils=("test_schema", "test_faketensor"))
