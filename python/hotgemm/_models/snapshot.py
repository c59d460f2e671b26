"""A quick way to tell that nothing about some modules has changed. Each comparison is one loop that runs in C."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from . import writes

_IMPLEMENTATION = "_experts_implementation_internal"

_version = operator.attrgetter("_version")


class Snapshot:
    """Records the modules' classes, children, hooks and Parameters, and each Parameter's address and version.

    It keeps their memory alive, so that no other tensor can come to have the same address.
    """

    @staticmethod
    def of(parent: nn.Module, descendants: Sequence[nn.Module]) -> Snapshot | None:
        """Covers the parent's children and these. None while `functional_call` or the like has replaced a Parameter."""
        modules = list(dict.fromkeys([*parent.children(), *descendants]))
        weights = [weight for each in modules for weight in each._parameters.values() if weight is not None]
        return Snapshot(parent, modules) if all(type(each) is nn.Parameter for each in weights) else None

    def __init__(self, parent: nn.Module, modules: Sequence[nn.Module]) -> None:
        self._children, self._modules = parent._modules, modules
        states = [vars(each) for each in modules]
        tables: list[Any] = [self._children, *(state[name] for state in states for name in ("_modules", "_parameters"))]
        entries = [(table, key) for table in tables for key in table]
        names = ("_forward_hooks", "_forward_pre_hooks", "forward", "stored")
        entries += [(state, name) for state in states for name in names if name in state]
        # Experts go by the implementation that their config names.
        entries += [(vars(state["config"]), _IMPLEMENTATION) for state in states if "has_gate" in state]
        self._tables, self._keys = [table for table, _ in entries], [key for _, key in entries]
        self._values = [table[key] for table, key in entries]
        # FSDP's mark and a `forward` of its own lengthen a module's attributes.
        self._sized = [*states, *(state[name] for state in states for name in names[:2])]
        self._tensors = [each for each in self._values if isinstance(each, Tensor)]
        self._counted = list(filter(writes.counts_writes, self._tensors))
        self._storages = [each.untyped_storage() for each in self._tensors]
        self._facts = self._gather()

    def holds_for(self, parent: nn.Module) -> bool:
        return (
            parent._modules is self._children
            and all(map(operator.is_, map(dict.get, self._tables, self._keys), self._values))
            and self._gather() == self._facts
        )

    def _gather(self) -> list[object]:
        return [
            *map(type, self._modules),
            *map(len, self._sized),
            *map(Tensor.data_ptr, self._tensors),
            *map(_version, self._counted),
        ]
