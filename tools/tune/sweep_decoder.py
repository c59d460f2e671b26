"""Times plans inside a decoder layer and in a chain, and appends one line of JSON a product for `fit.py`."""

import itertools
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from cases import Case
from decoder import MODELS, SEARCH_ORDER, SEPARATOR, DecoderRig
from sweep import ProductRig

EPILOGUES = ("norm", "residual", "swiglu", "residual")  # as DecoderRig has them
TOKENS = [(1, 1), (1, 1), (2, 8), (2, 8), (9, 16), (16, 16), (17, 24)]

Sizes = list[tuple[int, int]]


def invented(chance: random.Random) -> Sizes:
    """A layer of the usual proportions, or one shard of it."""
    hidden, shards = 256 * chance.randint(4, 24), chance.choice([1, 1, 1, 2, 4])
    heads = max(hidden // 128 // shards, 1) * chance.choice([1, 1, 1, 2])
    key_heads = max(heads // chance.choice([1, 4, 4, 8]), 1)
    intermediate = 128 * round(hidden * chance.uniform(2.5, 5) / shards / 128)
    qkv = 128 * (heads + 2 * key_heads)
    return [(qkv, hidden), (hidden, 128 * heads), (2 * intermediate, hidden), (hidden, intermediate)]


def sample(formats: list[str], seed: int) -> Iterator[tuple[Sizes, str, int]]:
    """Real layers without end, and as many invented ones."""
    chance = random.Random(seed)
    for real in itertools.cycle(MODELS.values()):
        for sizes in (real, invented(chance)):
            name, tokens = chance.choice(formats), chance.randint(*chance.choice(TOKENS))
            if (name, tokens) != ("int4", 1):  # the gemv family's case
                yield sizes, name, tokens


def measure(sizes: Sizes, name: str, tokens: int, count: int) -> Iterator[dict[str, object]]:
    """A plan's time in the layer is its product's share of the layer, plus what the plan adds to the layer's time."""
    rig = DecoderRig(sizes, name, tokens)
    best = [plans[0] for plans in rig.ranked]
    for index in SEARCH_ORDER:
        case = Case(name, tokens, *sizes[index], epilogue=EPILOGUES[index])
        ranked = [plan for plan in rig.ranked[index] if plan.startswith("swapped")][: 2 * count]
        favourites, rest = ranked[: count * 3 // 4], ranked[count * 3 // 4 :]
        plans = favourites + random.sample(rest, min(count // 4, len(rest)))
        choices = [[*best[:index], plan, *best[index + 1 :]] for plan in plans]
        layers, chains = rig.time(choices), ProductRig(case).short_chains(plans, launches=12)
        others_us = layers[0] - chains[plans[0]]
        times = {
            plan: (round(layer - others_us, 2), round(chains[plan], 2))
            for plan, layer in zip(plans, layers, strict=True)
        }
        best = min(zip(layers, choices, strict=True))[1]
        wrong = rig.wrong([SEPARATOR.join(best)])
        yield {"case": str(case), "card": torch.cuda.get_device_name(), "groups": [times], "wrong": wrong}


def main(
    output: Path,
    formats: Annotated[str, typer.Option(help="The formats to sample, with commas between.")] = "int4",
    seconds: Annotated[float, typer.Option(help="Start no layer after this long.")] = 120,
    plans: Annotated[int, typer.Option(help="Time at most this many plans of each product.")] = 32,
    seed: int = 0,
) -> None:
    deadline = time.monotonic() + seconds
    torch.set_grad_enabled(False)
    for layer in sample(formats.split(","), seed):
        if time.monotonic() > deadline:
            break
        for result in measure(*layer, plans):
            with output.open("a") as lines:
                print(json.dumps(result), file=lines)
            if result["wrong"]:
                print(f"{result['case']} is wrong under {result['wrong']}")


if __name__ == "__main__":
    typer.run(main)
