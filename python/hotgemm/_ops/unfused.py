"""`linear` and `matmul` step by step: for tensors that go to PyTorch, and around our product when autograd watches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _activations, _routing
from . import checks

if TYPE_CHECKING:
    from .._linear import Weight


def linear(
    product: Callable[[Tensor], Tensor],
    x: Tensor,
    norm: tuple[Tensor, float] | None,
    activation: _activations.Activation | None,
    residual: Tensor | None,
) -> Tensor:
    """The norm before `product`, and the activation and residual after it in the precision that it gives."""
    y = product(x if norm is None else rms_norm(x, *norm))
    if activation is not None:
        y = _activations.apply(activation, y)
    if residual is None:
        return y
    checks.broadcasts("residual", residual, y.shape)
    return y + residual


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    checks.shape("rms_norm's gain", gain, x.shape[-1:])
    wide = _widened(x)
    if torch.compiler.is_compiling():  # on a GPU, PyTorch 2.11's compiled rms_norm fails on a dynamic size
        return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * gain).to(x.dtype)
    return (F.rms_norm(wide, x.shape[-1:], eps=eps) * gain).to(x.dtype)


def pytorch_linear(x: Tensor, weight: Weight, bias: Tensor | None, *, widen: bool) -> Tensor:
    if not isinstance(weight, Tensor):
        weight = weight._dequantize_for(x.dtype)
        if weight.dtype is not x.dtype:
            wide = pytorch_linear(x.to(weight.dtype), weight, bias, widen=True)
            return wide if widen else wide.to(x.dtype)
    checks.linear_operands(x, weight[None] if weight.dim() == 1 else weight)  # F.linear takes a vector too
    if bias is not None:
        checks.broadcasts("bias", bias, weight.shape[:1])
        if bias.dtype not in _routing.KERNEL_DTYPES:
            checks.companion("bias", bias, x)
    if widen or (bias is not None and bias.dtype != x.dtype):
        x, weight = _widened(x), _widened(weight)
        bias = None if bias is None else bias.to(torch.promote_types(bias.dtype, x.dtype))
    with autocast_off(x):
        return F.linear(x, weight, bias)


def pytorch_matmul(a: Tensor, b: Tensor, alpha: float, *, widen: bool) -> Tensor:
    checks.matmul_operands(a, b)
    with autocast_off(a):
        if alpha != 1:
            return alpha * torch.matmul(_widened(a), _widened(b))
        return torch.matmul(_widened(a), _widened(b)) if widen else torch.matmul(a, b)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _routing.KERNEL_DTYPES else tensor


def autocast_off(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    # The operands have been cast already, and autocast would undo their widening.
    if _routing.autocast_may_apply() and _routing.autocast_dtype(tensor) is not None:
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()
