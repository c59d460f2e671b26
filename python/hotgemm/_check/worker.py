"""The child process that runs the kernels. A fault ruins its CUDA context, and nothing can interrupt a hang.

It reads a `Progress` from standard input, and prints a line of JSON as each step starts and ends.
"""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import kernels, operands, speed
from .supervisor import Progress, family_of


def work(progress: Progress, device: str = "cuda") -> None:
    def step(name: str, run: Callable[[], dict[str, Any]]) -> None:
        if name not in progress.results and family_of(name) not in progress.abandoned:
            _tell(started=name)
            progress.results[name] = run()
            _tell(ended=name, result=progress.results[name])

    def verdict(trial: Callable[[], str | None]) -> dict[str, Any]:
        return {"fault": trial()}

    torch.manual_seed(0)
    for kind in operands.kinds():
        for grouped in (False, True):
            stage = f"preparing {kind}{' experts' if grouped else ''} for {str(kind.dtype).removeprefix('torch.')}"
            if stage in progress.results or family_of(stage) in progress.abandoned:
                continue
            _tell(started=stage)
            for kernel, trial in kernels.trials(kind, grouped, device):
                step(kernel, functools.partial(verdict, trial))
            _tell(ended=stage, result={})
    for product in speed.PRODUCTS:
        step(f"timing {product}", functools.partial(speed.measure, product, progress.is_right))
    _tell(finished=True)


def _tell(**message: object) -> None:
    print(json.dumps(message), flush=True)


def main() -> None:
    try:
        work(Progress(**json.load(sys.stdin)))
    except (RuntimeError, ValueError) as error:
        _tell(failed=str(error).strip().split("\n")[0])


if __name__ == "__main__":
    main()
