"""What the methods of linear layers and of experts share. A *method* is a layer's `quant_method` in vLLM."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ... import _options
from ..._models import devices
from ..._quantized.plain import Plain
from ..._quantized.weight import QuantizedWeight, from_plain
from .layouts import UNUSED_PARTS, NotTakenError


class Mixin(QuantizeMethodBase):  # type: ignore[misc]
    """Goes before vLLM's method in the bases of a class."""

    flags: int


def flags() -> int:
    return _options.flags(torch.float16) | _options.CONSTANT_WEIGHT


def mix_in(method: Any, ours: type) -> None:
    """The class keeps its name and its bases, by which vLLM decides how to load and shard the layer."""
    theirs: type = type(method)
    method.__class__ = _subclass(ours, theirs)


@functools.cache
def _subclass(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {"__module__": ours.__module__})


def check_placement(weight: Tensor, dtype: torch.dtype) -> None:
    if not devices.is_on_hopper(weight):
        raise NotTakenError("not on a Hopper GPU")
    if dtype not in devices.SIXTEEN_BITS:
        raise NotTakenError("not computed in 16 bits")


def check_parts(names: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(names) - {*known, *UNUSED_PARTS, "bias"}):
        raise NotTakenError(f"unknown tensor {unknown[0]}")


def release(layer: nn.Module, names: Iterable[str]) -> None:
    """Leaves empty parameters, since models ask them for their dtype and device."""
    for name in names:
        like = layer.get_parameter(name)
        setattr(layer, name, nn.Parameter(like.data.new_empty(0), requires_grad=False))


def hold(layer: nn.Module, name: str, plain: Plain, old: QuantizedWeight | None) -> QuantizedWeight:
    """Packs a weight. As a parameter it sleeps and wakes, and an update goes where the CUDA graphs will read it."""
    weight = from_plain(plain, torch.bfloat16)
    if old is not None:
        old._any_tensor().copy_(weight._any_tensor())
        weight = old
    layer.register_parameter(name, nn.Parameter(weight._any_tensor(), requires_grad=False))
    return weight
