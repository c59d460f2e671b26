"""What a linear layer becomes."""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._checkpoints import native
from .._linear import linear
from .._quantized.weight import QuantizedWeight
from . import classes, devices, writes
from .layer_weight import LayerWeight
from .stored import Keys, Storing, as_bytes, expose_arrays

_CONV1D = "transformers.pytorch_utils.Conv1D"
_FALCON = "transformers.models.falcon.modeling_falcon.FalconLinear"


class Layer(writes.Promising):
    """What all of hotgemm's linear layers have."""

    def runs_our_kernels(self) -> bool:
        raise NotImplementedError

    def _bias(self) -> Any:
        # Module.__getattr__ takes a microsecond. FSDP and pruning keep a bias elsewhere.
        return self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401


class DenseLayer(Layer):
    """One whose weight is still its own Parameter."""

    original: type[nn.Module]

    def runs_our_kernels(self) -> bool:
        return runs_our_kernels(self._parameters.get("weight"))

    def weights(self) -> list[Tensor]:
        weight = self._parameters.get("weight")
        return [weight] if type(weight) is nn.Parameter else []

    def restore(self) -> None:
        classes.change(self, self.original)
        vars(self).pop("settled", None)
        vars(self).pop("original", None)


class HotgemmLinear(DenseLayer, nn.Linear):
    """Runs hotgemm's kernels while its weight is in 16 bits on a Hopper GPU, and PyTorch's otherwise."""

    original: type[nn.Module] = nn.Linear

    def forward(self, input: Tensor) -> Tensor:  # noqa: A002
        if not isinstance(self, HotgemmLinear):  # a hook has kept this method since before `restore`
            return type(self).forward(self, input)
        if not self.runs_our_kernels():
            return F.linear(input, self.weight, self.bias)
        return linear(input, *self.operands(), constant_weight=self.may_promise())

    def operands(self) -> tuple[Any, Tensor | None]:
        return self._parameters["weight"], self._bias()


class HotgemmConv1D(DenseLayer, classes.Derived):
    """Like `HotgemmLinear`, for GPT-2's linear layer, whose weight is `[K, N]`."""

    def forward(self, x: Tensor) -> Any:
        if not self.runs_our_kernels():
            return self.original.forward(self, x)
        weight: Any = self._parameters["weight"]
        return linear(x, weight.T, self._bias(), constant_weight=self.may_promise())


class QuantizedLinear(Storing, Layer, nn.Linear):
    """Its weight is `out_features` rows of `stored`, which merged projections share."""

    stored: QuantizedWeight
    first_row: int
    rms_norm: nn.RMSNorm | None  # some BitNet checkpoints give each layer a norm of its own

    @staticmethod
    def replacing(layer: nn.Module, weight: QuantizedWeight) -> QuantizedLinear:
        if is_transposed(layer):
            save_transposed(layer)
        del layer.weight
        classes.change(layer, QuantizedLinear)
        quantized = cast(QuantizedLinear, layer)
        quantized.out_features, quantized.in_features = weight.shape  # a Conv1D has other names for them
        quantized.rms_norm = None
        quantized.hold(weight)
        return quantized

    def hold(self, stored: QuantizedWeight, first_row: int = 0) -> None:
        stored = stored.alone() if isinstance(stored, LayerWeight) else stored
        self.stored, self.first_row = stored, first_row
        self.settle()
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
        if input.device != self.stored.device:
            self.follow_buffers(input.device)
        stored, is_merged = self.stored, self.is_merged
        if is_merged and (input.is_nested or _is_being_measured(input)):
            stored, is_merged = self.weight.alone(), False
        is_constant = stored is self.stored and self.may_promise()
        norm = None if self.rms_norm is None else (self.rms_norm.weight, cast(float, self.rms_norm.eps))
        x, wide = (input.bfloat16(), torch.float32) if devices.needs_narrowing(input) else (input, None)
        if not is_merged:
            return linear(x, stored, self.bias, out_dtype=wide, rms_norm=norm, constant_weight=is_constant)
        y = linear(x, stored, out_dtype=wide, constant_weight=is_constant).narrow(-1, self.first_row, self.out_features)
        return y.contiguous() if self.bias is None else y + self.bias

    def runs_our_kernels(self) -> bool:
        return True

    def operands(self) -> tuple[QuantizedWeight, Tensor | None]:
        """Only for a layer that is not merged, since `stored` would hold the other projections' rows too."""
        return self.stored, self._bias()

    def weights(self) -> list[Tensor]:
        return [self.stored._any_tensor()]

    def quantized(self) -> dict[str, QuantizedWeight]:
        return {"weight": self.weight}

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
        classes.change(self, HotgemmLinear)
        dense = cast(HotgemmLinear, self)
        dense.weight = weight
        dense.settle()

    def _keys(self, name: str) -> Keys:
        return native.PARTS

    def _bytes(self) -> dict[str, Tensor]:
        """Merged projections divide the bytes of `stored` by their rows, so that each byte is counted once."""
        first, last, rows = self.first_row, self.first_row + self.out_features, max(self.stored._header.n, 1)
        arrays = as_bytes(self.stored).items()
        return {name: octets[len(octets) * first // rows : len(octets) * last // rows] for name, octets in arrays}


expose_arrays(QuantizedLinear, "weight", native.PARTS)

Projection = HotgemmLinear | QuantizedLinear


def _is_being_measured(x: Tensor) -> bool:
    """Counters of FLOPs and memory hook every module, and must not find the rows of other projections in this one."""
    return writes.has_global_hooks() and not torch.compiler.is_compiling() and not devices.is_capturing(x.device)


def is_linear(module: nn.Module) -> bool:
    """Whether it is one that hotgemm knows. Any other subclass may compute something else."""
    kind = type(module)
    return kind in (nn.Linear, HotgemmLinear, QuantizedLinear) or _full_name(kind) in (_CONV1D, _FALCON)


def is_transposed(module: nn.Module) -> bool:
    return _full_name(type(module)) == _CONV1D


def save_transposed(layer: nn.Module) -> None:
    """For a linear layer in a Conv1D's place. Should it become dense, its model must still find `[K, N]` in a file."""
    layer.register_state_dict_post_hook(_transpose_saved)
    layer.register_load_state_dict_pre_hook(_transpose_dense_weight)


def _transpose_saved(layer: nn.Module, state: dict[str, Any], prefix: str, *ignored: object) -> None:
    if not isinstance(state.get(f"{prefix}weight"), nn.Parameter):  # `keep_vars` asks for the Parameter itself
        _transpose_dense_weight(layer, state, prefix)


def _transpose_dense_weight(layer: nn.Module, state: dict[str, Any], prefix: str, *ignored: object) -> None:
    if not isinstance(layer, QuantizedLinear) and (key := f"{prefix}weight") in state:
        state[key] = state[key].t().contiguous()


def take(module: Any) -> None:
    """Gives a layer for which `is_linear` holds its class of hotgemm's."""
    if not isinstance(module, Layer):
        original = type(module)
        classes.change(module, classes.derive(HotgemmConv1D, original) if is_transposed(module) else HotgemmLinear)
        if _full_name(original) == _FALCON:
            module.original = original
    if isinstance(module, DenseLayer):
        module.settle()


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def runs_our_kernels(weight: Tensor | None) -> bool:
    return type(weight) is nn.Parameter and devices.is_faster_for(weight)
