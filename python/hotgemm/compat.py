"""The entry points that existing fp16 GEMM programs call, on hotgemm's kernels. Autocast changes none of them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from . import _linear, _matmul, _quantized_x, _routing
from ._ops import checks

__all__ = ["gemm_lowbit", "gemm_lowbit_cuda", "matmul", "run"]


def run(A: Tensor, B: Tensor) -> Tensor:
    """`A[M, K] @ B[N, K].T` for fp16 CUDA matrices, as a new tensor on the current stream."""
    _check_matrices(A=A, B=B)
    _check_on_gpu(A=A, B=B)
    _check_half(A=A, B=B)
    if A.shape[1] != B.shape[1]:
        raise RuntimeError(f"hotgemm: A [M, K] and B [N, K] must agree on K, but {_shapes(A=A, B=B)}")
    if _routing.autocast_may_apply():
        return _linear.linear(A, B, out=A.new_empty(len(A), len(B)))
    return _linear.linear(A, B)


def gemm_lowbit_cuda(a: Tensor, b: Tensor, c: Tensor, M: int, N: int, K: int) -> None:
    """Writes `a[M, K] @ b[K, N]` into the fp16 matrix `c`. All three are CUDA tensors of just those sizes."""
    _check_matrices(a=a, b=b, c=c)
    _check_on_gpu(a=a, b=b, c=c)
    for name, tensor, labels, sizes in (("a", a, "M, K", [M, K]), ("b", b, "K, N", [K, N]), ("c", c, "M, N", [M, N])):
        if list(tensor.shape) != sizes:
            raise RuntimeError(f"hotgemm: {name} must have shape [{labels}] = {sizes}, but has {list(tensor.shape)}")
    _write_product(a, b, c)


def gemm_lowbit(a: Tensor, b: Tensor, c: Tensor, w_scale: float = 1.0, x_scale: float = 1.0) -> None:
    """Writes `(a[M, K] @ b[K, N]) / (w_scale * x_scale)` into the fp16 matrix `c`."""
    _check_matrices(a=a, b=b, c=c)
    scale = float(w_scale) * float(x_scale)
    if scale == 0 or not math.isfinite(scale):
        raise ValueError(f"hotgemm: w_scale and x_scale must be finite and not 0, but are {w_scale} and {x_scale}")
    _write_product(a, b, c, alpha=1 / scale)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a[M, K] @ b[K, N]` for any strides, summed in fp32. The result is fp16 whatever the operands are."""
    _check_matrices(a=a, b=b)
    c = a.new_empty(len(a), b.shape[1], dtype=torch.float16)
    _write_product(a, b, c)
    return c


def _write_product(a: Tensor, b: Tensor, c: Tensor, alpha: float = 1.0) -> None:
    _check_half(c=c)
    if a.shape[1] != b.shape[0]:
        raise RuntimeError(f"hotgemm: Incompatible dimensions for a [M, K] times b [K, N]: {_shapes(a=a, b=b)}")
    if c.shape != (len(a), b.shape[1]):
        raise RuntimeError(f"hotgemm: c must have shape [M, N] = {[len(a), b.shape[1]]}, but has {list(c.shape)}")
    if c.device != a.device:
        raise RuntimeError(f"hotgemm: c must be on {a.device} like a, but is on {c.device}")
    if _quantized_x.has_matmul(a, b, c):
        _quantized_x.matmul(a, b, c, alpha)
        return
    wider = a.dtype if a.element_size() > 1 else b.dtype
    dtype = wider if wider in _routing.KERNEL_DTYPES else torch.float16  # each holds int8 and fp8 exactly
    a, b = (operand.to(dtype) if operand.element_size() == 1 else operand for operand in (a, b))
    if a.dtype is torch.float16:
        _matmul.matmul(a, b, out=c, alpha=alpha)
    else:
        c.copy_(_matmul.matmul(a, b, out=c.new_empty(c.shape, dtype=torch.float32), alpha=alpha))


def _check_matrices(**tensors: Tensor) -> None:
    checks.tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.dim() != 2:
            raise RuntimeError(f"hotgemm: {name} must be 2-D, but has shape {list(tensor.shape)}")


def _check_on_gpu(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not _routing.is_on_gpu(tensor):
            raise RuntimeError(f"hotgemm: {name} must be a CUDA tensor, but is on {tensor.device}")


def _check_half(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype is not torch.float16:
            raise RuntimeError(f"hotgemm: {name} must be float16, but is {tensor.dtype}")


def _shapes(**tensors: Tensor) -> str:
    return " and ".join(f"{name} has shape {list(tensor.shape)}" for name, tensor in tensors.items())
