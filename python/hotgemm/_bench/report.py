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
from .experts_case import ExpertsCase
from .measure import OURS, PROTOCOLS, Result


def as_json(result: Result) -> dict[str, Any]:
    roofline = {"roofline_microseconds": result.roofline_microseconds, "of_roofline": result.of_roofline}
    return {
        **asdict(result.case),
        **(roofline if result.of_roofline else {}),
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
        if contested := [result for result in group if result.speedups]:
            yield _verdict(contested)


def plans(planned: Sequence[tuple[Case | ExpertsCase, dict[str, Any]]]) -> Table:
    table = _table("weight", "M", Column("kernel", overflow="fold"), "split", "blocks")
    for case, plan in planned:
        products = [plan["gate_up"], plan["down"]] if isinstance(case, ExpertsCase) else [plan]
        cells = ("\n".join(str(product[key]) for product in products) for key in ("kernel", "split", "blocks"))
        table.add_row(f"{case.label} {case.kind}", str(case.m), *cells)
    return table


def _times(results: Sequence[Result]) -> Table:
    opponents = list(dict.fromkeys(name for result in results for name in result.speedups))
    shares = [result.of_roofline for result in results if result.of_roofline]
    first = "ExKxHxI" if isinstance(results[0].case, ExpertsCase) else "weight (NxK)"
    roofline = ["of roofline"] if shares else []
    table = _table(first, "M", "us", "TFLOP/s", "TB/s", *roofline, *(f"vs {name}" for name in opponents))
    previous = None
    for result in results:
        table.add_row(
            result.case.label if result.case.label != previous else "",
            str(result.case.m),
            f"{result.microseconds[OURS]:.1f}",
            f"{result.teraflops:.1f}",
            f"{result.terabytes_per_second:.2f}",
            *(f"{result.of_roofline:.2f}" for _ in roofline),
            *(_speedup(result.speedups.get(name)) for name in opponents),
        )
        previous = result.case.label
    table.add_section()
    means = (geometric_mean(r.speedups[name] for r in results if name in r.speedups) for name in opponents)
    mean_share = (f"{geometric_mean(shares):.2f}" for _ in roofline)
    table.add_row("geometric mean", "", "", "", "", *mean_share, *map(_speedup, means))
    return table


def _table(first: str, *columns: str | Column) -> Table:
    """After the first, strings head numeric columns, which are never cut short."""
    made = (Column(c, justify="right", overflow="fold") if isinstance(c, str) else c for c in columns)
    labels = Column(first, overflow="fold")
    return Table(labels, *made, box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)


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
