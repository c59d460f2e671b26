"""Which dense products go to PyTorch on the cards that hotgemm is not tuned for. src/plan/outlook.cpp has the rule."""

from __future__ import annotations

import ctypes
import functools
import operator

import torch
from torch import Tensor

from .. import _options
from . import capi

_PREFILL = 4096  # tokens; it also stands for any more, and for a number that is not known


def why_pytorch(x: Tensor, weight: Tensor, flags: int, card: str | None = None) -> str | None:
    """Why PyTorch should compute `x @ weight.T` on that card or on x's own, or None if hotgemm should."""
    if _options.needs_own_kernels(flags) or x.dtype not in capi.DTYPES:
        return None
    device = -1 if card or not x.is_cuda else x.device.index
    if weight.dim() == 2 and weight.numel() > 0:
        (n, k), (pitch, stride) = weight.shape, weight.stride()
        sizes = (x.numel() // k, n, k, pitch, stride)
        if type(x) is Tensor and not torch.compiler.is_compiling():
            return _ask(
                card, device, x.dtype, min(sizes[0], _PREFILL), n, k, pitch, stride, weight.storage_offset() % 8
            )
        if _are_static(sizes):
            return _ask_once(card, device, x.dtype, *[operator.index(size) for size in sizes], 0)
    return _ask_once(card, device, x.dtype, _PREFILL, _PREFILL, _PREFILL, _PREFILL, 1, 0)


def _are_static(sizes: tuple[int, ...]) -> bool:
    """A choice by a symbolic size would pin it, and so cost a compilation for each value."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return all(has_static_value(size) for size in sizes)


def _ask_once(card: str | None, device: int, dtype: torch.dtype, *sizes: int) -> str | None:
    """`_ask`, whose answer `torch.compile` keeps as a constant."""
    return _ask(card, device, dtype, *sizes)


_ask_once._dynamo_marked_constant = True  # type: ignore[attr-defined]  # compiled code guards the device and sizes


@functools.lru_cache(maxsize=1 << 14)
def _ask(
    card: str | None, device: int, dtype: torch.dtype, m: int, n: int, k: int, pitch: int, stride: int, offset: int
) -> str | None:
    """Describes the problem by its sizes, since a tensor made here would appear in the caller's traced graph."""
    code = capi.DTYPES[dtype]
    problem = capi.Problem(ctypes.sizeof(capi.Problem), 1, max(m, 1), n, k, 1, 0)
    problem.x, problem.out = capi.Matrix(None, code, 0, k, 1), capi.Matrix(None, code, 0, n, 1)
    problem.weight = capi.Matrix(offset * dtype.itemsize, code, 0, pitch, stride)
    with torch.cuda.device(device):
        reason: str | None = capi.explain(problem, card=card)["prefer_cublas"]
    return reason
