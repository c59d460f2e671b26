"""What `accelerate` and `restore` tell."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_NAMES_SHOWN = 8


@dataclass(repr=False)
class Report:
    """By the name of each module: what was done to it, or why it was left."""

    changed: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [*_section("Changed", self.changed), *_section("Left", self.left)]
        return "\n".join(lines) or "The model has no linear layer to change."


def _section(title: str, outcomes: dict[str, str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        groups.setdefault(outcome, []).append(name)
    lines = [f"  {outcome} ({len(names)}): {_summary(names)}" for outcome, names in groups.items()]
    return [f"{title}:", *lines] if lines else []


def _summary(names: list[str]) -> str:
    if len(names) > _NAMES_SHOWN:
        names = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names))
    shown = [name or "the model itself" for name in names[:_NAMES_SHOWN]]
    return ", ".join(shown + ["..."] * (len(names) > _NAMES_SHOWN))
