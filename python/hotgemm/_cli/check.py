"""`hotgemm check`."""

import dataclasses
import os
from typing import Annotated

import typer

from .._check import report, supervisor
from . import machine, output


def check(
    seconds: Annotated[int, typer.Option(min=1, help="Stop after this long.")] = 110,
    json: output.JsonFlag = False,
) -> None:
    """Run every kernel that this GPU can take, time it against PyTorch, and print a report."""
    if obstacle := machine.why_no_gpu():
        raise RuntimeError(f"check needs a GPU, but {obstacle}")
    described = machine.describe()
    about = {key: described[key] for key in ("gpu", "hotgemm", "built_with_cuda", "driver_cuda", "torch", "python")}
    about["posing_as"] = os.environ.get("HOTGEMM_POSE_AS")
    with output.console(stderr=True).status("starting") as status:
        progress = supervisor.run(supervisor.Deadlines(total=seconds), status.update)
    if json:
        verdict = {"faults": report.faults(progress), "advice": report.advice(progress)}
        output.print_json({"machine": about, **verdict, **dataclasses.asdict(progress)})
    else:
        print(report.text(progress, about))
    if report.faults(progress):
        raise typer.Exit(1)
