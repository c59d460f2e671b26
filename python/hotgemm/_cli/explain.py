"""`hotgemm explain`."""

from typing import Annotated, Any

import typer

import hotgemm

from .._bench import spelling
from .._bench.case import Case
from . import disassembly, machine, output


def explain(
    sizes: Annotated[list[str], typer.Argument(metavar="M N K", help="Tokens, the weight's rows, its columns.")],
    dtype: Annotated[str, typer.Option(help="fp16, bf16, tf32 or fp32.")] = "fp16",
    layout: Annotated[str, typer.Option(help="nt (as in linear), nn, tn or tt.")] = "nt",
    weight_format: Annotated[str, typer.Option("--format", help="dense, or a low-bit format such as int4.")] = "dense",
    card: Annotated[str | None, typer.Option(help="A card's name. Default: this GPU, or else H100.")] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print the chosen kernel's PTX.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Print the chosen kernel's machine code.")] = False,
    json: output.JsonFlag = False,
) -> None:
    """Show which kernel computes a product, and why."""
    if ptx + sass + json > 1:
        raise ValueError("give only one of --ptx, --sass and --json")
    sides = spelling.sides(sizes)
    if len(sides) != 3:
        raise ValueError(f"expected the three sizes M N K, such as 16 4096 14336, got {' '.join(sizes)}")
    m, n, k = sides
    if card is None and machine.why_no_gpu():
        card = machine.CARD_WITHOUT_GPU
    case = Case(m, n, k, spelling.dtype(dtype), spelling.layout(layout), format=spelling.weight_format(weight_format))
    chosen = plan(case, card)
    if ptx or sass:
        print((disassembly.ptx if ptx else disassembly.sass)(chosen["kernel"]))
    else:
        output.print_record(chosen, json)


def plan(case: Case, card: str | None) -> dict[str, Any]:
    try:
        with case.precision():
            x, weight = case.operands("meta")
            return hotgemm.explain(x, hotgemm.quantize(weight, case.format) if case.format else weight, card=card)
    except RuntimeError as refusal:  # nothing runs, so the cause is an argument
        raise ValueError(refusal) from None
