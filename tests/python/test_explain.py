import pytest
import torch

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


def test_without_a_card_the_plan_is_for_this_gpu(gpu):
    x, weight = (torch.empty(rows, 512, device=gpu, dtype=torch.float16) for rows in (8, 256))
    assert hotgemm.explain(x, weight) == capi.explain(capi.problem(x, weight))


def test_the_c_api_runs_a_plan_of_ones_choice(gpu):
    x, weight, out = (torch.ones(shape, device=gpu, dtype=torch.float16) for shape in ((8, 512), (256, 512), (8, 256)))
    problem = capi.problem(x, weight, out)
    capi.gemm(problem, capi.Options(plan=capi.list_plans(problem)[-1]["plan"]))
    assert out.unique().tolist() == [512]
