"""Whether a layer may promise `constant_weight`: only while no other library can have just written its weight."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from . import devices

if TYPE_CHECKING:
    from typing_extensions import Self

# The hook that transformers leaves after any `output_hidden_states`. It acts only when its output is asked for.
_RECORDER = "output_capturing_hook"


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or has_own_forward(module)


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks) or has_own_forward(module)


def has_own_forward(module: nn.Module) -> bool:
    """Whether `forward` was replaced on the module, as for offloading. A hook that only moves inputs doesn't count."""
    state = module.__dict__
    if "forward" not in state:
        return False
    hook = state.get("_hf_hook")
    is_the_hooks = type(hook).__name__ == "AlignDevicesHook" and isinstance(state["forward"], functools.partial)
    return not is_the_hooks or state["_hf_hook"].offload


def is_watched(module: nn.Module) -> bool:
    """Whether another library's code runs around this module's. transformers' recorders of outputs don't count."""
    hooks = module._forward_hooks
    has_foreign = bool(hooks) and any(getattr(each, "__name__", "") != _RECORDER for each in hooks.values())
    return has_foreign or has_pre_hooks(module) or is_under_fsdp(module)


def has_global_hooks() -> bool:
    return bool(module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks)


def is_under_fsdp(module: nn.Module) -> bool:
    """Both versions of FSDP mark every module whose parameters they gather before each call."""
    return "_is_fsdp_managed_module" in module.__dict__


def counts_writes(tensor: Tensor) -> bool:
    """Whether it has a version counter. One made in inference mode has none, even after it gets other `data`."""
    try:
        return tensor._version >= 0
    except RuntimeError:
        return False


class Settled:
    """A weight's memory as it was when its writes had finished. It keeps none of that memory alive."""

    def __init__(self, weight: Tensor) -> None:
        self._storage = weakref.ref(weight.untyped_storage())
        self._is_suspect = False
        self._version = weight._version if counts_writes(weight) else None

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


class Promising(nn.Module):
    """A module that promises `constant_weight` for its `weights` once their writes have finished."""

    settled: Sequence[Settled] | None = None

    def weights(self) -> list[Tensor]:
        """Those that kernels may read early. There are none while FSDP or pruning has taken the Parameters away."""
        raise NotImplementedError

    def settle(self) -> None:
        weights = self.weights()
        for device in {each.device for each in weights}:
            devices.finish_writes(device)
        self.settled = [Settled(each) for each in weights] or None

    def suspect(self) -> None:
        for each in self.settled or ():
            each.suspect()

    def is_constant(self) -> bool:
        settled, weights = self.settled, self.weights()
        if settled is None or len(settled) != len(weights):
            return False
        is_constant = True
        for index, weight in enumerate(weights):
            is_constant &= settled[index].holds_for(weight)
        return is_constant

    def may_promise(self) -> bool:
        """For the module's own `forward`, just before which another library's code may have run."""
        if torch.is_grad_enabled() and any(each.requires_grad for each in self.weights()):
            return False
        return not (has_hooks(self) or is_under_fsdp(self) or has_global_hooks()) and self.is_constant()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.settle()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.settle()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "settled": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)  # type: ignore[no-untyped-call]
        self.settle()
