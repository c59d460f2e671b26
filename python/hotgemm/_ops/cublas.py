"""The dense operators on PyTorch's GPU kernels, for the products that cards.py leaves to them.

Unlike unfused.py, this keeps the operands in 16 bits, and so rounds where the same steps in PyTorch would.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _activations, _options, _routing
from . import checks, results, unfused


def linear(
    out: Tensor | None,
    x: Tensor,
    weight: Tensor,
    flags: int,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float = 0.0,
    activation: int = 0,
    residual: Tensor | None = None,
    clamp: list[float] | None = None,
) -> Tensor:
    _check_linear(x, weight, bias=bias, residual=residual, gain=gain)
    dtype = _result_dtype(x, out, flags)
    with unfused.autocast_off(x):
        if gain is not None:
            checks.shape("rms_norm's gain", gain, x.shape[-1:])
            # The compiler fuses the steps by itself.
            in_one_kernel = gain.dtype is x.dtype and not torch.compiler.is_compiling()
            x = F.rms_norm(x, gain.shape, gain, eps) if in_one_kernel else unfused.rms_norm(x, gain, eps)
        if bias is not None:
            checks.broadcasts("bias", bias, weight.shape[:1])
            if bias.dtype is not dtype or bias.shape != weight.shape[:1]:
                bias = bias.to(dtype).expand(len(weight))
        if out is not None and activation == 0 and residual is None and _can_write(out, x, weight.T):
            return torch.addmm(out if bias is None else bias, x, weight.T, beta=int(bias is not None), out=out)

        if dtype is x.dtype:
            y = F.linear(x, weight, bias)
        else:
            y = _product(x, weight.T, dtype, 1.0) if bias is None else _product(x, weight.T, dtype, 1.0) + bias
        if activation != 0:
            y = _activations.apply(_activations.decode(activation, clamp), y)
        if residual is not None:
            checks.broadcasts("residual", residual, y.shape)
            if residual is out:
                results.check_fits(out, y)
                return out.add_(y)
            y = (y + residual).to(dtype)
        return results.deliver(y, out)


def matmul(out: Tensor | None, a: Tensor, b: Tensor, flags: int, alpha: float, beta: float) -> Tensor:
    checks.matmul_operands(a, b)
    dtype = _result_dtype(a, out, flags)
    with unfused.autocast_off(a):
        if out is not None and _can_write(out, a, b):
            return torch.addmm(out, a, b, alpha=alpha, beta=beta, out=out)
        if out is None or beta == 0:
            return results.deliver(_product(a, b, dtype, alpha), out)
        y = _product(a, b, torch.float32, alpha)
        results.check_fits(out, y)
        return out.copy_(torch.add(y, out, alpha=beta))


def _result_dtype(first: Tensor, out: Tensor | None, flags: int) -> torch.dtype:
    return _options.result_dtype(flags, first.dtype) if out is None else results.dtype(first, out, None)


def _check_linear(x: Tensor, weight: Tensor, **companions: Tensor | None) -> None:
    checks.linear_operands(x, weight)
    for name, tensor in companions.items():
        if tensor is not None:
            checks.optional_tensors(**{name: tensor})
            checks.companion("rms_norm's gain" if name == "gain" else name, tensor, x)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and not _routing.is_transformed()


def _can_write(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether cuBLAS can write `a @ b` straight into `out`. PyTorch would resize one of another shape."""
    if torch.compiler.is_compiling() or not all(_is_plain(each) and each.dim() == 2 for each in (out, a, b)):
        return False
    fits = out.shape == (len(a), b.shape[1]) and out.dtype is a.dtype and out.device == a.device
    return fits and not any(out.untyped_storage() is each.untyped_storage() for each in (a, b))


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, alpha: float) -> Tensor:
    """Scales before it rounds, since the product alone may be beyond fp16."""
    if dtype is a.dtype and alpha == 1:
        return torch.matmul(a, b)
    if not (a.is_cuda and _is_plain(a) and _is_plain(b)):  # only CUDA tensors have a product into fp32
        return unfused.pytorch_matmul(a, b, alpha, widen=True).to(dtype)
    if b.dim() == 1:
        return _product(a, b[:, None], dtype, alpha)[..., 0]
    if a.dim() == 1:
        return _product(a[None], b, dtype, alpha)[..., 0, :]

    if b.dim() == 2:
        batch, left, right = a.shape[:-2], a.flatten(0, -2)[None], b[None]
    else:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        left, right = (each.expand(*batch, *each.shape[-2:]).flatten(0, -3) for each in (a, b))
    if dtype is a.dtype:
        y = torch.baddbmm(a.new_empty(()), left, right, beta=0, alpha=alpha)
    else:
        y = torch.bmm(left, right, out_dtype=dtype)
        y = y if alpha == 1 else y.mul_(alpha)
    return y.view(*batch, a.shape[-2], b.shape[-1])
