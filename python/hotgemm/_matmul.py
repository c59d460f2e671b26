"""`matmul`."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _options, _routing
from ._ops import autograd, binding, nested, results, sharding, unfused


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Tensor:
    """Computes `alpha * a @ b + beta * out`, with `torch.matmul`'s rules for vectors, batches and broadcasting.

    Args:
        a: `[..., M, K]` or `[K]`, with any strides.
        b: `[..., K, N]` or `[K]`, of a's dtype. fp32 operands follow `torch.set_float32_matmul_precision`.
        out: Receives the result and is returned. It may overlap neither operand.
        out_dtype: a's dtype, or `torch.float32`.
        alpha: Scales the product before it is rounded.
        beta: Scales what `out` held. With 0, that is not read.
    """
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        raise TypeError(f"hotgemm: a and b must be tensors, but are {type(a).__name__} and {type(b).__name__}")
    if out is None:
        if beta != 0:
            raise ValueError(f"hotgemm: beta is {beta}, but there is no out for it to scale")
        if _routing.autocast_may_apply() and (autocast_dtype := _routing.autocast_dtype(a)) is not None:
            a, b = _routing.autocast(a, autocast_dtype), _routing.autocast(b, autocast_dtype)
    if a.is_nested or b.is_nested:
        nested.refuse_out(out)
        if b.is_nested or b.dim() != 2:  # a batch of different shapes, for which there is no kernel
            return _step_by_step(a, b, None, results.dtype(a, None, out_dtype), alpha, beta, None)
        return nested.like(a, matmul(nested.rows(a), b, out_dtype=out_dtype, alpha=alpha))

    dtype = a.dtype
    flags = _options.flags(dtype)
    has_kernel = _routing.is_on_gpu(a) and dtype in _routing.KERNEL_DTYPES
    is_sharded = type(a) is not Tensor and sharding.is_dtensor(type(a))
    if not has_kernel or (is_sharded and out is not None) or _routing.needs_gradient(a, b, out):
        return _step_by_step(a, b, out, results.dtype(a, out, out_dtype), alpha, beta, flags if has_kernel else None)

    if out_dtype is not None:
        flags |= results.flag(a, out, out_dtype)
    return binding.matmul(out, a, b, flags, alpha, beta)


def _step_by_step(
    a: Tensor, b: Tensor, out: Tensor | None, dtype: torch.dtype, alpha: float, beta: float, kernel_flags: int | None
) -> Tensor:
    """The product is ours and differentiable if there are `kernel_flags`, and otherwise PyTorch's."""
    widen = beta != 0 or dtype is not a.dtype
    if kernel_flags is None:
        result = unfused.pytorch_matmul(a, b, alpha, widen=widen)
    else:
        result = autograd.matmul(a, b, kernel_flags | _options.FLOAT_RESULT if widen else kernel_flags, alpha)
    if out is not None and beta != 0:
        results.check_fits(out, result)
        result = result + out if beta == 1 else result + beta * out.to(result.dtype)
    return results.deliver(result.to(dtype), out)
