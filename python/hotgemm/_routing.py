"""The questions that decide which way a call goes. Every eager call asks them, so each is cheap."""

from __future__ import annotations

import functools
import os
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_T = TypeVar("_T")

KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
GROUPED_DTYPES = (torch.bfloat16, torch.float16)  # of the kernels for experts

# Quicker than asking for one device type, and almost always false.
autocast_may_apply = torch._C._is_any_autocast_enabled

is_transformed = torch._C._are_functorch_transforms_active


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def has_other_cards() -> bool:
    """Whether any GPU here is not Hopper, or poses as one that is not. Only then may PyTorch be the faster."""
    return _has_other_cards()


has_other_cards._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _has_other_cards() -> bool:
    poses = bool(os.environ.get("HOTGEMM_POSE_AS"))
    return any(poses or torch.cuda.get_device_capability(i) != (9, 0) for i in range(torch.cuda.device_count()))


def needs_gradient(*arguments: object) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if argument is not None and isinstance(argument, Tensor) and argument.requires_grad:
                return True
        if is_transformed():  # torch.func's wrappers hide that the tensor inside requires a gradient
            return True
    return forward_ad._current_level >= 0  # a bare operator would drop a tangent in silence


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype in which autocast wants a product on this tensor's device, or None where it is off."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def autocast_product_dtype(x: Tensor) -> torch.dtype | None:
    """Like `autocast_dtype`, but also None for a dtype that autocast leaves alone, such as fp64."""
    return autocast_dtype(x) if x.dtype in KERNEL_DTYPES else None


def autocast(operand: _T, dtype: torch.dtype) -> _T:
    """Converts an operand as autocast would, and leaves a quantized weight as it is."""
    if isinstance(operand, Tensor) and operand.dtype in KERNEL_DTYPES:
        return operand.to(dtype)  # type: ignore[return-value]
    return operand


def autocast_companion(tensor: _T, dtype: torch.dtype) -> _T:
    """A bias, gain or residual in `dtype` or else in fp32, which the kernels read without a cast or a rounding."""
    if isinstance(tensor, Tensor) and tensor.dtype is not dtype:
        return tensor.float()  # type: ignore[return-value]
    return tensor
