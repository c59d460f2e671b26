"""What `accelerate` and `restore` tell."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_NAMES_SHOWN = 8


@dataclass(repr=False)
class Report:
    """The outcome of `accelerate` or `restore`, which prints as a summary.

    Attributes:
        changed: By the name of each module, what was done to it.
        left: By the name of each module or matrix, why it was left. A layer that is partly fused is in both.
        share: The part of the weights' bytes that hotgemm runs, from 0 to 1.
        bytes_before: What all weights took before the call.
        bytes_after: What they take now.
    """

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    share: float = 0.0
    bytes_before: int = 0
    bytes_after: int = 0

    def __repr__(self) -> str:
        percent = int(self.share * 1000) / 10  # rounded down, so that 100% means all
        before, after = size(self.bytes_before), size(self.bytes_after)
        summary = f"hotgemm runs {percent:g}% of the weights' bytes. They took {before}, and now take {after}."
        lines = [*_section("Changed", self.changed), *_section("Left", self.left)]
        return "\n".join([summary, *(lines or ["The model has no linear layer to change."])])


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.2f} {'KMG'[power - 1]}iB" if power else f"{nbytes} bytes"


def grouped(outcomes: dict[str, str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        groups.setdefault(outcome, []).append(name)
    return [f"{outcome} ({len(names)}): {_summary(names)}" for outcome, names in groups.items()]


def _section(title: str, outcomes: dict[str, str]) -> list[str]:
    return [f"{title}:", *(f"  {line}" for line in grouped(outcomes))] if outcomes else []


def _summary(names: list[str]) -> str:
    if len(names) > _NAMES_SHOWN:
        names = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names))
    shown = [name or "the model itself" for name in names[:_NAMES_SHOWN]]
    return ", ".join(shown + ["..."] * (len(names) > _NAMES_SHOWN))
