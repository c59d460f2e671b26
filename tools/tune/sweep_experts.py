"""Checks and times many plans for each layer of experts, and appends one line of JSON a layer for `fit.py`."""

import functools
import itertools
import json
import random
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from layers import Layer, sample
from rigs import Rig

import hotgemm
from hotgemm._bench import timing
from hotgemm._ops import capi


@functools.lru_cache(maxsize=1)
def stacks_of(name: str, experts: int, hidden: int, intermediate: int) -> list[Any]:
    shapes = (experts, 2 * intermediate, hidden), (experts, hidden, intermediate)
    dense = [torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=shape[2] ** -0.5) for shape in shapes]
    return dense if name == "bf16" else [hotgemm.quantize(each, name) for each in dense]


class LayerRig(Rig):
    """One layer on the GPU, with routings that take turns at the experts, so that none is still in L2."""

    tolerance = 0.02

    def __init__(self, layer: Layer) -> None:
        self.stacks = stacks_of(layer.format, layer.experts, layer.hidden, layer.intermediate)
        self.x = torch.randn(layer.tokens, layer.hidden, dtype=torch.bfloat16, device="cuda")
        popularity = torch.randn(layer.experts, device="cuda") * random.uniform(0.1, 0.5)
        scores, ids = (torch.randn(layer.tokens, layer.experts, device="cuda") + popularity).topk(layer.top_k)
        used, ids = ids.unique(return_inverse=True)
        self.active, self.weights = len(used), scores.softmax(-1)
        self.ids = [((ids + first) % layer.experts).int() for first in range(0, layer.experts, self.active)]
        self.out = torch.empty_like(self.x)
        self.problems = [capi.experts_problem(self.x, *self.stacks, each, self.weights, self.out) for each in self.ids]
        capi.gemm(self.problems[0], capi.Options(portable=True))  # the family that shares the least code
        self.expected = self.out.clone()

    def call(self, plan: str, constant_weight: bool = False) -> timing.Call:
        options = capi.Options(plan=plan, constant_weight=constant_weight)
        return lambda i: capi.gemm(self.problems[i % len(self.problems)], options)

    def time(self, plans: list[str], launches: int) -> dict[str, float]:
        """Microseconds a layer in a chain."""
        times = self.short_chains(random.sample(plans, len(plans)), launches)
        return {plan: round(microseconds, 2) for plan, microseconds in times.items()}


def varied(ranked: list[str], count: int) -> list[str]:
    """The favourites, the best of each kernel, and some at random, so that the fit meets what is underrated."""
    by_kernel = {plan.split()[0]: plan for plan in ranked[::-1]}
    chosen = list(dict.fromkeys([*ranked[: count // 3], *sorted(by_kernel.values(), key=ranked.index)]))[:count]
    rest = [plan for plan in ranked if plan not in chosen]
    return chosen + random.sample(rest, min(count - len(chosen), len(rest)))


def measure(layer: Layer, most: int) -> dict[str, object]:
    """Each product's plans beside the other's favourite, and then the winners of both beside each other."""
    rig = LayerRig(layer)
    ranked = capi.list_plans(rig.problems[0])
    typical = ranked[0]["predicted_us"]
    plausible = [plan["plan"].split("; ") for plan in ranked if plan["predicted_us"] < 1.6 * typical + 5]
    launches = min(max(round(400 / typical), 1), 10)
    count = min(most, max(round(30000 / (launches * typical)), 6))
    ups, downs = (
        varied(list(dict.fromkeys(pair[side] for pair in plausible if "portable" not in pair[side])), count)
        for side in (0, 1)
    )
    plans = list(dict.fromkeys([*(f"{up}; {downs[0]}" for up in ups), *(f"{ups[0]}; {down}" for down in downs)]))
    wrong, times = rig.wrong(plans), rig.time(plans, launches)
    winners = 5 if typical < 100 else 2
    best_ups = sorted(ups, key=lambda up: times[f"{up}; {downs[0]}"])[:winners]
    best_downs = sorted(downs, key=lambda down: times[f"{ups[0]}; {down}"])[:winners]
    pairs = dict.fromkeys([plans[0], *map("; ".join, itertools.product(best_ups, best_downs))])
    groups = [times, rig.time(list(pairs), launches)]
    card = torch.cuda.get_device_name()
    return {"layer": str(layer), "active": rig.active, "card": card, "groups": groups, "wrong": wrong}


def main(
    output: Path,
    layers: Annotated[list[str] | None, typer.Argument(help="Such as int4:64:128x8x2048x768; or a sample.")] = None,
    formats: Annotated[str, typer.Option(help="The formats to sample, with commas between.")] = "bf16",
    seconds: Annotated[float, typer.Option(help="Start no layer after this long.")] = 120,
    plans: Annotated[int, typer.Option(help="Time at most this many plans of each product.")] = 60,
    seed: int = 0,
) -> None:
    deadline = time.monotonic() + seconds
    torch.set_grad_enabled(False)
    for layer in map(Layer.parse, layers) if layers else sample(formats.split(","), seed):
        if time.monotonic() > deadline:
            break
        torch.cuda.empty_cache()  # the last layer's graphs hold their memory until then
        result = measure(layer, plans)
        with output.open("a") as lines:
            print(json.dumps(result), file=lines)
        if result["wrong"]:
            print(f"{layer} is wrong under {result['wrong']}")


if __name__ == "__main__":
    typer.run(main)
