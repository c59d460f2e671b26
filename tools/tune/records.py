"""Reads what `sweep.py` and `sweep_experts.py` wrote."""

import json
import lzma
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cases import Case
from layers import Layer


class Product(NamedTuple):
    """Plans that were timed side by side. Times compare only within such a group, since the clock follows the load."""

    sweep: int
    card: str
    case: Case | Layer
    microseconds: dict[str, float]


def read_products(sweeps: list[Path], chain_share: float = 0.5) -> Iterator[Product]:
    """Without PyTorch's times, and without the portable family's, which the fit does not correct."""
    for sweep, path in enumerate(sweeps):
        with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
            for result in map(json.loads, filter(str.strip, lines)):
                for times in result["groups"]:
                    if "layer" in result:
                        yield Product(sweep, result["card"], Layer.parse(result["layer"]), times)
                        continue
                    ours = {plan: pair for plan, pair in times.items() if not plan.startswith(("torch", "portable"))}
                    means = {plan: cold * (chain / cold) ** chain_share for plan, (cold, chain) in ours.items()}
                    if means:
                        yield Product(sweep, result["card"], Case.parse(result["case"]), means)


def report_refusals(reasons: list[str], products: list[Product]) -> None:
    """A renamed field or kernel shows here, as a timed plan that today's planner does not take."""
    print(f"the planner refuses {len(reasons)} of {sum(len(each.microseconds) for each in products)} timed plans")
    by_kernel = Counter(re.sub(r'"(\w+) [^"]*"', r'"\1"', reason) for reason in reasons)  # without the plans' fields
    for reason, count in by_kernel.most_common():
        print(f"{count:8}  {reason}")
