"""Differentiable wrappers of the operators. They cost host time, so only a call that needs a gradient comes here.

Each keeps its forward call's flags, because backward runs on another thread and outside any `options` block.
In forward mode the product is PyTorch's: a Function's own `jvp` loses second derivatives, and cannot be compiled.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _options, _routing
from . import binding, unfused

if TYPE_CHECKING:
    from .._linear import Weight


def linear(x: Tensor, weight: Weight, bias: Tensor | None, flags: int) -> Tensor:
    if _routing.in_forward_mode():
        return unfused.pytorch_linear(x, weight, bias, widen=bool(flags & _options.FLOAT_RESULT))
    result: Tensor = _Linear.apply(x, weight, bias, flags)
    return result


def matmul(a: Tensor, b: Tensor, flags: int, alpha: float = 1.0) -> Tensor:
    if _routing.in_forward_mode():
        return unfused.pytorch_matmul(a, b, alpha, widen=bool(flags & _options.FLOAT_RESULT))
    result: Tensor = _Matmul.apply(a, b, flags, alpha)
    return result


class _Linear(torch.autograd.Function):
    """A quantized weight is frozen, and the gradient passes straight through any rounding of x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Weight, bias: Tensor | None, flags: int) -> Tensor:
        return binding.linear(None, x, weight, flags, (bias,))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, bias, flags = inputs
        dense, ctx.quantized = (weight, None) if isinstance(weight, Tensor) else (None, weight)
        _save_operands(ctx, x, dense, flags)
        ctx.bias_shape, ctx.bias_dtype = (None, None) if bias is None else (bias.shape, bias.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[2]:
            of_bias = as_rows(gradient).sum(0, dtype=torch.float32).sum_to_size(ctx.bias_shape).to(ctx.bias_dtype)
        gradient = gradient.to(ctx.dtype)
        if ctx.needs_input_grad[0]:
            weight = weight if ctx.quantized is None else ctx.quantized._dequantize_for(ctx.dtype)
            of_x = matmul(gradient.to(weight.dtype), weight, ctx.flags).to(ctx.dtype)
        if ctx.needs_input_grad[1]:
            of_weight = matmul(as_rows(gradient).T, as_rows(x), ctx.flags)
        return of_x, of_weight, of_bias, None


class _Matmul(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, flags: int, alpha: float) -> Tensor:
        return binding.matmul(None, a, b, flags, alpha, 0.0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, flags, ctx.alpha = inputs
        _save_operands(ctx, a, b, flags)
        ctx.a_shape, ctx.b_shape = a.shape, b.shape

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        a_is_vector, b_is_vector = len(ctx.a_shape) == 1, len(ctx.b_shape) == 1
        gradient = gradient.to(ctx.dtype)
        gradient = gradient.unsqueeze(-1) if b_is_vector else gradient
        gradient = gradient.unsqueeze(-2) if a_is_vector else gradient
        of_a = of_b = None
        if ctx.needs_input_grad[0]:
            of_a = matmul(gradient, b[None] if b_is_vector else b.mT, ctx.flags, ctx.alpha).sum_to_size(ctx.a_shape)
        if ctx.needs_input_grad[1]:
            a = a[None] if a_is_vector else a
            if len(ctx.b_shape) <= 2:  # the whole batch shares b, so the product itself can sum over it
                of_b = matmul(as_rows(a).T, as_rows(gradient), ctx.flags, ctx.alpha).view(ctx.b_shape)
            else:
                of_b = matmul(a.mT, gradient, ctx.flags, ctx.alpha).sum_to_size(ctx.b_shape)
        return of_a, of_b, None, None


def _save_operands(ctx: Any, first: Tensor, second: Tensor | None, flags: int) -> None:
    # Each operand serves only the other's gradient, so a frozen weight keeps no activations alive.
    ctx.save_for_backward(first if is_trained(second) else None, second if is_trained(first) else None)
    ctx.dtype = first.dtype
    ctx.flags = flags & ~(_options.CONSTANT_WEIGHT | _options.FLOAT_RESULT)


def is_trained(operand: Tensor | None) -> bool:
    return operand is not None and (operand.requires_grad or _routing.is_transformed())


def as_rows(tensor: Tensor) -> Tensor:
    return tensor[None].flatten(0, -2)
