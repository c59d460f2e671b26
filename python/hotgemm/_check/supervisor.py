"""Runs the worker under deadlines. After a hang or a fault, a fresh one goes on with the next step."""

import contextlib
import dataclasses
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

WORKER = (sys.executable, "-m", "hotgemm._check.worker")

_MOST_FATAL_STEPS = 2  # in one family, since each costs the start of a process


class Deadlines(NamedTuple):
    """In seconds."""

    total: float = 110
    step: float = 10


@dataclasses.dataclass
class Progress:
    results: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # by step; "fault" says what is wrong
    abandoned: list[str] = dataclasses.field(default_factory=list)  # families
    unfinished: str | None = None  # why

    def is_right(self, kernel: str) -> bool:
        return self.results.get(kernel) == {"fault": None}


def family_of(step: str) -> str:
    """A kernel's family, or else "preparing" or "timing"."""
    return step.split()[0].removeprefix("grouped_").split("_")[0]


def run(deadlines: Deadlines, on_step: Callable[[str], object], command: Sequence[str] = WORKER) -> Progress:
    progress, end = Progress(), time.monotonic() + deadlines.total
    fatal: list[str] = []
    while step := _run_worker(command, progress, deadlines.step, end, on_step):
        fatal.append(family_of(step))
        if fatal.count(fatal[-1]) == _MOST_FATAL_STEPS:
            progress.abandoned.append(fatal[-1])
    return progress


def _run_worker(
    command: Sequence[str], progress: Progress, patience: float, end: float, on_step: Callable[[str], object]
) -> str | None:
    """Returns the step that was the worker's end, if there is any point in starting another."""
    environment = os.environ | {"HOTGEMM_UNPROVEN_KERNELS": "1"}
    with tempfile.TemporaryFile("w+") as given, tempfile.TemporaryFile("w+", errors="replace") as errors:
        json.dump(dataclasses.asdict(progress), given)
        given.seek(0)
        worker = subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=errors, env=environment)
        messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=_read, args=(worker.stdout, messages), daemon=True).start()
        step = None
        try:
            while True:
                # Preparing takes the CPU, whose speed is unknown, and launches only a few small kernels.
                limit = end - time.monotonic()
                if step is not None:
                    limit = min(limit, patience * (3 if family_of(step) == "preparing" else 1))
                try:
                    message = messages.get(timeout=max(limit, 0))
                except queue.Empty:
                    if time.monotonic() >= end:
                        progress.unfinished = "the time ran out" + (f" during {step}" if step else "")
                        return None
                    message = {"failed": f"it hung: no answer in {limit:.0f} s"}
                if "started" in message:
                    on_step(step := message["started"])
                elif "ended" in message:
                    progress.results[message["ended"]], step = message["result"], None
                elif "finished" in message:
                    return None
                else:
                    fault = message.get("failed") or _last_words(worker, errors)
                    if step is None:
                        progress.unfinished = fault
                    else:
                        progress.results[step] = {"fault": fault}
                    return step
        finally:
            worker.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # the driver may hold on to a process that hangs
                worker.wait(patience)


def _read(lines: IO[bytes], messages: "queue.SimpleQueue[dict[str, Any]]") -> None:
    """An empty message marks the end."""
    with lines:
        for line in lines:
            if line.startswith(b'{"') and line.endswith(b"}\n"):  # libraries may print too
                messages.put(json.loads(line))
    messages.put({})


def _last_words(worker: "subprocess.Popen[bytes]", errors: IO[str]) -> str:
    with contextlib.suppress(subprocess.TimeoutExpired):
        worker.wait(2)
    errors.seek(0)
    last = errors.read().strip().rpartition("\n")[2]
    return f"the process ended with status {worker.returncode}" + (f": {last}" if last else "")
