"""What both sweeps do with a list of plans: check them, and time them in a chain."""

from abc import ABC, abstractmethod
from statistics import median

import torch
from torch import Tensor

from hotgemm._bench import timing


class Rig(ABC):
    """Operands on the GPU. A call writes `out`, which should come within `tolerance` of `expected`."""

    out: Tensor
    expected: Tensor
    tolerance: float

    @abstractmethod
    def call(self, plan: str, constant_weight: bool = False) -> timing.Call: ...

    def wrong(self, plans: list[str]) -> list[str]:
        errors = []
        for plan in plans:
            self.out.fill_(torch.nan)
            self.call(plan)(0)
            errors.append(torch.linalg.vector_norm(self.out - self.expected, dtype=torch.float32))
        allowed = self.tolerance * torch.linalg.vector_norm(self.expected, dtype=torch.float32)
        return [plan for plan, right in zip(plans, (torch.stack(errors) < allowed).tolist(), strict=True) if not right]

    def short_chains(self, plans: list[str], launches: int) -> dict[str, float]:
        """Cheaper than `timing.chain`: each plan takes up the rotation of weights where the one before left it."""
        calls = {
            plan: lambda i, call=self.call(plan, constant_weight=True), first=turn * launches: call(first + i)  # noqa: B008
            for turn, plan in enumerate(plans)
        }
        graphs = list(timing.capture(calls, list(range(launches))).values())
        rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)] for _ in range(4)]
        for marks in rounds:
            marks[0].record()
            for graph, mark in zip(graphs, marks[1:], strict=True):
                graph.replay()
                mark.record()
        torch.cuda.synchronize()
        return {
            plan: 1e3 * median(marks[turn].elapsed_time(marks[turn + 1]) for marks in rounds[1:]) / launches
            for turn, plan in enumerate(plans)
        }
