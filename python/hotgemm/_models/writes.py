"""Whether a layer may promise `constant_weight`: only while no other library can have just written its weight."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals


def has_hooks(module: nn.Module) -> bool:
    """Offloading and `device_map` hook a module by giving it a `forward` of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks) or "forward" in module.__dict__


def has_global_hooks() -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks)


def is_under_fsdp(module: nn.Module) -> bool:
    """Both versions of FSDP mark every module whose parameters they gather before each call."""
    return "_is_fsdp_managed_module" in module.__dict__


class Settled:
    """A weight's memory as it was when its writes had finished. It keeps none of that memory alive."""

    def __init__(self, weight: Tensor) -> None:
        self._storage = weakref.ref(weight.untyped_storage())
        self._is_suspect = False
        try:
            self._version: int | None = weight._version
        except RuntimeError:  # a tensor that was made in inference mode counts no writes
            self._version = None

    def suspect(self) -> None:
        """As if the weight had been written."""
        self._is_suspect = True

    def holds_for(self, weight: Tensor) -> bool:
        """False for other memory, and once after each write: that call's kernel waits, and so do all behind it."""
        if torch.compiler.is_compiling():
            return True
        if weight.untyped_storage() is not self._storage():
            return False
        version = None if self._version is None else weight._version
        is_unchanged = version == self._version and not self._is_suspect
        self._version, self._is_suspect = version, False
        return is_unchanged
