"""Where hotgemm's 16-bit kernels are worth taking, and the wait that `constant_weight` asks for."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .. import _routing

SIXTEEN_BITS = (torch.bfloat16, torch.float16)


def is_on_hopper(tensor: Tensor) -> bool:
    return tensor.is_cuda and _is_hopper(tensor.device.index)


def is_faster_for(weight: Tensor) -> bool:
    return weight.dtype in SIXTEEN_BITS and is_on_hopper(weight)


def needs_narrowing(x: Tensor) -> bool:
    """Whether x is too wide for a quantized weight's kernels."""
    return x.dtype not in SIXTEEN_BITS and _routing.is_on_gpu(x)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def finish_writes(device: torch.device) -> None:
    if device.type == "cuda" and not is_capturing(device):
        torch.cuda.synchronize(device)


def _is_hopper(index: int) -> bool:
    return _capability(index) == (9, 0)


_capability = functools.cache(torch.cuda.get_device_capability)
_is_hopper._dynamo_marked_constant = True  # type: ignore[attr-defined]  # compiled code guards the device
