"""The calls of the operators that multiply by a quantized weight. `linear` and `explain` have readied the arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _autograd, _ops, _options, _results
from . import packing
from .plain import Header
from .weight import QuantizedWeight


def linear(out: Tensor | None, x: Tensor, weight: QuantizedWeight, flags: int, rest: tuple[Any, ...]) -> Tensor:
    packed = _packed(weight, x)
    if out is None:
        return _ops.quantized_linear(x, packed, *weight._for_operators, flags, *rest)
    _ops.quantized_linear_out(out, x, packed, *weight._for_operators, flags, *rest)
    return _results.mark_written(out)


def differentiable_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, flags: int) -> Tensor:
    result: Tensor = _Linear.apply(x, _packed(weight, x), bias, flags, weight._header)
    return result


def explain(card: str, out: Tensor | None, x: Tensor, weight: QuantizedWeight, *rest: object) -> str:
    return _ops.explain_quantized_linear(card, out, x, weight._any_tensor(), *weight._for_operators, *rest)


def _packed(weight: QuantizedWeight, x: Tensor) -> Tensor:
    if not isinstance(weight._stored, Tensor):
        raise RuntimeError(f"hotgemm: weight must be on {x.device} like x, but is on {weight.device}")
    return weight._stored


class _Linear(torch.autograd.Function):
    """The weight is frozen, and the gradient passes straight through any rounding of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, flags: int, header: Header) -> Tensor:
        ctx.packed = packed  # it never changes, and save_for_backward would refuse one made in inference mode
        ctx.header, ctx.dtype = header, x.dtype
        ctx.flags = flags & ~(_options.CONSTANT_WEIGHT | _options.FLOAT_RESULT)
        ctx.bias_shape, ctx.bias_dtype = (None, None) if bias is None else (bias.shape, bias.dtype)
        return _ops.quantized_linear(x, packed, *header.for_operators, flags, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            matrix = packing.unpack(ctx.packed, ctx.header).dequantize(ctx.dtype)
            of_x = _autograd.matmul(gradient.to(ctx.dtype), matrix, ctx.flags)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.float().sum_to_size(ctx.bias_shape).to(ctx.bias_dtype)
        return of_x, None, of_bias, None, None
