"""Modules change class in place, so that every reference to them stays good."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar, cast

from torch import nn


class Derived(nn.Module):
    """The base of our mixins. `derive` makes a class from one of them, `ours`, and the module's `original` class."""

    ours: ClassVar[type[Derived]]
    original: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle could not find a class that was made at run time.
        return blank, (self.ours, self.original), self.__getstate__()  # type: ignore[no-untyped-call]


class StandIn:
    """A module with some children replaced, on which its class's own `forward` can run without changing the module."""

    forward = None  # transformers' wrapper for gradient checkpointing looks for one on the class

    def __init__(self, module: nn.Module, children: dict[str, Callable[..., Any]]) -> None:
        self._module, self._children = module, children

    def __getattr__(self, name: str) -> Any:
        return self._children[name] if name in self._children else getattr(self._module, name)


def _derive(ours: type[Derived], original: type[nn.Module]) -> type[nn.Module]:
    """transformers goes by a class's name and module, and by the signature of `forward`, so all three are kept."""

    @functools.wraps(original.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # A hook that has kept this method may call it after `restore`.
        return (ours if isinstance(self, ours) else original).forward(self, *arguments, **keywords)

    members = {"__module__": original.__module__, "__doc__": original.__doc__, "forward": forward}
    return type(original.__name__, (ours, original), {"ours": ours, "original": original, **members})


derive = cast("Callable[[type[Derived], type[nn.Module]], type[nn.Module]]", functools.cache(_derive))


def blank(ours: type[Derived], original: type[nn.Module]) -> nn.Module:
    return object.__new__(derive(ours, original))


def is_derived_further(module: Derived) -> bool:
    """Whether another library, such as FSDP, has given the module a subclass of the class that `derive` made."""
    return "original" not in vars(type(module))


def change(module: nn.Module, kind: type[nn.Module]) -> None:
    """Changes a module's class, and rebinds the `forward` that a hook of the Accelerate library keeps on it."""
    state, old = vars(module), type(module).forward
    module.__class__ = kind
    for name in ("_old_forward", "forward"):
        if isinstance(kept := state.get(name), types.MethodType) and kept.__func__ is old:
            state[name] = types.MethodType(kind.forward, module)


def unchanged(x: Any) -> Any:
    return x
