"""Times GPU calls side by side, with their weights coming from DRAM as they do in a real model.

Calls are replayed from CUDA graphs, so the host's speed is not measured, and the contenders take turns, so a drifting
clock favours none of them.
"""

import contextlib
import functools
import gc
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from statistics import median
from typing import NamedTuple

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

Call = Callable[[int], object]
"""Enqueues one product on the current stream, with the weight copy that has this index."""

_ROTATION_BYTES = 200 * 2**20  # a Hopper card has at most 60 MB of L2
_MOST_COPIES = 1024  # tiny weights would need graphs of a million nodes
_FLUSH_BYTES = 128 * 2**20
_FLUSH_KERNEL = "bitwise_not"
_SHORTEST_CHAIN = 12
_TRACE_ATTEMPTS = 3


class Activity(NamedTuple):
    """A kernel, memset or copy that the profiler saw on the GPU."""

    start_ns: int
    end_ns: int
    name: str


def copies_for(weight_bytes: int) -> int:
    """The number of weight copies that a chain must cycle through for each to have left L2 before its next use."""
    return min(max(math.ceil(_ROTATION_BYTES / weight_bytes), 3), _MOST_COPIES)


def copies_for_experts(call_bytes: int, routings: int) -> int:
    """The same for a layer with this many routings that share no expert. A large layer needs no second copy."""
    return math.ceil(min(_ROTATION_BYTES / call_bytes, _MOST_COPIES) / routings)


def cold(calls: Mapping[str, Call], rounds: int = 9) -> dict[str, float]:
    """Median microseconds of one call on a flushed L2, from the start of its first kernel to the end of its last."""
    graphs = capture(calls, [0])
    for _ in range(_TRACE_ATTEMPTS):
        spans = cold_spans(list(graphs.values()) * rounds)
        if len(spans) == len(graphs) * rounds:  # else the profiler lost a record, and spans cannot be matched to names
            return {name: median(spans[turn :: len(graphs)]) for turn, name in enumerate(graphs)}
    raise RuntimeError(
        f"the profiler recorded {len(spans)} of {len(graphs) * rounds} calls; is another profiler attached to the GPU?"
    )


def chain(calls: Mapping[str, Call], copies: int, rounds: int = 7, *, captured: bool = True) -> dict[str, float]:
    """Median microseconds a call when calls follow each other without a gap, each on the next weight copy.

    If they are not `captured`, the host launches each, and the slower of the host and the GPU sets the pace.
    """
    indices = list(range(copies)) * math.ceil(_SHORTEST_CHAIN / copies)
    queue: list[tuple[str, Callable[[], None]]]
    if captured:
        queue = [(name, graph.replay) for name, graph in capture(calls, indices).items()]
    else:
        queue = [(name, functools.partial(_launch, call, indices)) for name, call in calls.items()]
    for _, replay in queue:  # a graph's first launch also uploads it, and the clocks need time to settle
        replay()
        replay()
    stopwatches: dict[str, list[Callable[[], float]]] = {name: [] for name in calls}
    for _ in range(rounds):
        queue = queue[1:] + queue[:1]
        for name, replay in queue:
            stopwatches[name].append(_time_replay(replay))
    torch.cuda.synchronize()
    return {name: median(read() for read in reads) / len(indices) for name, reads in stopwatches.items()}


def capture(calls: Mapping[str, Call], indices: list[int]) -> dict[str, torch.cuda.CUDAGraph]:
    """A graph for each contender. `torch.cuda.graph` would synchronize and empty the caches for each one."""
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    pool = torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())), _no_garbage_collection():
        for call in calls.values():
            call(0)  # whatever is set up on first use must not be captured
        torch.cuda.synchronize()
        for name, call in calls.items():
            graphs[name].capture_begin(pool=pool)
            try:
                _launch(call, indices)
            finally:
                graphs[name].capture_end()
    torch.cuda.synchronize()
    return graphs


def cold_spans(graphs: Iterable[torch.cuda.CUDAGraph]) -> list[float]:
    """The microseconds of each graph on a flushed L2. The list is short if the profiler lost a record."""
    return _spans_between_flushes(_trace(graphs))


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One stream for all captures, since PyTorch keeps a cuBLAS workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Destroying an old graph in the middle of a capture would invalidate it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _launch(call: Call, indices: list[int]) -> None:
    for index in indices:
        call(index)


def _time_replay(replay: Callable[[], None]) -> Callable[[], float]:
    """Enqueues a timed replay. The result gives its microseconds once the device has been synchronized."""
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replay()  # keeps the GPU busy while the host launches the replay that counts
    before.record()
    replay()
    after.record()
    return lambda: 1e3 * before.elapsed_time(after)


def _trace(graphs: Iterable[torch.cuda.CUDAGraph]) -> list[Activity]:
    """Replays each graph after a flush of L2, and returns all that ran on the GPU."""
    flushed = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each session logs its start and its end
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    with profile(activities=[ProfilerActivity.CUDA]) as session:
        for graph in graphs:
            flushed.bitwise_not_()
            graph.replay()
        torch.cuda.synchronize()
    assert session.profiler is not None
    # `session.events()` would first build a call tree, which takes far longer than the measurement.
    events = session.profiler.kineto_results.events()
    return [Activity(e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type() == DeviceType.CUDA]


def _spans_between_flushes(activities: Iterable[Activity]) -> list[float]:
    """Microseconds from the first start to the last end of the work that follows each flush."""
    runs: list[list[Activity]] = [[]]
    for activity in sorted(activities):
        if _FLUSH_KERNEL in activity.name:
            runs.append([])
        else:
            runs[-1].append(activity)
    return [(max(activity.end_ns for activity in run) - run[0].start_ns) / 1e3 for run in runs[1:] if run]
