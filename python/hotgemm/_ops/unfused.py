"""`linear` and `matmul` step by step: for tensors that go to PyTorch, and around our product when autograd watches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _activations, _routing

if TYPE_CHECKING:
    from .._linear import Weight


def linear(
    product: Callable[[Tensor], Tensor],
    x: Tensor,
    rms_norm: tuple[Tensor, float] | None,
    activation: _activations.Activation | None,
    residual: Tensor | None,
) -> Tensor:
    """The norm before `product`, and the activation and residual after it in the precision that it gives."""
    if rms_norm is not None:
        gain, eps = rms_norm
        if gain.shape != x.shape[-1:]:
            raise RuntimeError(
                f"hotgemm: rms_norm's gain must have shape {list(x.shape[-1:])}, but has shape {list(gain.shape)}"
            )
        x = (F.rms_norm(_widened(x), x.shape[-1:], eps=eps) * gain).to(x.dtype)
    y = product(x)
    if activation is not None:
        y = _activations.apply(activation, y)
    if residual is None:
        return y
    _check_broadcasts("residual", residual, y.shape)
    return y + residual


def pytorch_linear(x: Tensor, weight: Weight, bias: Tensor | None, *, widen: bool) -> Tensor:
    if not isinstance(weight, Tensor):
        weight = weight.dequantize(x.dtype)
    _check_operands("x", x, "weight", weight)
    if bias is not None:
        _check_broadcasts("bias", bias, weight.shape[:1])
    if widen or (bias is not None and bias.dtype != x.dtype):
        x, weight, bias = _widened(x), _widened(weight), None if bias is None else _widened(bias)
    with _autocast_off(x):
        return F.linear(x, weight, bias)


def pytorch_matmul(a: Tensor, b: Tensor, alpha: float, *, widen: bool) -> Tensor:
    _check_operands("a", a, "b", b)
    with _autocast_off(a):
        if alpha != 1:
            return alpha * torch.matmul(_widened(a), _widened(b))
        return torch.matmul(_widened(a), _widened(b)) if widen else torch.matmul(a, b)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _routing.KERNEL_DTYPES else tensor


def _autocast_off(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    # The operands have been cast already, and autocast would undo their widening.
    if _routing.autocast_may_apply() and _routing.autocast_dtype(tensor) is not None:
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def _check_operands(first_name: str, first: Tensor, name: str, second: Tensor) -> None:
    if second.device != first.device:
        raise RuntimeError(f"hotgemm: {name} must be on {first.device} like {first_name}, but is on {second.device}")
    if second.dtype != first.dtype:
        raise RuntimeError(f"hotgemm: {name} must be {first.dtype} like {first_name}, but is {second.dtype}")


def _check_broadcasts(name: str, tensor: Tensor, shape: torch.Size) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != wanted and size != 1 for size, wanted in pairs):
        raise RuntimeError(
            f"hotgemm: {name} must have shape {list(shape)} or broadcast to it, but has shape {list(tensor.shape)}"
        )
