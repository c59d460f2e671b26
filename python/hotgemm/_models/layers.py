"""What an `nn.Linear` becomes. It changes class in place, so every reference to it stays good."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checkpoints import native
from .._linear import linear
from .._quantized import state
from .._quantized.weight import QuantizedWeight, from_plain
from . import devices, writes
from .layer_weight import LayerWeight

Norm = tuple[Tensor, float]

_BYTES = "stored_"  # how the names of a quantized layer's buffers begin


class _Layer(nn.Linear):
    settled: writes.Settled | None = None

    def is_constant(self, weight: Tensor) -> bool:
        return self.settled is not None and self.settled.holds_for(weight)

    def _is_watched(self) -> bool:
        """Whether another library's code runs just before this layer's."""
        return writes.has_hooks(self) or writes.is_under_fsdp(self) or writes.has_global_hooks()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "settled": None}  # type: ignore[no-untyped-call]


class HotgemmLinear(_Layer):
    """Runs hotgemm's kernels while its weight is in 16 bits on a Hopper GPU, and PyTorch's otherwise."""

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        if not isinstance(self, HotgemmLinear):  # a hook has kept this method since before `restore`
            return type(self).forward(self, input)
        weight = self.weight
        if not _runs_our_kernels(weight):
            return F.linear(input, weight, self.bias)
        may_change = (weight.requires_grad and torch.is_grad_enabled()) or self._is_watched()
        return linear(input, weight, self.bias, constant_weight=not may_change and self.is_constant(weight))

    def runs_our_kernels(self) -> bool:
        return _runs_our_kernels(self._parameters.get("weight"))

    def fused(self, x: Tensor, *, rms_norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        weight = self.weight
        return linear(
            x, weight, self.bias, rms_norm=rms_norm, residual=residual, constant_weight=self.is_constant(weight)
        )

    def settle(self) -> None:
        """Waits for the writes to the weight, after which kernels may read it early."""
        self.settled = None
        if type(weight := self._parameters.get("weight")) is nn.Parameter:  # FSDP and pruning take it away
            devices.finish_writes(weight.device)
            self.settled = writes.Settled(weight)

    def restore(self) -> None:
        vars(self).pop("settled", None)
        self.__class__ = nn.Linear  # type: ignore[assignment]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> HotgemmLinear:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.settle()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.settle()

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)  # type: ignore[no-untyped-call]
        self.settle()


class QuantizedLinear(_Layer):
    """Its weight is `out_features` rows of `stored`, which merged projections share.

    Its share of the stored bytes is also in buffers, outside the `state_dict`, where other libraries count them.
    """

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
        stored = stored.alone() if isinstance(stored, LayerWeight) else stored
        self.stored, self.first_row = stored, first_row
        self.settled = writes.Settled(stored._any_tensor())  # a QuantizedWeight has waited for its own writes
        self._register_bytes()

    @property
    def is_merged(self) -> bool:
        return self.stored._header.n != self.out_features

    @property
    def weight(self) -> LayerWeight:  # type: ignore[override]
        return LayerWeight(self.stored, self.first_row, self.out_features, self)

    # peft's DoRA calls `dequantize` on a layer that has a `W_q`, and refuses any other whose weight is no tensor.
    W_q = weight

    def dequantize(self) -> Tensor:
        return self.weight.dequantize()

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        if not isinstance(self, QuantizedLinear):  # a hook has kept this method since before the layer became dense
            return type(self).forward(self, input)
        device = input.device
        if device != self.stored.device and device == self.get_buffer(_BYTES + "codes").device:
            self.hold(self.weight.to(device))  # a device map or FSDP has moved the buffers, without `to`
        stored, is_merged = self.stored, self.is_merged
        if is_merged and (input.is_nested or _is_being_measured(input)):
            stored, is_merged = self.weight.alone(), False
        is_constant = not self._is_watched() and self.is_constant(stored._any_tensor())
        norm = None if self.rms_norm is None else (self.rms_norm.weight, cast(float, self.rms_norm.eps))
        x, wide = (input.bfloat16(), torch.float32) if devices.needs_narrowing(input) else (input, None)
        if not is_merged:
            return linear(x, stored, self.bias, out_dtype=wide, rms_norm=norm, constant_weight=is_constant)
        y = linear(x, stored, out_dtype=wide, constant_weight=is_constant).narrow(-1, self.first_row, self.out_features)
        return y.contiguous() if self.bias is None else y + self.bias

    def runs_our_kernels(self) -> bool:
        return True

    def fused(self, x: Tensor, *, rms_norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        is_constant = self.is_constant(self.stored._any_tensor())
        return linear(x, self.stored, self.bias, rms_norm=rms_norm, residual=residual, constant_weight=is_constant)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.stored.format}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._replace_weight(value)
        else:
            super().__setattr__(name, value)

    def _replace_weight(self, weight: object) -> None:
        """A Parameter makes the layer dense again."""
        if not isinstance(weight, (QuantizedWeight, nn.Parameter)):
            raise TypeError(f"hotgemm: weight must be a QuantizedWeight or a Parameter, but is {type(weight).__name__}")
        if weight.shape != self.weight.shape:
            raise ValueError(f"hotgemm: weight must have shape {list(self.weight.shape)}, but has {list(weight.shape)}")
        if isinstance(weight, QuantizedWeight):
            self.hold(weight)
            return
        if self.rms_norm is not None:
            raise RuntimeError(
                "hotgemm: a quantized layer with a norm of its own cannot become dense; "
                "leave adapters unmerged, or assign it a weight from hotgemm.quantize"
            )
        self._forget_bytes()
        del self.stored, self.first_row, self.rms_norm
        self.__class__ = HotgemmLinear  # type: ignore[assignment]
        dense = cast(HotgemmLinear, self)
        dense.weight = weight
        dense.settle()

    def _register_bytes(self) -> None:
        """The buffers have the same names on every device. A packed weight is all in that of its codes."""
        self._forget_bytes()
        form, header = self.stored._stored, self.stored._header
        arrays = {"codes": form} if isinstance(form, Tensor) else form.arrays()
        for name in header.arrays():
            octets = arrays.get(name, arrays["codes"][:0]).flatten().view(torch.uint8)
            rows = (self.first_row, self.first_row + self.out_features)
            first, last = (len(octets) * row // max(header.n, 1) for row in rows)
            self.register_buffer(_BYTES + name, octets[first:last], persistent=False)

    def _forget_bytes(self) -> None:
        for name in [name for name in self._buffers if name.startswith(_BYTES)]:
            delattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedLinear:
        before = torch.empty(0, dtype=self.stored.dtype, device=self.stored.device)
        after = fn(before)
        if (after.device, after.dtype) != (before.device, before.dtype):
            self.hold(self.weight.to(after.device, after.dtype))
        self._forget_bytes()
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._register_bytes()
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The packed layout may change, so a pickle holds only the plain form of `stored`.
        buffers = {name: each for name, each in self._buffers.items() if not name.startswith(_BYTES)}
        return {**super().__getstate__(), "_buffers": buffers}

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)  # type: ignore[no-untyped-call]
        self.hold(self.stored, self.first_row)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for part, tensor in state.write(self.weight._plain(), self.stored.dtype).items():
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


def _saved_array(part: str) -> property:
    """It is None in a format that has no such array."""
    return property(lambda layer: layer.weight._plain().arrays().get(part))


# torch.distributed.checkpoint looks up each key of a state_dict as an attribute.
for _part in native.PARTS.keys() - {"header"}:
    setattr(QuantizedLinear, native.PARTS[_part], _saved_array(_part))

Projection = HotgemmLinear | QuantizedLinear


def _is_being_measured(x: Tensor) -> bool:
    """Counters of FLOPs and memory hook every module, and must not find the rows of other projections in this one."""
    return writes.has_global_hooks() and not torch.compiler.is_compiling() and not devices.is_capturing(x.device)


def _runs_our_kernels(weight: Tensor | None) -> bool:
    return type(weight) is nn.Parameter and devices.is_faster_for(weight)
