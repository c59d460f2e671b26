"""The planner's regret on a sweep that it was not fitted on, and the tools that read sweeps."""

import importlib
import json
import lzma
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HELD_OUT = ROOT / "tools/tune/held_out/h100.jsonl.xz"
MEAN_REGRET = 1.63  # per cent: today's, rounded up. Lower it when the planner improves.
UNTIMED_CHOICES = 0


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/tune")
    return importlib.import_module


@pytest.fixture
def regret(tool, monkeypatch):
    monkeypatch.setattr(tool("regret"), "FITTED", [])  # they only add a line to the report
    return tool("regret").main


@pytest.fixture
def changed_sweep(tmp_path):
    """The first products of the held-out sweep, with `change` applied to each group of times."""

    def write(change):
        with lzma.open(HELD_OUT, "rt") as lines:
            results = [json.loads(next(lines)) for _ in range(20)]
        changed = (result | {"groups": [change(times) for times in result["groups"]]} for result in results)
        (tmp_path / "sweep.jsonl").write_text("\n".join(map(json.dumps, changed)))
        return tmp_path / "sweep.jsonl"

    return write


def with_an_old_field(times):
    return times | {"swapped_f16_8 rows=64 stages=4 lanes=2": [1e6, 1e6]}


def test_the_mean_regret_has_not_grown(regret, capsys):
    regret(HELD_OUT, MEAN_REGRET, UNTIMED_CHOICES)
    assert "the planner refuses 0 of" in capsys.readouterr().out


def test_a_planner_that_takes_its_second_choice_fails_the_check(tool, regret, monkeypatch):
    capi = tool("regret").capi
    explain = capi.explain

    def worse(problem, options, card):
        return explain(problem, options, card) if options.plan else capi.list_plans(problem, options, card)[1]

    monkeypatch.setattr(capi, "explain", worse)
    with pytest.raises(SystemExit, match="the mean regret is over"):
        regret(HELD_OUT, MEAN_REGRET)


def test_choices_that_were_not_timed_fail_the_check(regret, changed_sweep):
    sweep = changed_sweep(lambda times: {plan: pair for plan, pair in times.items() if "swapped" not in plan})
    with pytest.raises(SystemExit, match="choices were not timed"):
        regret(sweep, 100, UNTIMED_CHOICES)


def test_regret_reports_plans_that_do_not_parse(regret, changed_sweep, capsys):
    regret(changed_sweep(with_an_old_field))
    assert '20  plan has an unknown field "lanes=2"' in capsys.readouterr().out


def test_the_fit_gets_features_for_every_plan_but_those_that_it_reports(tool, changed_sweep, capsys):
    if not (program := ROOT / "build/python/tests/tuner_features").exists():
        pytest.skip("needs the build of scripts/setup --dev")
    data = tool("fit").load([changed_sweep(with_an_old_field)], program)
    report = capsys.readouterr().out
    assert "the planner refuses 20 of" in report
    assert '20  plan has an unknown field "lanes=2"' in report
    assert len(data.timed) == 20
    assert f"Layer<{data.features.shape[-1]}, " in (ROOT / "src/plan/fitted.inc").read_text()


def test_the_fit_gets_both_products_of_every_layer_of_experts(tool, tmp_path, capsys):
    if not (program := ROOT / "build/python/tests/tuner_features").exists():
        pytest.skip("needs the build of scripts/setup --dev")
    with lzma.open(ROOT / "tools/tune/sweeps/experts/h100.jsonl.xz", "rt") as lines:
        (tmp_path / "layers.jsonl").write_text("".join(lines.readlines()[::20]))
    data = tool("fit").load([tmp_path / "layers.jsonl"], program)
    assert "the planner refuses 0 of" in capsys.readouterr().out
    assert data.product.shape[-1] == 2
    assert f"Layer<{data.features.shape[-1]}, " in (ROOT / "src/plan/fitted_grouped.inc").read_text()


def test_a_premium_keeps_no_rival_out_of_a_sweep(tool):
    plans = [(9, -4), (6, 0), (20, 0), (4, 30)]
    ranked = [{"predicted_us": predicted, "premium_us": premium} for predicted, premium in plans]
    assert [plan["predicted_us"] for plan in tool("sweep").plausible(ranked)] == [9, 4, 6]


def test_a_sweeps_neighbours_use_the_planners_fields(tool):
    case, capi = tool("cases").Case("int4", 1, 4096, 4096, epilogue="norm"), tool("sweep").capi
    x, weights = case.operands("meta")
    problem = case.problem(x, weights[0], **case.arguments(x))
    refusals = []
    for plan in tool("sweep").neighbours(capi.explain(problem, card="H100")["plan"]):
        try:
            capi.explain(problem, case.options(plan), "H100")
        except ValueError as error:  # noqa: PERF203
            refusals.append(str(error))
    assert refusals
    assert all("cannot run this problem" in refusal for refusal in refusals)
