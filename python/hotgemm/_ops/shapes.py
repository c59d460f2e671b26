"""The fake kernels by which `torch.compile` learns the shapes of results.

They leave the checks to the real kernels: a check here would put a guard on M.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _activations, _options
from .binding import OPERATORS, Rest


def _fake_linear(x: Tensor, weight: Tensor, flags: int, *rest: Any, **keywords: Any) -> Tensor:
    columns = _activations.columns(Rest(*rest, **keywords).activation, weight.shape[0])
    return x.new_empty((*x.shape[:-1], columns), dtype=_result_dtype(x, flags))


def _fake_quantized_linear(x: Tensor, packed: Tensor, n: int, k: int, kind: int, *rest: Any, **keywords: Any) -> Tensor:
    return _fake_linear(x, x.new_empty(n, k), *rest, **keywords)


def _fake_matmul(a: Tensor, b: Tensor, flags: int, alpha: float) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=_result_dtype(a, flags))


def _fake_write_to_out(*arguments: object, **keywords: object) -> None:
    return None


def _result_dtype(first: Tensor, flags: int) -> torch.dtype:
    return torch.float32 if flags & _options.FLOAT_RESULT else first.dtype


torch.library.register_fake(OPERATORS.linear.default, _fake_linear)
torch.library.register_fake(OPERATORS.matmul.default, _fake_matmul)
torch.library.register_fake(OPERATORS.linear_out.default, _fake_write_to_out)
torch.library.register_fake(OPERATORS.matmul_out.default, _fake_write_to_out)
torch.library.register_fake(OPERATORS.quantized_linear.default, _fake_quantized_linear)
torch.library.register_fake(OPERATORS.quantized_linear_out.default, _fake_write_to_out)
torch.library.register_fake(OPERATORS.unpack.default, _fake_write_to_out)
