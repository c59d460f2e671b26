"""Finds each layer's experts among a checkpoint's tensors, whether they are stored one by one or stacked."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from . import activations
from .shards import Shards

Role = Literal["gate", "up", "gate_up", "down"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(["gate_up_proj", "input_linear", "mlp1"], "gate_up"),
    **dict.fromkeys(["gate_proj", "w1", "fc1"], "gate"),
    **dict.fromkeys(["up_proj", "w3", "fc3"], "up"),
    **dict.fromkeys(["down_proj", "output_linear", "mlp2", "w2", "fc2"], "down"),
}
_PROJECTION = f"(?P<projection>{'|'.join(_ROLES)})"
_ONE_BY_ONE = re.compile(rf"(?P<prefix>.*experts)\.(?P<expert>\d+)\.{_PROJECTION}(?P<suffix>\..+)")
_STACKED = re.compile(rf"(?P<prefix>.+)\.{_PROJECTION}(?P<suffix>[._].+|)")

# The parts that may hold a projection's matrices.
MATRIX_PARTS = ("weight_codes", "weight_packed", "weight_blocks", "qweight", "weight")


@dataclass
class Projection:
    """Of one expert, or of all if it is stacked. `keys` has its tensors under the names that a linear layer's have."""

    name: str
    keys: dict[str, str] = field(default_factory=dict)

    @property
    def matrix_part(self) -> str | None:
        return next((part for part in MATRIX_PARTS if part in self.keys), None)

    @property
    def matrix_key(self) -> str:
        return self.keys[self.matrix_part or min(self.keys)]

    @property
    def dense_keys(self) -> tuple[str, str]:
        """What the unquantized model calls its weight and its bias."""
        suffixes = [key.removeprefix(self.name) for key in self.keys.values()]
        if all(suffix.startswith(".") for suffix in suffixes):
            return f"{self.name}.weight", f"{self.name}.bias"
        is_openais = any(suffix.startswith("_weight.") for suffix in suffixes)
        return f"{self.name}_weight" if is_openais else self.name, f"{self.name}_bias"


@dataclass
class StoredExperts:
    """A layer's experts. Each role has a projection for each expert by its number, or one under None for them all."""

    prefix: str
    roles: dict[Role, dict[int | None, Projection]] = field(default_factory=dict)
    layers: set[str] = field(default_factory=set)  # the projections that are also quantized linear layers

    @property
    def projections(self) -> list[Projection]:
        return [each for by_expert in self.roles.values() for each in by_expert.values()]

    @property
    def keys(self) -> list[str]:
        return [key for each in self.projections for key in each.keys.values()]

    @property
    def is_stacked(self) -> bool:
        return any(None in by_expert for by_expert in self.roles.values())

    @property
    def down_key(self) -> str:
        """What the unquantized checkpoint calls the down projection, or the first expert's."""
        if "down" not in self.roles:
            first = self.projections[0].matrix_key
            raise ValueError(f"hotgemm: the checkpoint's tensor {first} is of experts that lack a down projection")
        by_expert = self.roles["down"]
        return by_expert[min(by_expert, key=lambda expert: expert or 0)].dense_keys[0]

    @property
    def stacked_keys(self) -> tuple[str, str, str, str]:
        """For the stacks gate_up and down, and for their biases. A stack that is stored whole keeps its name."""

        def of(role: Role, usual: str) -> tuple[str, str]:
            whole = self.roles.get(role, {}).get(None)
            return whole.dense_keys if whole else (f"{self.prefix}.{usual}", f"{self.prefix}.{usual}_bias")

        is_gated = "gate_up" in self.roles or {"gate", "up"} <= self.roles.keys()
        first, down = of("gate_up", "gate_up_proj") if is_gated else of("up", "up_proj"), of("down", "down_proj")
        return first[0], down[0], first[1], down[1]


def find(keys: Iterable[str], shards: Shards, tells: Callable[[str, str], bool]) -> dict[str, StoredExperts]:
    """The layers of experts with a tensor that `tells`, given its part and its key, shows to be quantized."""
    candidates: dict[tuple[str, int | None, str], dict[str, str]] = defaultdict(dict)
    for key in keys:
        if match := _ONE_BY_ONE.fullmatch(key) or _STACKED.fullmatch(key):
            expert = int(match["expert"]) if match.re is _ONE_BY_ONE else None
            parts, part = candidates[match["prefix"], expert, match["projection"]], _part(match["suffix"])
            parts[key if part in parts else part] = key  # of two spellings, the second is then refused

    found: dict[str, StoredExperts] = {}
    for (prefix, expert, name), parts in candidates.items():
        if expert is not None or any(len(shards.shape(parts[part])) > 2 for part in MATRIX_PARTS if part in parts):
            projection = Projection(f"{prefix}.{name}" if expert is None else f"{prefix}.{expert}.{name}", parts)
            by_expert = found.setdefault(prefix, StoredExperts(prefix)).roles.setdefault(_ROLES[name], {})
            if (other := by_expert.setdefault(expert, projection)) is not projection:
                raise ValueError(f"hotgemm: the checkpoint has both {other.name} and {projection.name}")
    return {
        prefix: stored
        for prefix, stored in found.items()
        if any(tells(part, key) for each in stored.projections for part, key in each.keys.items())
    }


def _part(suffix: str) -> str:
    """A stack is mostly a parameter and no module, so "gate_up_proj_scale" stands for a layer's "weight_scale"."""
    if suffix.startswith("."):
        return suffix[1:]
    part = suffix[1:].replace(".", "_")
    return part if part.startswith(("weight", "bias")) or part in activations.SCALE_PARTS else f"weight{suffix}"
