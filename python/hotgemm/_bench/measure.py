"""Times one case's contenders under each protocol."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from . import contenders, experts_contenders, roofline, timing
from .case import Case
from .experts_case import ExpertsCase
from .timing import Call

OURS = "hotgemm"
PROTOCOLS = {
    "cold": "one call after a flush of L2",
    "chain": "calls back to back in a CUDA graph, weights from DRAM",
}

_LONG_FLOPS = 10**11  # from here on, a few rounds take long and already agree


@dataclass(frozen=True)
class Result:
    case: Case | ExpertsCase
    protocol: str
    microseconds: dict[str, float]  # by contender
    roofline_microseconds: float | None = None  # for experts

    @property
    def teraflops(self) -> float:
        return self.case.flops / self.microseconds[OURS] / 1e6

    @property
    def terabytes_per_second(self) -> float:
        return self.case.bytes_moved / self.microseconds[OURS] / 1e6

    @property
    def speedups(self) -> dict[str, float]:
        return {name: time / self.microseconds[OURS] for name, time in self.microseconds.items() if name != OURS}

    @property
    def speedup(self) -> float:
        """Over the fastest opponent, of which there must be one."""
        return min(self.speedups.values())

    @property
    def of_roofline(self) -> float | None:
        return self.roofline_microseconds and self.roofline_microseconds / self.microseconds[OURS]


@dataclass
class Run:
    """All that a benchmark has found so far."""

    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def measure(self, case: Case | ExpertsCase, protocols: Sequence[str], device: str = "cuda") -> None:
        try:
            with _field(case, device) as entered:
                self.notes += [note for note in entered.notes if note not in self.notes]
                least = roofline.microseconds(case) if isinstance(case, ExpertsCase) else None
                for protocol in protocols:
                    times = _race(entered, protocol, case.flops > _LONG_FLOPS)
                    self.results.append(Result(case, protocol, times, least))
        except torch.OutOfMemoryError:
            self.failures.append(f"{case}: does not fit in the GPU's memory")
        except contenders.WrongResultError as error:
            self.failures.append(f"{case}: {error}")
        torch.cuda.empty_cache()  # the memory of dead graphs cannot be reclaimed during a later capture


def _field(case: Case | ExpertsCase, device: str) -> AbstractContextManager[contenders.Field]:
    if isinstance(case, ExpertsCase):
        return experts_contenders.experts(case, device)
    return (contenders.quantized if case.format else contenders.dense)(case, device)


def _race(entered: contenders.Field, protocol: str, is_long: bool) -> dict[str, float]:
    def time(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
        return timing.cold(calls, rounds) if protocol == "cold" else timing.chain(calls, entered.copies, rounds)

    def fastest(algorithms: list[Call]) -> Call:
        if len(algorithms) == 1:
            return algorithms[0]
        heat = time({str(i): call for i, call in enumerate(algorithms)}, 1 if is_long else 3)
        return algorithms[int(min(heat, key=heat.__getitem__))]

    # Each winner is timed afresh, since the least of many noisy times is too low.
    finalists = {name: fastest(algorithms) for name, algorithms in entered.opponents.items()}
    return time({OURS: entered.ours[protocol], **finalists}, 5 if is_long else 9)
