"""`out` and `out_dtype`, as far as Python handles them."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _options
from . import checks


def dtype(first: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    """The checked dtype of a product whose first operand is `first`."""
    if out is not None and not isinstance(out, Tensor):
        checks.tensors(out=out)
    check_dtypes_agree(out, out_dtype)
    name, wanted = ("out_dtype", out_dtype or first.dtype) if out is None else ("out", out.dtype)
    if wanted not in (first.dtype, torch.float32):
        raise RuntimeError(f"hotgemm: {name} must be {first.dtype} like the operands, or float32, but is {wanted!r}")
    return wanted


def check_dtypes_agree(out: Tensor | None, out_dtype: torch.dtype | None) -> None:
    if out is not None and out_dtype not in (None, out.dtype):
        raise RuntimeError(f"hotgemm: out must be {out_dtype} as out_dtype says, but is {out.dtype}")


def flag(first: Tensor, out: Tensor | None, out_dtype: torch.dtype | None) -> int:
    return 0 if dtype(first, out, out_dtype) is first.dtype else _options.FLOAT_RESULT


def check_fits(out: Tensor, result: Tensor) -> None:
    if out.device != result.device:
        raise RuntimeError(f"hotgemm: out must be on {result.device} like the operands, but is on {out.device}")
    checks.shape("out", out, result.shape)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Copies into `out`, if there is one, in a way that autograd follows."""
    if out is None:
        return result
    check_fits(out, result)
    return out.copy_(result)
