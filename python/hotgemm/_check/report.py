"""What the check found, as Markdown that also reads well in a terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

from .speed import UNPROVEN_FAMILIES
from .supervisor import Progress, family_of

_VARIABLE = "HOTGEMM_UNPROVEN_KERNELS"
_LEAST_GAIN, _WORST_LOSS = 1.03, 0.9


def faults(progress: Progress) -> list[str]:
    found = [f"{step}: {result['fault']}" for step, result in progress.results.items() if result.get("fault")]
    found += [f"{family}: given up after repeated hangs or faults" for family in progress.abandoned]
    return found + ([f"the check did not finish: {progress.unfinished}"] if progress.unfinished else [])


def advice(progress: Progress) -> str:
    """Whether to switch the unproven kernels on."""
    unproven = [step for step in progress.results if family_of(step) in UNPROVEN_FAMILIES]
    if not all(map(progress.is_right, unproven)):
        return f"Leave {_VARIABLE} unset: its kernels fail on this card."
    # Timing runs the unproven kernels too, and a format that could not be prepared has had none of its kernels run.
    failed = {family_of(step) for step, result in progress.results.items() if result.get("fault")}
    if progress.unfinished or failed & {"preparing", "timing"}:
        return f"Leave {_VARIABLE} unset: the check did not finish."
    if not unproven:
        return f"{_VARIABLE} changes nothing on this card."
    gains = [
        each["us"][each["default"]] / each["us"]["unproven"]
        for each in _timings(progress).values()
        if each["us"].keys() >= {"unproven", each["default"]}
    ]
    if not gains:
        return f"Leave {_VARIABLE} unset: its kernels are right, but none was timed."
    speed = f"run at {geometric_mean(gains):.2f} times the default's speed, and {min(gains):.2f} at worst"
    if geometric_mean(gains) >= _LEAST_GAIN and min(gains) >= _WORST_LOSS:
        return f"Set {_VARIABLE}=1: its kernels are right, and {speed}."
    return f"Leave {_VARIABLE} unset: its kernels are right, but {speed}."


def text(progress: Progress, machine: Mapping[str, Any]) -> str:
    problems = faults(progress)
    sections = [
        [f"- {key.replace('_', ' ')}: {value}" for key, value in machine.items() if value],
        _table(("family", "kernels run", "right"), list(_families(progress))),
        _table(
            ("format, MxNxK", "PyTorch fp16, us", "kernel", "speed-up", "unproven", "default"), list(_speeds(progress))
        ),
        ["FAILED:", *(f"- {problem}" for problem in problems)] if problems else ["PASSED: every result was exact."],
        [advice(progress)],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _families(progress: Progress) -> Iterator[Sequence[object]]:
    kernels = [step for step in progress.results if " " not in step]
    right = Counter(map(family_of, filter(progress.is_right, kernels)))
    for family, count in sorted(Counter(map(family_of, kernels)).items()):
        yield family, count, right[family]


def _timings(progress: Progress) -> dict[str, dict[str, Any]]:
    return {step.removeprefix("timing "): result for step, result in progress.results.items() if "us" in result}


def _speeds(progress: Progress) -> Iterator[Sequence[object]]:
    for product, result in _timings(progress).items():
        us = result["us"]
        proven, unproven = (f"{us['pytorch'] / us[role]:.2f}" if role in us else "" for role in ("proven", "unproven"))
        default = "PyTorch" if result["default"] == "pytorch" else "hotgemm"
        yield product, f"{us['pytorch']:.1f}", result["kernels"]["proven"], proven, unproven, default


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Leaves out a column that is empty."""
    columns = [
        [head, "---", *map(str, cells)] for head, *cells in zip(heads, *rows, strict=True) if any(map(str, cells))
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return [f"| {' | '.join(row)} |" for row in zip(*padded, strict=True)]
