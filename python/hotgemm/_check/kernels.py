"""Runs every kernel that the planner offers on this card, in each way that it launches it, and compares every bit."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._linear import Weight
from .._ops import capi
from . import lone_token, operands
from .operands import Kind

# No tile divides N or K, and K has more steps than the longest ring has stages.
N, K = 392, 8520
_GEMV_K = 8544  # that family takes only multiples of 32
EXPERTS = 3

_GUARD = 7.5  # fills the memory round an output
_HEAD_START_CLOCKS = 500_000  # in which the host enqueues a whole chain, so that its kernels overlap
# A plan with any of these fields takes another path through its kernel, so each combination is run.
_PATH_FIELDS = {"split", "share_x", "share_weight", "fused_prologue", "reduction_buffer"}

Plan = dict[str, Any]


class Launch(NamedTuple):
    m: int
    plan: str
    sm_limit: int  # at 1, a block goes through several tiles


def trials(kind: Kind, grouped: bool, device: str) -> Iterator[tuple[str, Callable[[], str | None]]]:
    """Each kernel's name, and a function that runs it and says what is wrong, if anything is."""
    if grouped and kind.dtype is torch.float32:
        return
    yield from _Products(kind, grouped, device, K).trials()
    if grouped:
        yield from lone_token.trials(kind, device)
    elif kind.format == "int4":
        yield from _Products(kind, grouped, device, _GEMV_K).trials("gemv")


class _Products:
    def __init__(self, kind: Kind, grouped: bool, device: str, k: int) -> None:
        self.kind, self.grouped, self.device, self.k = kind, grouped, device, k
        self.shape = (EXPERTS, N, k) if grouped else (N, k)
        self.bias = operands.whole(*self.shape[:-1], dtype=kind.dtype, device=device)
        self.zeros = torch.zeros(k, 64, dtype=kind.dtype, device=device)
        self.weight: Weight
        self.weight, self.values = operands.weight(kind, *self.shape, device=device)

    def trials(self, prefix: str = "") -> Iterator[tuple[str, Callable[[], str | None]]]:
        for kernel, launches in sorted(self.launches().items()):
            if kernel.startswith(prefix):
                yield kernel, functools.partial(self.fault_in, launches)

    def launches(self) -> dict[str, list[Launch]]:
        """For each path through each kernel, the planner's best plan at the M that best fills one tile."""
        offered = [
            (Launch(m, plan["plan"], sm_limit), plan)
            for m, portable, sm_limit in itertools.product(self._token_counts(), (False, True), (0, 1))
            for plan in self._plans(m, portable, sm_limit)
        ]
        found: dict[str, dict[object, Launch]] = {}
        for launch, plan in sorted(offered, key=lambda each: abs(each[0].m - each[1]["tile"][1])):
            fields = frozenset(word.split("=")[0] for word in launch.plan.split())
            found.setdefault(plan["kernel"], {}).setdefault((launch.sm_limit, fields & _PATH_FIELDS), launch)
        return {kernel: list(paths.values()) for kernel, paths in found.items()}

    def fault_in(self, launches: list[Launch]) -> str | None:
        counts = torch.stack([self._count_wrong(launch) for launch in launches]).tolist()
        for launch, wrong in zip(launches, counts, strict=True):
            if wrong:
                return f"{wrong} wrong values at M={launch.m}, N={N}, K={self.k} under the plan {launch.plan}"
        return None

    def _token_counts(self) -> list[int]:
        """One token, and a few less than each of the format's kernels takes."""
        if self.grouped:
            return [300]
        name = self._plans(1)[0]["kernel"].split("_")[1]
        sizes = [each.split("_")[2].split("x") for each in capi.build_info()["kernels"] if each.split("_")[1] == name]
        return sorted({1} | {int(size[min(len(size) - 1, 1)]) - 3 for size in sizes})

    def _plans(self, m: int, portable: bool = False, sm_limit: int = 0) -> list[Plan]:
        x, out = (torch.empty(m, columns, dtype=self.kind.dtype, device=self.device) for columns in (self.k, N))
        problem = self._problem(x, out, self._offsets(m), None)
        return capi.list_plans(
            problem, capi.Options(allow_tf32=self.kind.allow_tf32, portable=portable, sm_limit=sm_limit)
        )

    def _ends(self, m: int) -> list[int]:
        return [m // 30, m // 30, m]  # the second expert has no tokens

    def _offsets(self, m: int) -> Tensor | None:
        return torch.tensor(self._ends(m), device=self.device) if self.grouped else None

    def _problem(self, x: Tensor, out: Tensor, offsets: Tensor | None, residual: Tensor | None) -> capi.AnyProblem:
        if offsets is not None:
            return capi.grouped_problem(x, self.weight, offsets, out, bias=self.bias)
        return capi.problem(x, self.weight, out, bias=self.bias, residual=residual)

    def _exact(self, x: Tensor) -> Tensor:
        if not self.grouped:
            return x.double() @ self.values.T + self.bias
        parts = x.double().tensor_split(self._ends(len(x))[:-1])
        return torch.cat([part @ self.values[e].T + self.bias[e] for e, part in enumerate(parts)])

    def _count_wrong(self, launch: Launch) -> Tensor:
        """A chain of four: a product writes x, the kernel runs twice, and a last product overwrites x."""
        m, dtype = launch.m, self.kind.dtype
        source, offsets = operands.tokens(self.kind, m, self.k, self.device), self._offsets(m)
        x, nothing = torch.full_like(source, torch.nan), source.new_zeros(m, 64)
        memory = torch.full((2, m + 2, N + 8), _GUARD, dtype=dtype, device=self.device)
        expected = memory.clone()
        first, second = memory[:, 1:-1, :N]
        exact = self._exact(source)
        expected[0, 1:-1, :N] = exact
        expected[1, 1:-1, :N] = exact if self.grouped else exact + exact.to(dtype)

        forced = capi.Options(
            plan=launch.plan, sm_limit=launch.sm_limit, allow_tf32=self.kind.allow_tf32, constant_weight=True
        )
        chain = [
            (capi.problem(nothing, self.zeros, x, residual=source), None),
            (self._problem(x, first, offsets, None), forced),
            (self._problem(x, second, offsets, first), forced),
            (capi.problem(nothing, self.zeros, x), None),
        ]
        if x.is_cuda:
            torch.cuda._sleep(_HEAD_START_CLOCKS)
        for problem, options in chain:
            capi.gemm(problem, options)
        return (memory != expected).sum()
