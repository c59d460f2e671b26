"""`hotgemm export-solution`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from .._integrations.flashinfer_bench import definition, record


def export_solution(
    source: Annotated[Path, typer.Argument(metavar="DEFINITION.json", help="A FlashInfer-Bench GEMM definition.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    python: Annotated[bool, typer.Option("--python", help="Call the installed package, and ship no source.")] = False,
    author: Annotated[str, typer.Option(help="The solution's author.")] = "hotgemm",
    unproven_kernels: Annotated[
        bool, typer.Option("--unproven-kernels", help="Add the tcgen05 kernels. Run `hotgemm check` on the card first.")
    ] = False,
) -> None:
    """Write a FlashInfer-Bench solution: CUDA source with the kernels that the definition's N and K need."""
    if not author.strip():
        raise ValueError("--author must not be empty")
    if python and unproven_kernels:
        raise ValueError("a --python solution follows HOTGEMM_UNPROVEN_KERNELS, so it takes no --unproven-kernels")
    source, output = source.expanduser(), output and output.expanduser()
    solved = definition.read(source)
    if output and output.exists() and output.samefile(source):
        raise ValueError(f"{output} is the definition itself: name another file for the solution")
    solution = record.python(solved, author) if python else record.cuda(solved, author, unproven_kernels)
    text = json.dumps(solution, indent=2)
    if output is None:
        print(text)
    else:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text + "\n", encoding="utf-8")
