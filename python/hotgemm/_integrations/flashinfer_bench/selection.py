"""Which kernels a solution needs."""

from collections.abc import Iterator
from typing import Any

import torch

from ..._ops import capi
from .definition import Definition

_HOPPER_CARDS = ("H100", "H200")
_OTHER_CARDS = ("B200", "RTX 5090", "A100")
_MOST_TOKENS_ELSEWHERE = 256
_EVERY_M_UP_TO = 1024
_LARGEST_M = 32768


def plans(definition: Definition, unproven: bool = False) -> list[dict[str, Any]]:
    """The planner's choices on Hopper, and those on other cards that are not left to cuBLAS."""
    x, weight = (torch.empty(rows, definition.k, dtype=definition.dtype, device="meta") for rows in (1, definition.n))
    problem = capi.problem(x, weight)
    found = []
    for m in _token_counts():
        problem.m = m
        cards = _HOPPER_CARDS + (_OTHER_CARDS if m <= _MOST_TOKENS_ELSEWHERE else ())
        found += [capi.explain(problem, card=card) for card in cards]
    return [plan for plan in found if not plan["prefer_cublas"] and plan["family"] != "tcgen05"] + (
        _tcgen05_plans(definition) if unproven else []
    )


def _tcgen05_plans(definition: Definition) -> list[dict[str, Any]]:
    """A stand-in plan for every tile width. The widths share one kernel, so they cost no more to compile."""
    prefix = {torch.float16: "tcgen05_f16_", torch.bfloat16: "tcgen05_bf16_"}.get(definition.dtype)
    if prefix is None:
        raise ValueError(f"the unproven kernels take float16 and bfloat16, but the definition is in {definition.dtype}")
    return [{"kernel": name, "packs": []} for name in capi.build_info()["kernels"] if name.startswith(prefix)]


def _token_counts() -> Iterator[int]:
    """Tiles grow in steps of 8 tokens, so between two multiples of 8 only the price of x's bytes changes."""
    yield from range(1, _EVERY_M_UP_TO)
    yield from range(_EVERY_M_UP_TO, _LARGEST_M + 1, 8)
