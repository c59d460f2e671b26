"""The compiled operators, and what `torch.compile` needs to know about them. None of them has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _activations, _libraries, _options

torch.ops.load_library(str(_libraries.find("libhotgemm_torch.so")))

linear: Callable[..., Tensor] = torch.ops.hotgemm.linear.default
linear_out: Callable[..., None] = torch.ops.hotgemm.linear_out.default
explain_linear: Callable[..., str] = torch.ops.hotgemm.explain_linear.default
matmul: Callable[..., Tensor] = torch.ops.hotgemm.matmul.default
matmul_out: Callable[..., None] = torch.ops.hotgemm.matmul_out.default
quantized_linear: Callable[..., Tensor] = torch.ops.hotgemm.quantized_linear.default
quantized_linear_out: Callable[..., None] = torch.ops.hotgemm.quantized_linear_out.default
explain_quantized_linear: Callable[..., str] = torch.ops.hotgemm.explain_quantized_linear.default
quantize: Callable[..., None] = torch.ops.hotgemm.quantize.default
pack: Callable[..., Tensor] = torch.ops.hotgemm.pack.default
unpack: Callable[..., None] = torch.ops.hotgemm.unpack.default


# Fake kernels give shapes and leave the checks to the real ones: a check here would put a guard on M.
def _fake_linear(
    x: Tensor,
    weight: Tensor,
    flags: int,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    eps: float = 0.0,
    activation: int = 0,
    residual: Tensor | None = None,
) -> Tensor:
    columns = weight.shape[0] // 2 if activation in _activations.GATED_CODES else weight.shape[0]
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


torch.library.register_fake("hotgemm::linear", _fake_linear)
torch.library.register_fake("hotgemm::matmul", _fake_matmul)
torch.library.register_fake("hotgemm::linear_out", _fake_write_to_out)
torch.library.register_fake("hotgemm::matmul_out", _fake_write_to_out)
torch.library.register_fake("hotgemm::quantized_linear", _fake_quantized_linear)
torch.library.register_fake("hotgemm::quantized_linear_out", _fake_write_to_out)
torch.library.register_fake("hotgemm::unpack", _fake_write_to_out)
