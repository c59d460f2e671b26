"""Where quantized layers and experts will be, while transformers loads the rest of a model.

A vacancy's buffer, `room`, makes a `device_map` count its bytes and choose its device.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._checkpoints.checkpoint import Checkpoint, Layer
from .._quantized.fields import ceil_div
from .._quantized.formats import BLOCK
from . import experts, layers
from .conversion import Conversion
from .layers import QuantizedLinear
from .quantized_experts import QuantizedExperts


class LayerVacancy(nn.Module):
    """It takes a linear layer's place in the model."""

    room: Tensor

    def __init__(self, layer: Any, source: str | Conversion, nbytes: int) -> None:
        super().__init__()
        self.source, self.has_bias, self.dtype = source, layer.bias is not None, layer.weight.dtype
        self.is_transposed = layers.is_transposed(layer)
        self.shape = list(layer.weight.T.shape if self.is_transposed else layer.weight.shape)
        self.out_features, self.in_features = self.shape
        # Some models initialize these from the parent module. They are on the meta device, and are no parameters.
        self.weight, self.bias = layer.weight.detach(), layer.bias.detach() if self.has_bias else None
        _make_room(self, nbytes)

    def fill(self, place: str, model: PreTrainedModel, checkpoint: Checkpoint) -> None:
        weight, bias, norm = _read(self, self.source, self.shape, place, model, checkpoint)
        dense = nn.Linear(self.shape[1], self.shape[0], bias=False, device="meta")
        layer = QuantizedLinear.replacing(dense, weight.to(self.dtype))
        if self.is_transposed:
            layers.save_transposed(layer)
        if bias is not None:
            layer.bias = nn.Parameter(bias.to(self.dtype))
        if norm is not None:
            layer.rms_norm = nn.RMSNorm(self.shape[1], eps=norm[1], device="meta")
            layer.rms_norm.weight = nn.Parameter(norm[0].to(self.dtype))
        if hasattr(self, "_hf_hook"):  # a device_map may have chosen another device for this layer than for its parent
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(layer, self._hf_hook)
        model.set_submodule(place, layer.eval())


class DenseVacancy:
    """For a module with a `forward` of its own, such as a router. It stays in the model, and gets a dense matrix."""

    def __init__(self, module: Any, source: str | Conversion) -> None:
        self._module, self._source = module, source
        self._names = [name for name in ("weight", "bias") if module._parameters.get(name) is not None]
        _hide(module, self._names)
        _make_room(module, module.weight.nbytes)

    def fill(self, place: str, model: PreTrainedModel, checkpoint: Checkpoint) -> None:
        module, dtype, kind = self._module, self._module.weight.dtype, type(self._module).__name__
        weight, bias, norm = _read(module, self._source, list(module.weight.shape), place, model, checkpoint)
        if norm is not None or (bias is not None and not hasattr(module, "bias")):
            raise ValueError(f"hotgemm: the checkpoint gives {place} a norm or a bias, which a {kind} would not apply")
        for name in self._names:
            del vars(module)[name]
        module.weight = nn.Parameter(weight.dequantize(dtype))
        if bias is not None:
            module.bias = nn.Parameter(bias.to(dtype))
        checkpoint.note(f"Each {kind} was dequantized, since it has a forward of its own.")


class ExpertsVacancy:
    """The module stays in the model, without its Parameters."""

    def __init__(self, module: Any, prefix: str, nbytes: int) -> None:
        self._module, self._prefix, self._dtype = module, prefix, module.down_proj.dtype
        stacks = (getattr(module, name) for name in experts.stack_names(module))
        self._shapes = [list(each.mT.shape if module.is_transposed else each.shape) for each in stacks]
        _hide(module, experts.parameter_names(module))
        _make_room(module, nbytes)

    def fill(self, place: str, model: PreTrainedModel, checkpoint: Checkpoint) -> None:
        module, dtype = self._module, self._dtype
        gate_up, down, *biases = checkpoint.experts(self._prefix, _leave_room(module, self._prefix), place)
        (count, rows, hidden), (_, _, inner) = self._shapes
        # Blocks of scales can only be merged if the rows of gate and of up are each padded to whole blocks.
        padded = ceil_div(inner, BLOCK) * BLOCK
        shapes = [list(gate_up.shape), list(down.shape)]
        if shapes not in (self._shapes, [[count, rows // inner * padded, hidden], [count, hidden, padded]]):
            index = int(shapes[0] == self._shapes[0])
            raise wrong_shape(f"experts {self._prefix}", self._shapes[index], shapes[index])
        if module.has_bias and None in biases:
            raise ValueError(f"hotgemm: the checkpoint lacks a bias of the experts {self._prefix}")
        first, second = None, None
        if module.has_bias or any(each is not None and each.any() for each in biases):
            first, second = (
                torch.zeros(shape[:2], dtype=dtype, device=down.device) if bias is None else bias.to(dtype)
                for bias, shape in zip(biases, shapes, strict=True)
            )
        for name in experts.parameter_names(module):
            del vars(module)[name]
        QuantizedExperts.replacing(module, experts.Operands(gate_up.to(dtype), down.to(dtype), first, second))


def wrong_shape(what: str, wanted: Sequence[int], found: Sequence[int]) -> ValueError:
    return ValueError(
        f"hotgemm: the checkpoint's {what} must have shape {list(wanted)} by config.json, but has {list(found)}"
    )


def _read(
    module: nn.Module,
    source: str | Conversion,
    shape: list[int],
    place: str,
    model: PreTrainedModel,
    checkpoint: Checkpoint,
) -> Layer:
    """The checkpoint's layer, on the device of the module's room."""
    name = source if isinstance(source, str) else place
    device, has_bias = _leave_room(module, name), getattr(module, "bias", None) is not None
    weight, bias, norm = (
        checkpoint.layer(source, device, place)
        if isinstance(source, str)
        else source.layer(place, model, checkpoint, device)
    )
    if list(weight.shape) != shape:
        raise wrong_shape(f"layer {name}", shape, weight.shape)
    if bias is None and has_bias:
        raise ValueError(f"hotgemm: the checkpoint's tensor {name}.bias is missing")
    if bias is not None and not has_bias and not bias.any():  # AutoGPTQ gives every layer a bias, of zeros
        bias = None
    return Layer(weight, bias, norm)


def _hide(module: Any, names: Sequence[str]) -> None:
    """transformers no longer looks for these Parameters in the checkpoint, but the model's initializer finds them."""
    for name in names:
        vars(module)[name] = module._parameters.pop(name).detach()


def _make_room(module: nn.Module, nbytes: int) -> None:
    module.register_buffer("room", torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)


def _leave_room(module: nn.Module, name: str) -> torch.device:
    """Returns the device that the room was on."""
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        raise ValueError(f"hotgemm: quantized layers cannot be offloaded, but the device_map offloads {name}")
    device = module.get_buffer("room").device
    delattr(module, "room")
    return device
