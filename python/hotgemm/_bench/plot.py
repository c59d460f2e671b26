"""Speed-up against M, as a picture. Needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from .measure import PROTOCOLS, Result

_SUFFIXES = (".png", ".svg", ".pdf")


def check_target(path: Path) -> None:
    """Finds out before the measurements whether their plot could be saved."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot expects a file name that ends in one of {', '.join(_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot: the folder {path.parent} does not exist")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None


def save(results: Sequence[Result], card: str, path: Path) -> None:
    """A panel for each protocol and a line for each weight."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for result in results:
        line = panels.setdefault(result.protocol, {}).setdefault(f"{result.case.label} {result.case.kind}", [])
        line.append((result.case.m, result.speedup))
    opponents = dict.fromkeys(name for result in results for name in result.speedups)

    figure = Figure(figsize=(1 + 5.5 * len(panels), 4.5), layout="constrained")
    figure.suptitle(f"hotgemm on {card}")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (protocol, lines) in zip(row, panels.items(), strict=True):
        for label, points in lines.items():
            axes.plot(*zip(*sorted(points), strict=True), marker="o", markersize=3, label=label)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("M (tokens)")
        axes.set_title(f"{protocol}: {PROTOCOLS[protocol]}", fontsize="medium")
        axes.grid(alpha=0.3)
    row[0].set_ylabel(f"speed-up over the best of {', '.join(opponents)}")
    row[0].legend(fontsize="small")
    figure.savefig(path, dpi=150)
