"""What a module of transformers' experts interface becomes when its stacks are quantized."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, nn

from .._checkpoints import native
from .._linear import Weight
from .._quantized.weight import QuantizedWeight
from . import classes, devices, experts, stored
from .experts import Experts, Operands


class QuantizedExperts(stored.Storing, Experts):
    """No other implementation could read its stacks, so it runs hotgemm whichever one its config names.

    Whatever the family, nothing is transposed, and gate rows come before up rows if hotgemm knows the activation.
    A checkpoint may leave one of the stacks a Parameter.
    """

    @staticmethod
    def replacing(module: nn.Module, operands: Operands) -> QuantizedExperts:
        original = module.original if isinstance(module, Experts) else type(module)
        classes.change(module, classes.derive(QuantizedExperts, original))
        self = cast(QuantizedExperts, module)
        self.is_concatenated, self.is_transposed = not stays_interleaved(self), False
        names = experts.stack_names(self)
        for name in (*names, *(f"{name}_bias" for name in names)):
            self._parameters.pop(name, None)
        self.has_bias = operands.down_bias is not None
        for name, weight, bias in zip(names, operands[:2], operands[2:], strict=True):
            if isinstance(weight, Tensor):
                self.register_parameter(name, nn.Parameter(weight.contiguous(), requires_grad=False))
                devices.finish_writes(weight.device)
            else:
                vars(self)[name] = weight
            if bias is not None:
                self.register_parameter(f"{name}_bias", bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias))
        self._register_bytes()
        self.settle()
        return self

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if hidden_states.device != self.weights()[0].device:
            self.follow_buffers(hidden_states.device)
        x = hidden_states.bfloat16() if devices.needs_narrowing(hidden_states) else hidden_states
        return self.multiply(x, top_k_index, top_k_weights, constant_weight=self.may_promise()).to(hidden_states.dtype)

    def runs_our_kernels(self) -> bool:
        return True

    def operands(self) -> Operands:
        first, second = experts.stack_names(self)
        return Operands(getattr(self, first), getattr(self, second), *experts.biases(self))

    def weights(self) -> list[Tensor]:
        first, second = experts.stack_names(self)
        return [_tensor_of(getattr(self, first)), _tensor_of(getattr(self, second))]

    def quantized(self) -> dict[str, QuantizedWeight]:
        return {name: vars(self)[name] for name in experts.stack_names(self) if name in vars(self)}

    def formats(self) -> str:
        return " and ".join(dict.fromkeys(each.format for each in self.quantized().values()))

    def extra_repr(self) -> str:
        return f"format={self.formats()}"

    def __setattr__(self, name: str, value: Any) -> None:
        if (old := self.quantized().get(name)) is None:
            super().__setattr__(name, value)
            return
        if not isinstance(value, QuantizedWeight) or value.shape != old.shape:
            found = list(value.shape) if isinstance(value, QuantizedWeight) else f"a {type(value).__name__}"
            raise ValueError(f"hotgemm: {name} must be a QuantizedWeight of shape {list(old.shape)}, but is {found}")
        vars(self)[name] = value
        self._register_bytes()
        self.settle()

    def settle(self) -> None:
        for parameter in self.parameters():
            devices.finish_writes(parameter.device)
        super().settle()

    def _keys(self, name: str) -> stored.Keys:
        return _keys(name)

    def _bytes(self) -> dict[str, Tensor]:
        stacks = self.quantized().items()
        return {f"{name}_{part}": octets for name, each in stacks for part, octets in stored.as_bytes(each).items()}


def stays_interleaved(module: Any) -> bool:
    """An activation of the module's own expects the order that the module has."""
    return not module.is_concatenated and experts.activation(module) is None


def straightened(module: Any, name: str, parameter: Tensor) -> Tensor:
    """One of a dense module's Parameters, laid out as quantized experts have it."""
    tensor = parameter.detach()
    tensor = tensor.mT if module.is_transposed and tensor.dim() == 3 else tensor
    if name.startswith("gate_up_proj") and not module.is_concatenated and not stays_interleaved(module):
        return torch.cat([tensor[:, ::2], tensor[:, 1::2]], dim=1)
    return tensor


def _tensor_of(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight._any_tensor()


def _keys(name: str) -> stored.Keys:
    return {part: native.stack_key(name, part) for part in native.PARTS}


for _name in ("gate_up_proj", "up_proj", "down_proj"):
    stored.expose_arrays(QuantizedExperts, _name, _keys(_name))
