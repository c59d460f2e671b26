"""The grouped product with a gradient, for the calls of `experts` and `grouped_linear` that no one operator computes.

`ends` holds each group's last row plus one, is sorted, and stays within the rows. With `flags`, our kernels
multiply by the weight. All else is a loop of PyTorch's products, which reads `ends` on the host. That loop lies inside
operators, so `torch.compile` sees no shape that depends on values.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _activations, _options, _routing
from . import autograd, binding, unfused

if TYPE_CHECKING:
    from .._linear import Weight


def linear(
    x: Tensor,
    weight: Weight,
    ends: Tensor,
    bias: Tensor | None,
    activation: _activations.Activation | None,
    flags: int | None,
) -> Tensor:
    """The result is fp32 or wider. Rows past the last end stay zero: they get no bias, and activations map 0 to 0."""
    y = _product(x, weight, ends, flags)
    if bias is not None:
        group_of_row = torch.searchsorted(ends, torch.arange(x.shape[0], device=x.device), right=True)
        y = y + F.pad(bias.to(y.dtype).expand(weight.shape[:2]), (0, 0, 0, 1))[group_of_row]
    return y if activation is None else _activations.apply(activation, y)


def _product(x: Tensor, weight: Weight, ends: Tensor, flags: int | None) -> Tensor:
    if _routing.in_forward_mode():  # for the reasons in autograd.py
        return _multiply_each(x, weight, ends)
    result: Tensor = _Product.apply(x, weight, ends, flags)
    return result


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Weight, ends: Tensor, flags: int | None) -> Tensor:
        if flags is not None:
            return binding.grouped_linear(None, binding.Groups(x, weight, ends, flags | _options.FLOAT_RESULT))
        if not isinstance(weight, Tensor):
            if not (torch.compiler.is_compiling() or _routing.is_transformed() or x.is_meta):
                return _multiply_each(x, weight, ends)  # dequantizes only the experts that have rows
            weight = weight._dequantize_for(x.dtype)
            x = x.to(weight.dtype)
        result: Tensor = OPERATORS.multiply_each(x, weight, ends)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, ends, flags = inputs
        dense, ctx.quantized = (weight, None) if isinstance(weight, Tensor) else (None, weight)
        ctx.save_for_backward(x if autograd.is_trained(dense) else None, dense, ends)
        ctx.dtype, ctx.flags = x.dtype, flags and flags & ~_options.CONSTANT_WEIGHT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, ends = ctx.saved_tensors
        gradient = gradient.to(ctx.dtype)
        of_x = of_weight = None
        if ctx.needs_input_grad[0]:
            weight = weight if ctx.quantized is None else ctx.quantized._dequantize_for(ctx.dtype)
            flags = ctx.flags if weight.dtype is ctx.dtype else None  # no grouped kernel takes fp32
            of_x = _product(gradient.to(weight.dtype), weight.mT, ends, flags).to(ctx.dtype)
        if ctx.needs_input_grad[1]:
            of_weight = _outer_product(gradient, x, ends)
        return of_x, of_weight, None, None


def _outer_product(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    result: Tensor = (_sum_each if _routing.in_forward_mode() else _OuterProduct.apply)(a, b, ends)
    return result


class _OuterProduct(torch.autograd.Function):
    """`a[rows].T @ b[rows]` for each group's rows."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        result: Tensor = OPERATORS.sum_each(a, b, ends)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, ends = ctx.saved_tensors
        return _product(b, gradient, ends, None).to(a.dtype), _product(a, gradient.mT, ends, None).to(b.dtype), None


def _spans(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]


def _multiply_each(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    spans = _spans(ends)
    parts = [
        unfused.pytorch_linear(x[rows], weight[group], None, widen=True)
        for group, rows in enumerate(spans)
        if rows.stop > rows.start
    ]
    return torch.cat([*parts, _empty_product(x[spans[-1].stop :], weight, ends).zero_()])


def _sum_each(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch.stack([unfused.pytorch_matmul(a[rows].T, b[rows], 1.0, widen=False) for rows in _spans(ends)])


def _empty_product(x: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


def _empty_sums(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return a.new_empty(ends.shape[0], a.shape[1], b.shape[1])


for _name, _loop, _fake in (("multiply_each", _multiply_each, _empty_product), ("sum_each", _sum_each, _empty_sums)):
    _name = f"hotgemm_groups::{_name}"
    torch.library.define(_name, "(Tensor a, Tensor b, Tensor ends) -> Tensor", tags=torch.Tag.cudagraph_unsafe)
    torch.library.impl(_name, "CompositeExplicitAutograd", _loop)
    torch.library.register_fake(_name, _fake)

OPERATORS = torch.ops.hotgemm_groups
