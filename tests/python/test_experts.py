import pytest
import torch
from expert_layer import exact, extras, operands, quantized
from support import Operators, assert_same, error

import hotgemm
from hotgemm import _options
from hotgemm._quantized.formats import FORMATS

CLAMPED = hotgemm.ClampedSwiGLU(1.5, alpha=1.702, offset=1.0)
TOLERANCE = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2, torch.float32: 1e-5}
CLOSE = TOLERANCE[torch.float16]


@pytest.mark.parametrize("activation", ["swiglu", "relu2", CLAMPED], ids=str)
def test_a_whole_layer(activation, device, dtype):
    layer = operands((2, 3), device=device, dtype=dtype, gated=activation != "relu2")
    layer |= extras(layer) | {"activation": activation}
    y = hotgemm.experts(**layer)
    assert y.dtype == dtype
    assert error(y, exact(**layer)) < TOLERANCE[dtype]


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (1,), (70,)], ids=str)
def test_any_number_of_tokens(leading, device):
    layer = operands(leading, device=device)
    torch.testing.assert_close(hotgemm.experts(**layer).double(), exact(**layer), rtol=0, atol=0.01)


@pytest.mark.parametrize("m", [2, 40])
def test_every_slot_may_name_one_expert(m, device):
    layer = operands((m,), device=device)
    layer |= {"ids": torch.full((m, 3), 4, device=device), "weights": layer["weights"].half()}
    assert error(hotgemm.experts(**layer), exact(**layer)) < CLOSE


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize("wrong", [[-1, 5, -(2**31)], [2**32, 2**32 + 1, -(2**63)]], ids=["int32", "int64"])
def test_an_id_out_of_range_adds_nothing(wrong, m, device):
    layer = operands((m,), device=device)
    layer["down_bias"] = extras(layer)["down_bias"]
    skipped = torch.rand(m, 3, device=device) < 0.5
    skipped[0, 0], skipped[-1] = False, True
    outside = torch.tensor(wrong, device=device, dtype=torch.int32 if max(wrong) < 2**31 else torch.int64)
    layer["ids"] = outside.where(skipped, layer["ids"])
    expected = exact(**layer)
    layer["x"][-1] = layer["weights"][skipped] = torch.nan
    y = hotgemm.experts(**layer)
    assert error(y, expected) < CLOSE
    assert not y[-1].any()


@pytest.mark.parametrize("m", [2, 40])
def test_a_nan_stays_in_its_token_and_its_expert(m, device):
    layer = operands((m,), device=device)
    layer |= extras(layer) | {"ids": layer["ids"].clamp(min=1)}
    before = hotgemm.experts(**layer)
    layer["x"][-1] = torch.nan
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        layer[name][0] = torch.nan
    y = hotgemm.experts(**layer)
    assert_same(y[:-1], before[:-1])
    assert y[-1].isnan().all()


VIEWS = {
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "spaced": lambda tensor: torch.stack([tensor, tensor], dim=-1)[..., 1],
    "unaligned": lambda tensor: torch.nn.functional.pad(tensor, (1, 0))[..., 1:],
    "uneven": lambda tensor: torch.cat([tensor, tensor], dim=1)[:, : tensor.shape[1]],
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view, device):
    layer = operands((2, 3), device=device)
    layer |= extras(layer)
    viewed = {name: VIEWS[view](each) if torch.is_tensor(each) else each for name, each in layer.items()}
    out = VIEWS[view](torch.full_like(layer["x"], torch.nan))
    assert hotgemm.experts(**viewed, out=out) is out
    assert error(out, exact(**layer)) < CLOSE


@pytest.mark.parametrize("m", [1, 6, 200])
@pytest.mark.parametrize("stored", ["dense", "transposed", "unaligned", "int4", "fp8", "nvfp4"])
def test_gate_and_up_may_be_interleaved(stored, m, device):
    layer = operands((m,), device=device, intermediate=68)
    layer |= extras(layer) | {"activation": CLAMPED}
    rows = torch.arange(136, device=device).view(2, -1).T.flatten()
    changed = {name: layer[name][:, rows] for name in ("gate_up", "gate_up_bias")}
    if stored in FORMATS:  # each row is quantized by itself
        for each in (layer, changed):
            each["gate_up"] = hotgemm.quantize(each["gate_up"], stored)
    elif stored in VIEWS:
        changed["gate_up"] = VIEWS[stored](changed["gate_up"])
    y = hotgemm.experts(**layer | changed, interleaved=True)
    assert error(y, exact(**layer)) < (0.05 if stored == "fp8" else CLOSE)


@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_a_lone_token_is_normed_inside_the_first_product(name, device):
    layer = operands((1,), device=device, hidden=512, intermediate=64)
    layer |= extras(layer) | quantized(layer, name)
    assert "fused_prologue=1" in hotgemm.explain_experts(**layer, card="H100")["gate_up"]["plan"]
    assert error(hotgemm.experts(**layer), exact(**layer)) < CLOSE


def test_interleaved_needs_a_gate(device):
    with pytest.raises(ValueError, match="interleaved needs a gated activation"):
        hotgemm.experts(**operands((2,), device=device, gated=False), activation="relu2", interleaved=True)


@pytest.mark.parametrize("stream_dtype", [torch.float16, torch.float32])
def test_the_residual_may_be_out(stream_dtype, device):
    layer = operands((4,), device=device)
    stream = torch.randn(4, 48, device=device, dtype=stream_dtype)
    expected = exact(**layer, residual=stream)
    hotgemm.experts(**layer, residual=stream, out=stream)
    assert error(stream, expected) < CLOSE


def test_addends_broadcast(device):
    layer = operands((2, 3), device=device)
    row = torch.randn(48, device=device)
    found = hotgemm.experts(**layer, down_bias=row, residual=row)
    assert error(found, exact(**layer, down_bias=row.expand(5, 48), residual=row)) < CLOSE


def test_autocast(device):
    layer = operands((4,), device=device, dtype=torch.float32)
    with torch.autocast(device, torch.float16):
        plain, added = hotgemm.experts(**layer), hotgemm.experts(**layer, residual=layer["x"])
    assert (plain.dtype, added.dtype) == (torch.float16, torch.float32)
    assert error(plain, exact(**layer)) < 2 * CLOSE
    assert error(added, exact(**layer, residual=layer["x"])) < 2 * CLOSE


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("name", ["dense", "int4"])
def test_a_layer_is_one_operator(name, m, kernels):
    layer = operands((m,), device=kernels)
    layer |= extras(layer) | ({} if name == "dense" else quantized(layer, name))
    with Operators() as called:
        hotgemm.experts(**layer, constant_weight=True)
    assert called.names == ["hotgemm::experts"]
    assert called.flags == [_options.CONSTANT_WEIGHT]


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, m, device):
    layer = operands((m,), device=device, dtype=torch.bfloat16, experts=3, top_k=2, hidden=144)
    layer |= extras(layer) | quantized(layer, name)
    rounds_x = FORMATS[name].x is not None
    assert error(hotgemm.experts(**layer), exact(**layer)) < (0.05 if rounds_x else TOLERANCE[torch.bfloat16])


def test_the_two_weights_may_differ_in_format(device):
    layer = operands((4,), device=device)
    layer["down"] = hotgemm.quantize(layer["down"], "int4", group_size=32)
    assert error(hotgemm.experts(**layer), exact(**layer)) < CLOSE


def test_a_quantized_matrix_is_no_stack(device):
    layer = operands((4,), device=device)
    with pytest.raises(RuntimeError, match=r"down must have shape \[E, N, K\].*\[48, 40\]"):
        hotgemm.experts(**layer | {"down": hotgemm.quantize(layer["down"][0], "int8")})


@pytest.mark.parametrize("portable", [False, True])
def test_batch_invariance(portable, kernels):
    x, gate_up, down, ids, weights = operands((70,), device=kernels, hidden=200).values()
    with hotgemm.options(batch_invariant=True, portable=portable):
        first = [hotgemm.experts(x[:m], gate_up, down, ids[:m], weights[:m])[0] for m in (1, 3, 70)]
    assert_same(first[1:], [first[0]] * 2)


TRAINED = ("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias", "residual", "gain")


def trained_layer(device, dtype, **sizes):
    """A function of the tensors in TRAINED that calls `experts` or its definition, and those tensors."""
    layer = operands((2, 3), device=device, dtype=dtype, **sizes)
    layer |= extras(layer)
    layer["gain"] = layer["rms_norm"][0]
    ids = layer["ids"].clamp(min=1)  # expert 0 gets no token
    ids[0, 0, 0] = -1

    def call(function, *tensors):
        named = dict(zip(TRAINED, tensors, strict=True))
        gain = named.pop("gain")
        return function(**named, ids=ids, rms_norm=(gain, 0.3))

    return call, [layer[name].requires_grad_() for name in TRAINED]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients(compiled, device):
    call, ours = trained_layer(device, torch.float16)
    theirs = [each.detach().double().requires_grad_() for each in ours]
    torch.compiler.reset()
    y = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(hotgemm.experts, *ours)
    upstream = torch.randn_like(y)
    y.backward(upstream)
    call(exact, *theirs).backward(upstream.double())
    errors = {name: error(a.grad, b.grad) for name, a, b in zip(TRAINED, ours, theirs, strict=True)}
    assert max(errors.values()) < 3e-3, errors


def test_a_gradient_passes_through_quantized_experts(device):
    layer = operands((4,), device=device)
    layer |= quantized(layer, "int4")
    x = layer.pop("x").requires_grad_()
    found, expected = (torch.autograd.grad(each(x, **layer).sum(), x)[0] for each in (hotgemm.experts, exact))
    assert error(found, expected.double()) < 3e-3


def test_second_derivatives_and_forward_mode():
    call, tensors = trained_layer("cpu", torch.float64, experts=3, hidden=4, intermediate=3)
    tensors = [each.detach().double().requires_grad_() for each in tensors]

    def layer(*tensors):
        return call(hotgemm.experts, *tensors)

    assert torch.autograd.gradcheck(layer, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, tensors, fast_mode=True)


@pytest.mark.parametrize("name", ["dense", "int4"])
def test_one_compiled_graph_serves_every_routing(name, device):
    weights = operands((1,), device=device)
    weights = weights if name == "dense" else quantized(weights, name)
    router = torch.randn(5, 48, device=device, dtype=torch.float16)

    def block(x):
        ids, shares = hotgemm.route(hotgemm.linear(x, router, out_dtype=torch.float32), 2)
        return hotgemm.experts(x, weights["gate_up"], weights["down"], ids, shares, activation=CLAMPED, residual=x)

    torch.compiler.reset()
    fast = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    fast(torch.randn(7, 48, device=device, dtype=torch.float16))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 33):
            x = torch.randn(m, 48, device=device, dtype=torch.float16)
            assert_same(fast(x), block(x))


# Each case changes a good call: 4 tokens with 3 slots, 5 experts, H = 48 and I = 40, in fp16.
WRONG = {
    "x is a list": ("x", lambda x: x.tolist(), "x must be a tensor.*list"),
    "x is nested": ("x", lambda x: torch.nested.as_nested_tensor([x], layout=torch.jagged), "x must not be nested"),
    "x's columns": ("x", lambda x: x[:, :40], r"x must have shape \[\.\.\., 48\].*\[4, 40\]"),
    "gate_up is a matrix": ("gate_up", lambda w: w[0], r"gate_up must have shape \[E, N, K\].*\[80, 48\]"),
    "gate_up's dtype": ("gate_up", lambda w: w.bfloat16(), "gate_up must be.*float16.*bfloat16"),
    "an odd gate": ("gate_up", lambda w: w[:, :79], "even number of rows.*gate_up has 79"),
    "too many experts": ("gate_up", lambda w: w[0].expand(1025, -1, -1), "between 1 and 1024 experts.*1025"),
    "down is transposed": ("down", lambda w: w.mT, r"down must have shape \[5, 48, 40\].*\[5, 40, 48\]"),
    "down is None": ("down", lambda w: None, "down must be a tensor or a QuantizedWeight.*None"),
    "ids' dtype": ("ids", lambda ids: ids.float(), "ids must be int32 or int64.*float32"),
    "ids' rows": ("ids", lambda ids: ids[:3], r"ids must have a row.*\[4, 48\].*\[3, 3\]"),
    "too many slots": ("ids", lambda ids: ids.repeat(1, 11), "top_k must be between 1 and 32.*33"),
    "weights' shape": ("weights", lambda w: w[:, :2], r"weights must have shape \[4, 3\].*\[4, 2\]"),
    "weights' dtype": ("weights", lambda w: w.bfloat16(), "weights must be.*float16.*float32.*bfloat16"),
    "gate_up_bias": ("gate_up_bias", lambda bias: bias[:4], r"gate_up_bias must have shape \[5, 80\].*\[4, 80\]"),
    "down_bias": ("down_bias", lambda bias: bias.double(), "down_bias must be.*float64"),
    "gain": ("rms_norm", lambda norm: (norm[0][:9], 0.1), r"gain must have shape \[48\].*\[9\]"),
    "residual": ("residual", lambda residual: residual[:3], r"residual must have shape \[4, 48\].*\[3, 48\]"),
    "activation": ("activation", lambda name: "swish", "activation must be.*'swish'"),
    "out's shape": ("out", lambda out: out[:3], r"out must have shape \[4, 48\].*\[3, 48\]"),
    "out's dtype": ("out", lambda out: out.bfloat16(), "out must be.*float16.*bfloat16"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_call_is_refused(case, device):
    name, change, message = WRONG[case]
    layer = operands((4,), device=device)
    layer |= extras(layer) | {"activation": "swiglu", "out": torch.zeros_like(layer["x"])}
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        hotgemm.experts(**layer | {name: change(layer[name])})
    assert not layer["out"].any()
