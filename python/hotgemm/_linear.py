"""`linear`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _activations, _options, _quantized_x, _routing
from ._ops import autograd, binding, checks, nested, results, sharding, unfused
from ._quantized.weight import QuantizedWeight

Weight = Tensor | QuantizedWeight
_WEIGHT_KINDS = (Tensor, QuantizedWeight)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    rms_norm: tuple[Tensor, float] | None = None,
    activation: _activations.Activation | None = None,
    residual: Tensor | None = None,
    constant_weight: bool = False,
    x_scales: Tensor | None = None,
) -> Tensor:
    """Computes `activation(rms_norm(x) @ weight.T + bias) + residual`. With three arguments, it is `F.linear`.

    Args:
        x: `[..., K]`, with any strides.
        weight: `[N, K]`, of x's dtype, or a `QuantizedWeight`, for which an x on a GPU is float16 or bfloat16.
        bias: `[N]`.
        out: Receives the result and is returned. It may be `residual`, but may overlap no other input.
        out_dtype: x's dtype, or `torch.float32`.
        rms_norm: `(gain, eps)`, where gain is `[K]`.
        activation: A name such as "gelu", or a `ClampedSwiGLU`. A gated one, such as "swiglu", takes a `[gate; up]`
            weight and gives N / 2 columns.
        residual: Of the result's shape.
        constant_weight: Promises that the weight's last write has finished, so that it may be read while earlier
            kernels still run. It does not change the result.
        x_scales: The float32 scales of an x that is quantized already, to int8 or float8_e4m3fn as the weight's format
            has it: `[..., 1]`, or `[..., ceil(K / 128)]` for "fp8_block". `out_dtype` may then be float16, bfloat16 or
            float32, and is by default the weight's `dtype`.
    """
    is_stack = isinstance(weight, QuantizedWeight) and weight._is_stack
    if is_stack or not (isinstance(x, Tensor) and isinstance(weight, _WEIGHT_KINDS)):
        check_operands(x, weight)
    if x_scales is not None:
        dtype = _quantized_x.result_dtype(x, weight, x_scales, rms_norm, out, out_dtype)
        return _quantized_x.linear(x, weight, bias, x_scales, out, dtype, activation, residual, constant_weight)
    if x.is_nested:
        nested.refuse_out(out)
        rows, added = nested.rows(x), nested.matching_rows(residual, x)
        y = linear(rows, weight, bias, out_dtype=out_dtype, rms_norm=rms_norm, activation=activation, residual=added)
        return nested.like(x, y)

    gain, eps = (None, 0.0) if rms_norm is None else split_norm(rms_norm)
    if out is None and _routing.autocast_may_apply():
        given = weight
        x, weight, bias, gain, residual, out_dtype = autocast(x, weight, bias, gain, residual, out_dtype)
        constant_weight = constant_weight and weight is given

    is_sharded = type(x) is not Tensor and sharding.is_dtensor(type(x))
    if is_sharded:
        constant_weight = False  # DTensor may redistribute the weight just before the product

    dtype = x.dtype
    flags = _options.flags(dtype, constant_weight)
    has_kernel = _routing.is_on_gpu(x) and dtype in _routing.KERNEL_DTYPES
    writes_shards = is_sharded and out is not None
    if not has_kernel or writes_shards or _routing.needs_gradient(x, weight, bias, gain, residual, out):
        result_dtype = results.dtype(x, out, out_dtype)
        kernel_flags = flags if has_kernel else None
        result = _step_by_step(x, weight, bias, gain, eps, activation, residual, result_dtype, kernel_flags)
        return results.deliver(result, out)

    if out_dtype is not None:
        flags |= results.flag(x, out, out_dtype)
    # An argument that is left to its default costs less host time than one that is passed.
    if gain is None and activation is None and residual is None:
        rest: tuple[Any, ...] = () if bias is None else (bias,)
    else:
        code, clamp = _activations.encode(activation)
        rest = (bias, gain, eps, code, residual) if clamp is None else (bias, gain, eps, code, residual, clamp)
    return binding.linear(out, x, weight, flags, rest)


def check_operands(x: Tensor, weight: Weight) -> None:
    """Python must refuse a quantized stack, since the operators of `linear` are told only its N and K."""
    checks.tensors(x=x)
    check_weight("weight", weight)
    if isinstance(weight, QuantizedWeight) and weight._is_stack:
        raise RuntimeError(f"hotgemm: weight must have shape [N, K], but is {weight}: experts takes a stack")


def check_unscaled_x(x: Tensor, weight: Weight) -> None:
    if isinstance(weight, QuantizedWeight):
        if x.dtype in _quantized_x.CODE_DTYPES:
            raise ValueError(f"hotgemm: x is {x.dtype}, so it needs x_scales")
        checks.floating("x", x)


def check_weight(name: str, weight: Weight) -> None:
    if not isinstance(weight, _WEIGHT_KINDS):
        raise TypeError(f"hotgemm: {name} must be a tensor or a QuantizedWeight, but is {type(weight).__name__}")


def split_norm(rms_norm: tuple[Tensor, float]) -> tuple[Tensor, float]:
    if isinstance(rms_norm, (tuple, list)) and len(rms_norm) == 2:
        gain, eps = rms_norm
        if isinstance(gain, Tensor) and isinstance(eps, (float, int)):
            return gain, eps
        found = f"({type(gain).__name__}, {type(eps).__name__})"
    else:
        found = type(rms_norm).__name__
    raise TypeError(f"hotgemm: rms_norm must be (gain, eps), a tensor and a number, but is {found}")


def autocast(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    gain: Tensor | None,
    residual: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Weight, Tensor | None, Tensor | None, Tensor | None, torch.dtype | None]:
    """The same arguments, as autocast wants them."""
    dtype = _routing.autocast_product_dtype(x)
    if dtype is None:
        return x, weight, bias, gain, residual, out_dtype
    bias, gain, residual = (_routing.autocast_companion(each, dtype) for each in (bias, gain, residual))
    if out_dtype is None and isinstance(residual, Tensor):
        out_dtype = residual.dtype  # as in PyTorch, where adding a 16-bit product to fp32 gives fp32
    return x.to(dtype), _routing.autocast(weight, dtype), bias, gain, residual, out_dtype


def _step_by_step(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    activation: _activations.Activation | None,
    residual: Tensor | None,
    dtype: torch.dtype,
    kernel_flags: int | None,
) -> Tensor:
    """The product is ours and differentiable if there are `kernel_flags`, and otherwise PyTorch's."""
    checks.optional_tensors(bias=bias, residual=residual)
    check_unscaled_x(x, weight)
    _activations.encode(activation)  # refuses an unknown name before any work is done
    widen = activation is not None or residual is not None or dtype is not x.dtype

    def product(rows: Tensor) -> Tensor:
        if kernel_flags is None:
            return unfused.pytorch_linear(rows, weight, bias, widen=widen)
        return autograd.linear(rows, weight, bias, kernel_flags | _options.FLOAT_RESULT if widen else kernel_flags)

    return unfused.linear(product, x, None if gain is None else (gain, eps), activation, residual).to(dtype)
