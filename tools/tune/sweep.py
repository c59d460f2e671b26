"""Checks and times many plans for each product, and appends one line of JSON a product for `fit.py`."""

import itertools
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer
from cases import Case, sample
from rigs import Rig

import hotgemm
from hotgemm._bench import timing
from hotgemm._ops import capi
from hotgemm._quantized.formats import FORMATS

Times = dict[str, tuple[float, float]]  # microseconds cold and in a chain, by plan

NEIGHBOURING_VALUES = {
    "epilogue_warpgroups": (1, 2, 4),
    "reduction_buffer": (0, 1),
    "fused_prologue": (0, 1),
    "read_once": (0, 1, 2, 3),
    "share_x": (1, 2),
    "share_weight": (1, 2),
    "band": (4, 8, 16),
    "in_order": (0, 1),
}


class ProductRig(Rig):
    """One product's operands on the GPU, with enough copies of the weight to keep it out of L2."""

    tolerance = 0.005

    def __init__(self, case: Case) -> None:
        self.case = case
        self.x, dense = case.operands("cuda", timing.copies_for(2 * case.n * case.k))
        self.x /= case.k**0.5
        self.dense, self.arguments = list(dense), case.arguments(self.x)
        torch.set_float32_matmul_precision("high" if case.format == "tf32" else "highest")
        first = hotgemm.quantize(dense[0], case.format) if case.format in FORMATS else dense[0]
        with hotgemm.options(portable=True):  # the family that shares the least code with the others
            self.expected = hotgemm.linear(self.x, first, **self.arguments)
        self.out = torch.empty_like(self.expected)
        self.torch_out = self.x.new_empty(case.m, case.n)
        self.weights = self.dense
        if case.format in FORMATS:
            self.weights = list(first._stored.repeat(timing.copies_for(first.nbytes), 1))
        problem = case.problem(self.x, dense[0], out=self.out, **self.arguments)
        self.problems = [capi.Problem.from_buffer_copy(problem) for _ in self.weights]
        for copy, weight in zip(self.problems, self.weights, strict=True):
            copy.weight.data = weight.data_ptr()

    def can_run(self, plan: str) -> bool:
        try:
            capi.scratch_bytes(self.problems[0], self.case.options(plan))
        except ValueError:
            return False
        return True

    def call(self, plan: str, constant_weight: bool = False) -> timing.Call:
        if plan == "torch":
            return lambda i: torch.mm(self.x, self.dense[i % len(self.dense)].T, out=self.torch_out)
        options = self.case.options(plan, constant_weight)
        return lambda i: capi.gemm(self.problems[i % len(self.problems)], options)

    def time(self, plans: list[str]) -> Times:
        plans = random.sample(plans, len(plans))
        long_running = self.case.m * self.case.n * self.case.k > 5e10
        cold = self.cold(plans, rounds=3)
        chain = self.short_chains(plans, launches=4 if long_running else 16)
        return {plan: (round(cold[plan], 2), round(chain[plan], 2)) for plan in plans}

    def cold(self, plans: list[str], rounds: int) -> dict[str, float]:
        """Every plan follows PyTorch's product: even through a flush, what ran before is worth several per cent."""
        graphs = timing.capture({plan: self.call(plan) for plan in plans}, [0])
        turns = [graph for plan in plans for graph in (graphs["torch"], graphs[plan])]
        spans = timing.cold_spans(turns * rounds)
        if len(spans) != len(turns) * rounds:  # the profiler lost a record
            return self.cold(plans, rounds)
        return {plan: median(spans[2 * turn + 1 :: len(turns)]) for turn, plan in enumerate(plans)}


def neighbours(plan: str) -> Iterator[str]:
    """The plan with one decision changed, including those that the planner makes by rule."""
    kernel, *words = plan.split()
    fields = {name: int(value) for name, value in (word.split("=") for word in words)}
    if "stages" not in fields:
        return
    stages, warpgroups = fields["stages"], fields.get("epilogue_warpgroups", 1)
    changes = [{name: value} for name, values in NEIGHBOURING_VALUES.items() for value in values]
    changes += [
        {"k_partitions": parts, "epilogue_warpgroups": max(warpgroups, parts), "stages": stages // parts * parts}
        for parts in (1, 2, 4)
    ]
    changes += [{"stages": stages + more} for more in (-4, -2, -1, 1)]
    changes += [{"reduction_buffer": 1, "stages": stages - fewer} for fewer in (1, 2)]
    for change in changes:
        yield " ".join([kernel, *(f"{name}={value}" for name, value in (fields | change).items())])


def plausible(ranked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The planner's choice, and then its rivals by predicted time alone.

    The planner ranks by `predicted_us + premium_us`, but a premium stands for what a sweep of one product cannot see.
    """
    choice, *rivals = ranked
    limit = 1.3 * min(plan["predicted_us"] for plan in ranked) + 2
    rivals.sort(key=lambda plan: plan["predicted_us"])
    return [choice, *(plan for plan in rivals if plan["predicted_us"] < limit)]


def varied(ranked: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """The best of each kind of plan, and then some at random, so that the fit meets what the planner underrates."""
    firsts = {
        (plan["family"], plan["split"], *plan["share"], "in_order" in plan["plan"]): plan for plan in ranked[::-1]
    }
    chosen = sorted(firsts.values(), key=lambda plan: plan["predicted_us"])[: count * 2 // 3]
    rest = [plan for plan in ranked if plan not in chosen]
    return chosen + random.sample(rest, min(count - len(chosen), len(rest)))


def measure(case: Case, best: int, others: int, refine: int) -> dict[str, object]:
    rig = ProductRig(case)
    ranked = plausible(capi.list_plans(rig.problems[0], case.options()))
    plans = [plan["plan"] for plan in ranked[:best] + varied(ranked[best:], others)]
    wrong = rig.wrong(plans)
    times = rig.time(["torch", *plans])
    # Times compare only within a group, since the clock follows the load.
    groups = [times]
    if refine:
        winners = sorted(plans, key=lambda plan: times[plan][0] * times[plan][1])[:refine]
        nearby = filter(rig.can_run, itertools.chain(winners, *map(neighbours, winners)))
        plans = list({capi.explain(rig.problems[0], case.options(plan))["plan"]: None for plan in nearby})
        wrong += rig.wrong(plans)
        groups.append(rig.time(["torch", *plans]))
    return {"case": str(case), "card": torch.cuda.get_device_name(), "groups": groups, "wrong": wrong}


def main(
    output: Path,
    cases: Annotated[list[str] | None, typer.Argument(help="Such as f16:16x4096x4096; by default, a sample.")] = None,
    formats: Annotated[str, typer.Option(help="The formats to sample, with commas between.")] = "f16",
    seconds: Annotated[float, typer.Option(help="Start no product after this long.")] = 120,
    best: Annotated[int, typer.Option(help="Time this many of the planner's favourites,")] = 30,
    others: Annotated[int, typer.Option(help="and this many more of other kinds,")] = 20,
    refine: Annotated[int, typer.Option(help="and then the neighbours of this many winners.")] = 0,
    decoding: Annotated[bool, typer.Option(help="Sample up to 64 tokens.")] = False,
    seed: int = 0,
) -> None:
    deadline = time.monotonic() + seconds
    torch.set_grad_enabled(False)
    for case in map(Case.parse, cases) if cases else sample(formats.split(","), seed, decoding):
        if time.monotonic() > deadline:
            break
        result = measure(case, best, others, refine)
        with output.open("a") as lines:
            print(json.dumps(result), file=lines)
        if result["wrong"]:
            print(f"{case} is wrong under {result['wrong']}")


if __name__ == "__main__":
    typer.run(main)
