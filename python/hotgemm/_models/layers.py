"""What an `nn.Linear` becomes. It changes class in place, so every reference to it stays good."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checkpoints import native
from .._linear import linear
from .._quantized import state
from .._quantized.plain import Plain
from .._quantized.weight import QuantizedWeight, from_plain
from . import devices

Norm = tuple[Tensor, float]


def has_hooks(module: nn.Module) -> bool:
    """Offloading and `device_map` hook a module by giving it a `forward` of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


class HotgemmLinear(nn.Linear):
    """Runs hotgemm's kernels while its weight is in 16 bits on a Hopper GPU, and PyTorch's otherwise."""

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        weight = self.weight
        if not self.runs_our_kernels() or input.is_nested:
            return F.linear(input, weight, self.bias)
        # An optimizer or a hook may have written the weight just now.
        may_change = (weight.requires_grad and torch.is_grad_enabled()) or has_hooks(self)
        return linear(input, weight, self.bias, constant_weight=not may_change)

    def runs_our_kernels(self) -> bool:
        weight = self.weight
        return type(weight) is nn.Parameter and devices.is_faster_for(weight)

    def fused(self, x: Tensor, *, rms_norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return linear(x, self.weight, self.bias, rms_norm=rms_norm, residual=residual, constant_weight=True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> HotgemmLinear:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        devices.finish_writes(self.weight.device)
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        devices.finish_writes(self.weight.device)

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)  # type: ignore[no-untyped-call]
        devices.finish_writes(self.weight.device)


class QuantizedLinear(nn.Linear):
    """Its weight is `out_features` rows of `stored`, which merged projections share."""

    stored: QuantizedWeight
    first_row: int
    rms_norm: nn.RMSNorm | None  # some BitNet checkpoints give each layer a norm of its own

    @staticmethod
    def replacing(layer: nn.Linear, weight: QuantizedWeight) -> QuantizedLinear:
        del layer.weight
        layer.__class__ = QuantizedLinear
        quantized = cast(QuantizedLinear, layer)
        quantized.rms_norm = None
        quantized.hold(weight)
        return quantized

    def hold(self, stored: QuantizedWeight, first_row: int = 0) -> None:
        self.stored, self.first_row = stored, first_row

    @property
    def is_merged(self) -> bool:
        return self.stored.shape[0] != self.out_features

    @property
    def weight(self) -> QuantizedWeight:  # type: ignore[override]
        """A copy, if the layer is merged with others."""
        return from_plain(self._plain(), self.stored.dtype) if self.is_merged else self.stored

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        norm = None if self.rms_norm is None else (self.rms_norm.weight, cast(float, self.rms_norm.eps))
        x, wide = (input.bfloat16(), torch.float32) if devices.needs_narrowing(input) else (input, None)
        if not self.is_merged:
            return linear(x, self.stored, self.bias, out_dtype=wide, rms_norm=norm, constant_weight=True)
        y = linear(x, self.stored, out_dtype=wide, constant_weight=True).narrow(-1, self.first_row, self.out_features)
        return y.contiguous() if self.bias is None else y + self.bias

    def runs_our_kernels(self) -> bool:
        return True

    def fused(self, x: Tensor, *, rms_norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return linear(x, self.stored, self.bias, rms_norm=rms_norm, residual=residual, constant_weight=True)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.stored.format}"

    def _plain(self) -> Plain:
        whole = self.stored._plain()
        header = replace(whole.header, n=self.out_features)
        arrays = whole.arrays()
        for name in arrays.keys() - {"order"}:
            first = self.first_row if name == "codes" else self.first_row // header.group[0]
            arrays[name] = arrays[name].narrow(0, first, header.arrays()[name][1][0])
        return Plain(header, **arrays)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedLinear:
        before = torch.empty(0, dtype=self.stored.dtype, device=self.stored.device)
        after = fn(before)
        if (after.device, after.dtype) != (before.device, before.dtype):
            self.hold(self.weight.to(after.device, after.dtype))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for part, tensor in state.write(self._plain(), self.stored.dtype).items():
            destination[prefix + native.PARTS[part]] = tensor.to("meta" if tensor.is_meta else "cpu", copy=True)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = {part: prefix + name for part, name in native.PARTS.items() if prefix + name in state_dict}
        if not keys:
            missing_keys.append(f"{prefix}weight")
        else:
            try:
                self._load({part: state_dict[key] for part, key in keys.items()})
            except ValueError as error:
                error_msgs.append(f"{prefix}weight is quantized, and cannot take what was saved: {error}")
        rest = {key: value for key, value in state_dict.items() if key not in keys.values()}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load(self, saved: dict[str, Tensor]) -> None:
        plain, _ = state.read(saved)
        shape, wanted = [plain.header.n, plain.header.k], [self.out_features, self.in_features]
        if shape != wanted:
            raise ValueError(f"its shape must be {wanted}, but is {shape}")
        self.hold(from_plain(plain.to(self.stored.device), self.stored.dtype))


Projection = HotgemmLinear | QuantizedLinear
