"""Modules that hold quantized weights, which are neither Parameters nor tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._quantized import state
from .._quantized.weight import QuantizedWeight, from_plain
from . import writes

if TYPE_CHECKING:
    from typing_extensions import Self

_BYTES = "stored_"  # how the names of the buffers begin

Keys = Mapping[str, str]  # for each tensor of the plain form, its name in the module's state_dict


class Storing(writes.Promising):
    """The weights' bytes are also in buffers, outside the `state_dict`, where other libraries count and move them."""

    def quantized(self) -> dict[str, QuantizedWeight]:
        """By the name of the attribute through which each is read and assigned."""
        raise NotImplementedError

    def _keys(self, name: str) -> Keys:
        raise NotImplementedError

    def _bytes(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def settle(self) -> None:
        self.settled = [writes.Settled(each) for each in self.weights()]  # a QuantizedWeight waits for its own writes

    def _register_bytes(self) -> None:
        self._forget_bytes()
        for name, octets in self._bytes().items():
            self.register_buffer(_BYTES + name, octets, persistent=False)

    def _forget_bytes(self) -> None:
        for name in [name for name in self._buffers if name.startswith(_BYTES)]:
            delattr(self, name)

    def follow_buffers(self, device: torch.device) -> bool:
        """Moves the weights to `device` if a device map or FSDP has moved their buffers there, without `to`."""
        has_moved = any(each.device != device for each in self.weights()) and any(
            buffer.device == device for name, buffer in self.named_buffers() if name.startswith(_BYTES)
        )
        if has_moved:
            for name, weight in self.quantized().items():
                setattr(self, name, weight.to(device))
        return has_moved

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, weight in self.quantized().items():
            after = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
            if (after.device, after.dtype) != (weight.device, weight.dtype):
                setattr(self, name, weight.to(after.device, after.dtype))
        self._forget_bytes()
        try:
            return super()._apply(fn, recurse)
        finally:
            self._register_bytes()

    def __getstate__(self) -> dict[str, Any]:
        # The packed layout may change, so a pickle holds only the plain form.
        buffers = {name: each for name, each in self._buffers.items() if not name.startswith(_BYTES)}
        return {**super().__getstate__(), "_buffers": buffers}

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)
        self._register_bytes()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, weight in self.quantized().items():
            keys = self._keys(name)
            for part, tensor in state.write(weight._plain(), weight.dtype).items():
                destination[prefix + keys[part]] = tensor.to("meta" if tensor.is_meta else "cpu", copy=True)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        _, _, missing_keys, _, errors = arguments
        rest = dict(state_dict)
        for name, weight in self.quantized().items():
            saved = {part: rest.pop(prefix + key) for part, key in self._keys(name).items() if prefix + key in rest}
            if not saved:
                missing_keys.append(prefix + name)
                continue
            try:
                setattr(self, name, _like(weight, saved))
            except ValueError as error:
                errors.append(f"{prefix}{name} is quantized, and cannot take what was saved: {error}")
        super()._load_from_state_dict(rest, prefix, *arguments)


def as_bytes(weight: QuantizedWeight) -> dict[str, Tensor]:
    """The names are the same on every device. A packed weight is all under that of its codes."""
    form = weight._stored
    arrays = {"codes": form} if isinstance(form, Tensor) else form.arrays()
    none = arrays["codes"][:0]
    return {name: arrays.get(name, none).flatten().view(torch.uint8) for name in weight._header.arrays()}


def expose_arrays(kind: type[Storing], name: str, keys: Keys) -> None:
    """torch.distributed.checkpoint looks up each key of a state_dict as an attribute. An array may be None."""

    def array(part: str) -> property:
        return property(lambda module: module.quantized()[name]._plain().arrays().get(part))

    for part in keys.keys() - {"header"}:
        setattr(kind, keys[part], array(part))


def _like(weight: QuantizedWeight, saved: dict[str, Tensor]) -> QuantizedWeight:
    plain, _ = state.read(saved)
    if plain.header.shape != weight.shape:
        raise ValueError(f"its shape must be {list(weight.shape)}, but is {list(plain.header.shape)}")
    return from_plain(plain.to(weight.device), weight.dtype)
