"""The checks of a call that PyTorch computes. They refuse what src/torch/tensors.cpp refuses, in the same words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .._linear import Weight

MAX_EXPERTS = 1024
MAX_TOP_K = 32


def tensors(**arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise TypeError(f"hotgemm: {name} must be a tensor, but is {type(argument).__name__}")


def optional_tensors(**arguments: object) -> None:
    for name, argument in arguments.items():
        if argument is not None and not isinstance(argument, Tensor):
            raise TypeError(f"hotgemm: {name} must be a tensor or None, but is {type(argument).__name__}")


def same_device(name: str, tensor: Weight, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise RuntimeError(f"hotgemm: {name} must be on {first.device} like {first_name}, but is on {tensor.device}")


def operand(name: str, tensor: Weight, first_name: str, first: Tensor) -> None:
    """A product's second operand is on the first's device and, unless it is quantized, has its dtype."""
    same_device(name, tensor, first_name, first)
    if isinstance(tensor, Tensor) and tensor.dtype != first.dtype:
        raise RuntimeError(f"hotgemm: {name} must be {first.dtype} like {first_name}, but is {tensor.dtype}")


def companion(name: str, tensor: Tensor, x: Tensor) -> None:
    """A bias, gain, residual or the like is on x's device, and has x's dtype or fp32."""
    same_device(name, tensor, "x", x)
    if tensor.dtype not in (x.dtype, torch.float32):
        raise RuntimeError(f"hotgemm: {name} must be {x.dtype} like x, or float32, but is {tensor.dtype}")


def indices(name: str, tensor: Tensor, x: Tensor) -> None:
    same_device(name, tensor, "x", x)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"hotgemm: {name} must be int32 or int64, but is {tensor.dtype}")


def floating(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise RuntimeError(f"hotgemm: {name} must be float16, bfloat16, float32 or float64, but is {tensor.dtype}")


def shape(name: str, tensor: Weight, expected: Sequence[int]) -> None:
    if tensor.shape != tuple(expected):
        raise RuntimeError(f"hotgemm: {name} must have shape {list(expected)}, but has shape {list(tensor.shape)}")


def columns(x: Tensor, weight: Weight, weight_name: str = "a weight") -> None:
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"hotgemm: x must have shape [..., {weight.shape[-1]}] to match {weight_name} of shape "
            f"{list(weight.shape)}, but has shape {list(x.shape)}"
        )


def linear_operands(x: Tensor, weight: Weight) -> None:
    operand("weight", weight, "x", x)
    if len(weight.shape) != 2:
        raise RuntimeError(f"hotgemm: weight must have shape [N, K], but has shape {list(weight.shape)}")
    columns(x, weight)


def matmul_operands(a: Tensor, b: Tensor) -> None:
    operand("b", b, "a", a)
    if a.dim() == 0 or b.dim() == 0:
        rule = "a and b must each have at least one dimension"
    elif not (a.is_nested or b.is_nested) and a.shape[-1] != b.shape[-2 if b.dim() > 1 else 0]:
        rule = "a must have as many columns as b has rows"
    else:
        return
    raise RuntimeError(f"hotgemm: {rule}, but a has shape {list(a.shape)} and b has shape {list(b.shape)}")


def broadcasts(name: str, tensor: Tensor, target: Sequence[int]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(target), strict=False)
    if tensor.dim() > len(target) or any(size != wanted and size != 1 for size, wanted in pairs):
        raise RuntimeError(
            f"hotgemm: {name} must have shape {list(target)} or broadcast to it, but has shape {list(tensor.shape)}"
        )


def stack(name: str, weight: Weight, x: Tensor) -> None:
    operand(name, weight, "x", x)
    if len(weight.shape) != 3:
        raise RuntimeError(f"hotgemm: {name} must have shape [E, N, K], but has shape {list(weight.shape)}")
    expert_count(name, weight.shape[0])


def expert_count(name: str, count: int) -> None:
    if not 1 <= count <= MAX_EXPERTS:
        raise RuntimeError(f"hotgemm: {name} must have between 1 and {MAX_EXPERTS} experts, but has {count}")
