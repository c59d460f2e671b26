import pytest
import torch
from expert_layer import exact, operands
from support import error

import hotgemm
from hotgemm._ops import capi


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, device="meta", dtype=dtype)


def test_a_named_card_needs_no_gpu():
    few, many = (hotgemm.explain(meta(m, 14336), meta(4096, 14336), card="H100") for m in (1, 8192))
    assert few["family"] in ("direct", "swapped")
    assert many["family"] == "wide"
    assert {few["kernel"], many["kernel"]} <= set(capi.build_info()["kernels"])
    assert few["why"]


def test_cpu_and_meta_tensors_get_the_same_plan_as_from_the_c_api():
    x, weight = torch.empty(8, 512, dtype=torch.float16), torch.empty(256, 512, dtype=torch.float16)
    problem = capi.problem(x.to("meta"), weight.to("meta"), activation="swiglu")
    expected = capi.explain(problem, card="H100")
    assert capi.list_plans(problem, card="H100")[0]["plan"] == expected["plan"]
    assert hotgemm.explain(x, weight, activation="swiglu", card="H100") == expected
    assert hotgemm.explain(x.to("meta"), weight.to("meta"), activation="swiglu", card="H100") == expected


def test_a_clamped_swiglu_is_planned_like_any_gate():
    x, weight, clamped = meta(8, 512), meta(256, 512), hotgemm.ClampedSwiGLU(7)
    expected = hotgemm.explain(x, weight, activation="swiglu", card="H100")
    assert hotgemm.explain(x, weight, activation=clamped, card="H100") == expected
    assert capi.explain(capi.problem(x, weight, activation=clamped), card="H100") == expected


@pytest.mark.parametrize("name", [None, "int4", "nvfp4"])
@pytest.mark.parametrize("m", [16, 128, 512, 8192])
def test_a_norm_does_not_change_the_plan_of_experts(name, m):
    stacks = [meta(128, n, k) for n, k in ((1536, 2048), (2048, 768))]
    stacks = [hotgemm.quantize(each, name) for each in stacks] if name else stacks
    layer = meta(m, 2048), *stacks, meta(m, 8, dtype=torch.int32), meta(m, 8)
    plain, normed = (hotgemm.explain_experts(*layer, rms_norm=norm, card="H100") for norm in (None, (meta(2048), 1e-6)))
    assert normed["plan"] == plain["plan"]


def test_plans_are_ranked_with_their_premium():
    plans = capi.list_plans(capi.problem(meta(48, 4096), meta(4096, 4096)), card="H100")
    prices = [plan["predicted_us"] + plan["premium_us"] for plan in plans]
    assert len(prices) > 1
    assert prices == pytest.approx(sorted(prices), rel=1e-4)


def test_leading_dimensions_become_rows():
    weight = meta(4096, 4096)
    expected = hotgemm.explain(meta(96, 4096), weight, card="H100")
    assert hotgemm.explain(meta(2, 3, 16, 4096), weight, card="H100") == expected
    assert hotgemm.explain(meta(96, 5, 4096)[:, -1:], weight, card="H100") == expected


def test_alignment_counts():
    aligned, odd = (hotgemm.explain(meta(512, 520)[:, i : i + 512], meta(512, 512), card="H100") for i in (8, 1))
    assert not aligned["packs"]
    assert odd["packs"] or odd["family"] == "portable"


def test_an_empty_result_needs_no_kernel():
    assert hotgemm.explain(meta(0, 64), meta(64, 64), card="H100")["kernel"] == "none"


def test_what_goes_to_pytorch_says_so():
    on_cpu = hotgemm.explain(torch.ones(2, 8), torch.ones(4, 8))
    doubles = hotgemm.explain(meta(2, 8, dtype=torch.float64), meta(4, 8, dtype=torch.float64), card="H100")
    assert on_cpu["kernel"] == doubles["kernel"] == "pytorch"
    assert "cpu" in on_cpu["why"]
    assert "float64" in doubles["why"]


def test_wrong_arguments_are_refused_as_linear_would():
    with pytest.raises(RuntimeError, match=r"\[4, 9\].*\[2, 8\]"):
        hotgemm.explain(meta(2, 8), meta(4, 9), card="H100")
    with pytest.raises(RuntimeError, match="H100"):
        hotgemm.explain(meta(2, 8), meta(4, 8), card="Voodoo")


@pytest.mark.parametrize(
    ("dtype", "shape", "message"),
    [
        (torch.float16, (3, 4, 8), r"weight must have shape \[N, K\]"),
        (torch.int8, (4, 8), "needs x_scales"),
        (torch.uint8, (4, 8), "x must be float16.*uint8"),
    ],
    ids=["a stack", "codes without scales", "integers"],
)
@pytest.mark.parametrize("function", [hotgemm.linear, hotgemm.explain])
def test_a_quantized_call_that_cannot_run_has_no_plan(function, dtype, shape, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        function(torch.ones(2, 8, dtype=dtype), hotgemm.quantize(torch.ones(shape), "int8"))


def test_a_nested_x_is_planned_as_its_rows():
    rows, weight = torch.empty(40, 64, dtype=torch.float16), torch.empty(64, 64, dtype=torch.float16)
    x = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 7, 40]))
    expected = hotgemm.explain(rows, weight, residual=rows, card="H100")
    assert hotgemm.explain(x, weight, residual=x, card="H100") == expected


def meta_layer(tokens, name):
    stacks = [meta(128, 1536, 2048), meta(128, 2048, 768)]
    stacks = stacks if name == "dense" else [hotgemm.quantize(each, name) for each in stacks]
    return meta(tokens, 2048), *stacks, meta(tokens, 8, dtype=torch.int32), meta(tokens, 8, dtype=torch.float32)


@pytest.mark.parametrize("name", ["dense", "int4", "fp8_block"])
@pytest.mark.parametrize("tokens", [1, 4096])
def test_a_layer_of_experts_has_a_plan_for_each_product(tokens, name):
    layer = meta_layer(tokens, name)
    plan = hotgemm.explain_experts(*layer, card="H100")
    assert {plan["gate_up"]["kernel"], plan["down"]["kernel"]} <= set(capi.build_info()["kernels"])
    assert plan["scratch_bytes"] < 1.2 * tokens * 8 * (2048 + 768) * 2
    assert plan == capi.explain(capi.experts_problem(*layer), card="H100")
    assert plan["plan"] in [each["plan"] for each in capi.list_plans(capi.experts_problem(*layer), card="H100")]


def test_a_grouped_product_has_a_plan():
    call = meta(300, 512), meta(6, 256, 512), meta(6, dtype=torch.int64)
    plan = hotgemm.explain_grouped_linear(*call, activation="swiglu", card="H100")
    assert plan["kernel"] in capi.build_info()["kernels"]
    assert plan == capi.explain(capi.grouped_problem(*call, activation="swiglu"), card="H100")


def test_what_pytorch_does_for_experts_is_told():
    x, gate_up, down, ids, weights = meta_layer(6, "dense")
    floats = hotgemm.explain_experts(x.float(), gate_up.float(), down.float(), ids, weights, card="H100")
    assert floats["kernel"] == "pytorch"
    uneven = meta(2, 4, 2048)[:, :3], gate_up, down, ids.view(2, 3, 8), weights.view(2, 3, 8)
    assert hotgemm.explain_experts(*uneven, card="H100")["pytorch_copies"] == ["x"]


def test_without_a_card_the_plan_is_for_this_gpu(gpu):
    x, weight = (torch.empty(rows, 512, device=gpu, dtype=torch.float16) for rows in (8, 256))
    assert hotgemm.explain(x, weight) == capi.explain(capi.problem(x, weight))


def test_the_c_api_runs_a_plan_of_ones_choice(gpu):
    x, weight, out = (torch.ones(shape, device=gpu, dtype=torch.float16) for shape in ((8, 512), (256, 512), (8, 256)))
    problem = capi.problem(x, weight, out)
    capi.gemm(problem, capi.Options(plan=capi.list_plans(problem)[-1]["plan"]))
    assert out.unique().tolist() == [512]


def test_the_c_api_runs_a_layers_plan_of_ones_choice(gpu):
    layer = operands((9,), device=gpu)
    out = torch.empty_like(layer["x"])
    problem = capi.experts_problem(**layer, out=out)
    capi.gemm(problem, capi.Options(plan=capi.list_plans(problem)[-1]["plan"]))
    assert error(out, exact(**layer)) < 2e-3
