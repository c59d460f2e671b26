"""Which kernels a solution needs."""

from collections.abc import Iterator
from typing import Any

import torch

from ..._ops import capi
from .definition import Definition

_HOPPER_CARDS = ("H100", "H200")
_OTHER_CARD = "B200"
_EVERY_M_UP_TO = 1024
_LARGEST_M = 32768


def plans(definition: Definition) -> list[dict[str, Any]]:
    """The planner's choices on Hopper, and the plans that are left without its instructions."""
    x, weight = (torch.empty(rows, definition.k, dtype=definition.dtype, device="meta") for rows in (1, definition.n))
    problem = capi.problem(x, weight)
    found = []
    for m in _token_counts():
        problem.m = m
        found += [capi.explain(problem, card=card) for card in (*_HOPPER_CARDS, _OTHER_CARD)]
    return found


def _token_counts() -> Iterator[int]:
    """Tiles grow in steps of 8 tokens, so between two multiples of 8 only the price of x's bytes changes."""
    yield from range(1, _EVERY_M_UP_TO)
    yield from range(_EVERY_M_UP_TO, _LARGEST_M + 1, 8)
