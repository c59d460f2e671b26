"""Results as tables and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from .case import Case
from .measure import OURS, PROTOCOLS, Result


def as_json(result: Result) -> dict[str, Any]:
    return asdict(result.case) | {
        "protocol": result.protocol,
        "microseconds": result.microseconds,
        "teraflops": result.teraflops,
        "terabytes_per_second": result.terabytes_per_second,
        "speedups": result.speedups,
    }


def tables(results: Sequence[Result]) -> Iterator[RenderableType]:
    """A table and a verdict for each protocol and kind of case."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.protocol, result.case.kind), []).append(result)
    for (protocol, kind), group in groups.items():
        yield Text(f"\n{kind}, {protocol}: {PROTOCOLS[protocol]}", style="bold")
        yield _times(group)
        yield _verdict(group)


def plans(planned: Sequence[tuple[Case, dict[str, Any]]]) -> Table:
    table = _table("M", Column("kernel", overflow="fold"), "split", "blocks")
    for case, plan in planned:
        table.add_row(
            weight_label(case, with_type=True), str(case.m), plan["kernel"], str(plan["split"]), str(plan["blocks"])
        )
    return table


def weight_label(case: Case, with_type: bool = False) -> str:
    return f"{case.layer} {case.n}x{case.k} {case.kind if with_type else ''}".strip()


def _times(results: Sequence[Result]) -> Table:
    opponents = list(dict.fromkeys(name for result in results for name in result.speedups))
    table = _table("M", "us", "TFLOP/s", "TB/s", *(f"vs {name}" for name in opponents))
    previous = None
    for result in results:
        weight = weight_label(result.case)
        table.add_row(
            weight if weight != previous else "",
            str(result.case.m),
            f"{result.microseconds[OURS]:.1f}",
            f"{result.teraflops:.1f}",
            f"{result.terabytes_per_second:.2f}",
            *(_speedup(result.speedups.get(name)) for name in opponents),
        )
        previous = weight
    table.add_section()
    means = (geometric_mean(r.speedups[name] for r in results if name in r.speedups) for name in opponents)
    table.add_row("geometric mean", "", "", "", "", *map(_speedup, means))
    return table


def _table(*columns: str | Column) -> Table:
    """Strings head numeric columns, which are never cut short."""
    made = (Column(c, justify="right", overflow="fold") if isinstance(c, str) else c for c in columns)
    first = Column("weight (NxK)", overflow="fold")
    return Table(first, *made, box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)


def _is_loss(speedup: float) -> bool:
    return round(speedup, 2) < 1  # as printed


def _speedup(value: float | None) -> Text:
    if value is None:
        return Text("-")
    return Text(f"loss {value:.2f}x", style="red") if _is_loss(value) else Text(f"{value:.2f}x", style="green")


def _verdict(results: Sequence[Result]) -> Text:
    losses = sum(_is_loss(result.speedup) for result in results)
    mean = geometric_mean(result.speedup for result in results)
    worst = min(results, key=lambda result: result.speedup)
    return Text(
        f"Against each row's fastest opponent: {mean:.2f}x, slower in {losses} of {len(results)}.\n"
        f"Worst: {worst.speedup:.2f}x at {worst.case}."
    )
