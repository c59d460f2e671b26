"""Runs the kernels that only a layer of experts with a lone token reaches, and compares every bit."""

import functools
from collections.abc import Callable, Iterator

import torch

from .._ops import capi
from . import operands
from .operands import Kind

EXPERTS, HIDDEN, INTERMEDIATE = 3, 1056, 544
_SLOTS = {2: 0.5, 0: 0.25}  # each expert's weight


def trials(kind: Kind, device: str) -> Iterator[tuple[str, Callable[[], str | None]]]:
    """As `kernels.trials` gives them."""
    if kind.format != "int4":
        return
    layer = _Layer(kind, device)
    plans: dict[str, dict[object, str]] = {}
    for plan in capi.list_plans(layer.problem):
        for product in (plan["gate_up"], plan["down"]):
            if product["family"] == "gemv":
                path = plan["gate_up"]["split"] > 1, plan["down"]["split"] > 1
                plans.setdefault(product["kernel"], {}).setdefault(path, plan["plan"])
    for kernel, paths in plans.items():
        yield kernel, functools.partial(layer.fault_in, list(paths.values()))


class _Layer:
    def __init__(self, kind: Kind, device: str) -> None:
        x = operands.tokens(kind, 1, HIDDEN, device) / 16  # which keeps the second product within fp16's range
        up, up_values = operands.weight(kind, EXPERTS, INTERMEDIATE, HIDDEN, device=device)
        down, down_values = operands.weight(kind, EXPERTS, HIDDEN, INTERMEDIATE, device=device)
        ids, weights = torch.tensor([[*_SLOTS]], device=device), torch.tensor([[*_SLOTS.values()]], device=device)

        hidden = (x.double() @ up_values[ids[0]].mT).relu().to(x.dtype)
        results = (hidden.double() @ down_values[ids[0]].mT).to(x.dtype)
        self.expected = (weights.double() @ results[:, 0].double()).to(x.dtype)
        self.out = torch.empty_like(x)
        self.operands = x, up, down, ids, weights  # the problem holds bare pointers
        self.problem = capi.experts_problem(*self.operands, self.out, activation="relu")

    def fault_in(self, plans: list[str]) -> str | None:
        for plan in plans:
            self.out.fill_(torch.nan)
            capi.gemm(self.problem, capi.Options(plan=plan, constant_weight=True))
            if wrong := int((self.out != self.expected).sum()):
                return f"{wrong} wrong values in a layer of experts with one token, under the plan {plan}"
        return None
