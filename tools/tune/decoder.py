"""Searches for the fastest plans of a decoder layer's four products, and tells how far the planner's are from them.

A short product's best plan depends on its neighbours, which a sweep of one product cannot see.
"""

import math
from statistics import geometric_mean
from typing import Annotated

import torch
import typer
from cases import LAYERS
from rigs import Rig

import hotgemm
from hotgemm._bench import timing
from hotgemm._ops import capi

# The models whose list is qkv, o, gate and up, and down.
MODELS = {name: sizes for name, sizes in LAYERS.items() if len(sizes) == 4 and sizes[2][0] == 2 * sizes[3][1]}
SEPARATOR = "; "


class DecoderRig(Rig):
    """A layer less its attention, for which one small kernel of PyTorch's stands in. A plan is the four products'."""

    tolerance = 0.02

    def __init__(self, sizes: list[tuple[int, int]], name: str, tokens: int) -> None:
        def matrix(rows: int, columns: int) -> torch.Tensor:
            return torch.randn(rows, columns, dtype=torch.float16, device="cuda")

        weights = [hotgemm.quantize(matrix(n, k) * k**-0.5, name) for n, k in sizes]
        self.copies = timing.copies_for(sum(weight.nbytes for weight in weights))
        self.stored = [weight._stored.repeat(self.copies, 1) for weight in weights]
        self.inputs = x, _, attended, hidden = [matrix(tokens, k) for _, k in sizes]
        self.qkv, self.out, self.gain = matrix(tokens, sizes[0][0]), torch.empty_like(x), torch.ones_like(x[0])
        norm = self.gain, 1e-5
        self.problems = [
            capi.problem(x, weights[0], self.qkv, rms_norm=norm),
            capi.problem(self.inputs[1], weights[1], attended, residual=x),
            capi.problem(attended, weights[2], hidden, rms_norm=norm, activation="swiglu"),
            capi.problem(hidden, weights[3], self.out, residual=attended),
        ]
        self.ranked = [[plan["plan"] for plan in capi.list_plans(problem)] for problem in self.problems]
        self.call(SEPARATOR.join(plans[0] for plans in self.ranked))(0)
        self.expected = self.out.clone()

    def call(self, plan: str, constant_weight: bool = False) -> timing.Call:
        options = [capi.Options(plan=each, constant_weight=constant_weight) for each in plan.split(SEPARATOR)]
        width = self.inputs[1].shape[1]

        def layer(copy: int) -> None:
            for problem, stored, chosen in zip(self.problems, self.stored, options, strict=True):
                problem.weight.data = stored[copy % self.copies].data_ptr()
                capi.gemm(problem, chosen)
                if problem is self.problems[0]:
                    torch.mul(self.qkv[:, :width], self.qkv[:, -width:], out=self.inputs[1])

        return layer

    def time(self, choices: list[list[str]]) -> list[float]:
        plans = [SEPARATOR.join(choice) for choice in choices]
        times = self.short_chains(list(dict.fromkeys(plans)), launches=self.copies * math.ceil(4 / self.copies))
        return [times[plan] for plan in plans]


def search(rig: DecoderRig, count: int) -> list[str]:
    """Changes one product's plan at a time, the longest product's first."""
    best = [plans[0] for plans in rig.ranked]
    for index in (2, 3, 1, 0):
        choices = [[*best[:index], plan, *best[index + 1 :]] for plan in rig.ranked[index][:count]]
        best = min(zip(rig.time(choices), choices, strict=True))[1]
    return best


def main(
    format_: Annotated[str, typer.Option("--format")] = "int4",
    tokens: int = 1,
    plans: Annotated[int, typer.Option(help="Try this many of the planner's favourites for each product.")] = 40,
) -> None:
    torch.set_grad_enabled(False)
    ratios = []
    for model, sizes in MODELS.items():
        rig = DecoderRig(sizes, format_, tokens)
        best = search(rig, plans)
        if rig.wrong([SEPARATOR.join(best)]):
            raise SystemExit(f"{model} is wrong under {best}")
        planned_us, best_us = rig.time([[each[0] for each in rig.ranked], best])
        ratios.append(planned_us / best_us)
        print(f"{model}: {planned_us:.1f} us as planned, and {best_us:.1f} with", *best, sep="\n    ")
    print(f"the planner loses {geometric_mean(ratios) - 1:.1%} on average, and {max(ratios) - 1:.1%} at worst")


if __name__ == "__main__":
    typer.run(main)
