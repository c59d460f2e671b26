"""Times the planner's choices against PyTorch, with and without the unproven kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._bench import timing
from .._ops import capi
from .._quantized.weight import quantize

UNPROVEN_FAMILIES = ("tcgen05",)

_WEIGHTS = ((4096, 4096), (4096, 14336), (28672, 4096))  # of Llama-3.1-8B


class Product(NamedTuple):
    format: str
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.format} {self.m}x{self.n}x{self.k}"


PRODUCTS = [
    Product(name, m, n, k)
    for name, counts in (("fp16", (1, 16, 64, 128, 256, 2048)), ("int4", (1, 64)))
    for n, k in _WEIGHTS
    for m in counts
]


def measure(product: Product, is_right: Callable[[str], bool]) -> dict[str, Any]:
    """Microseconds a call in a chain, for PyTorch in fp16 and for each of our plans whose kernel `is_right`.

    "proven" is the best plan without the unproven kernels, and "unproven" the planner's choice, if that is one of them.
    """
    name, m, n, k = product
    copies = timing.copies_for(n * k * 2 if name == "fp16" else n * k // 2)
    x = torch.randn(m, k, dtype=torch.float16, device="cuda")
    dense = [torch.randn(n, k, dtype=torch.float16, device="cuda") for _ in range(timing.copies_for(n * k * 2))]
    weights = dense if name == "fp16" else [quantize(dense[0], "int4") for _ in range(copies)]
    out = x.new_empty(m, n)
    problems = [capi.problem(x, weight, out) for weight in weights]

    ranked = capi.list_plans(problems[0])
    plans = {"proven": next(plan for plan in ranked if plan["family"] not in UNPROVEN_FAMILIES)}
    if ranked[0]["family"] in UNPROVEN_FAMILIES and not ranked[0]["prefer_cublas"]:
        plans["unproven"] = ranked[0]

    def ours(plan: str) -> timing.Call:
        return lambda i: capi.gemm(problems[i], capi.Options(plan=plan, constant_weight=True))

    calls: dict[str, timing.Call] = {"pytorch": lambda i: F.linear(x, dense[i % len(dense)])}
    calls |= {role: ours(plan["plan"]) for role, plan in plans.items() if is_right(plan["kernel"])}
    return {
        "us": timing.chain(calls, copies, rounds=3),
        "kernels": {role: plan["kernel"] for role, plan in plans.items()},
        "default": "pytorch" if plans["proven"]["prefer_cublas"] else "proven",
    }
