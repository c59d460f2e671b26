"""`hotgemm explain`."""

from typing import Annotated, Any

import typer
from torch import Tensor

import hotgemm

from .._bench import spelling
from .._bench.case import Case
from .._bench.experts_case import ExpertsCase
from . import disassembly, machine, output

_EXPERTS_HELP = "A layer of experts in place of N and K, such as 128x8x2048x768."


def explain(
    sizes: Annotated[list[str], typer.Argument(metavar="M N K", help="Tokens, the weight's rows, its columns.")],
    dtype: Annotated[str, typer.Option(help="fp16, bf16, tf32 or fp32.")] = "fp16",
    layout: Annotated[str, typer.Option(help="nt (as in linear), nn, tn or tt.")] = "nt",
    weight_format: Annotated[str, typer.Option("--format", help="dense, or a low-bit format such as int4.")] = "dense",
    experts: Annotated[str | None, typer.Option(metavar="ExKxHxI", help=_EXPERTS_HELP)] = None,
    card: Annotated[str | None, typer.Option(help="A card's name. Default: this GPU, or else H100.")] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print the chosen kernel's PTX.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Print the chosen kernel's machine code.")] = False,
    json: output.JsonFlag = False,
) -> None:
    """Show which kernel computes a product, and why."""
    if ptx + sass + json > 1:
        raise ValueError("give only one of --ptx, --sass and --json")
    if card is None and machine.why_no_gpu():
        card = machine.CARD_WITHOUT_GPU
    sides, dtype, format_name = spelling.sides(sizes), spelling.dtype(dtype), spelling.weight_format(weight_format)
    if experts is None:
        if len(sides) != 3:
            raise ValueError(f"expected the three sizes M N K, such as 16 4096 14336, got {' '.join(sizes)}")
        m, n, k = sides
        chosen = plan(Case(m, n, k, dtype, spelling.layout(layout), format=format_name), card)
        products = [chosen]
    else:
        if len(sides) != 1:
            raise ValueError(f"with --experts, expected the number of tokens alone, got {' '.join(sizes)}")
        chosen = plan(ExpertsCase(sides[0], *spelling.experts(experts), dtype=dtype, format=format_name), card)
        products = [chosen["gate_up"], chosen["down"]]
    if ptx or sass:
        for kernel in dict.fromkeys(product["plan"].split()[0] for product in products):
            print((disassembly.ptx if ptx else disassembly.sass)(kernel))
    else:
        output.print_record(chosen, json)


def plan(case: Case | ExpertsCase, card: str | None) -> dict[str, Any]:
    def stored(weight: Tensor) -> Tensor | hotgemm.QuantizedWeight:
        return hotgemm.quantize(weight, case.format) if case.format else weight

    try:
        if isinstance(case, ExpertsCase):
            x, gate_up, down, weights = case.operands("meta")
            operands = x, stored(gate_up), stored(down), weights.int(), weights
            return hotgemm.explain_experts(*operands, activation=case.activation, card=card)
        with case.precision():
            x, weight = case.operands("meta")
            return hotgemm.explain(x, stored(weight), card=card)
    except RuntimeError as refusal:  # nothing runs, so the cause is an argument
        raise ValueError(refusal) from None
