"""The calls of the compiled operators, for dense and quantized weights alike. None of them has a gradient.

`rest` is `(bias, gain, eps, activation, residual)`, or as many of them as differ from their defaults.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _libraries

if TYPE_CHECKING:
    from .._linear import Weight

torch.ops.load_library(str(_libraries.find("libhotgemm_torch.so")))

OPERATORS = torch.ops.hotgemm

quantize: Callable[..., None] = OPERATORS.quantize.default
unpack: Callable[..., None] = OPERATORS.unpack.default

_linear: Callable[..., Tensor] = OPERATORS.linear.default
_linear_out: Callable[..., None] = OPERATORS.linear_out.default
_quantized_linear: Callable[..., Tensor] = OPERATORS.quantized_linear.default
_quantized_linear_out: Callable[..., None] = OPERATORS.quantized_linear_out.default
_matmul: Callable[..., Tensor] = OPERATORS.matmul.default
_matmul_out: Callable[..., None] = OPERATORS.matmul_out.default
_pack: Callable[..., Tensor] = OPERATORS.pack.default


def linear(out: Tensor | None, x: Tensor, weight: Weight, flags: int, rest: tuple[Any, ...]) -> Tensor:
    if isinstance(weight, Tensor):
        returning, writing, arguments = _linear, _linear_out, (x, weight, flags, *rest)
    elif isinstance(packed := weight._stored, Tensor):
        returning, writing = _quantized_linear, _quantized_linear_out
        arguments = (x, packed, *weight._for_operators, flags, *rest)
    else:
        raise RuntimeError(f"hotgemm: weight must be on {x.device} like x, but is on {weight.device}")
    try:
        if out is None:
            return returning(*arguments)
        writing(out, *arguments)
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        raise
    return _mark_written(out)


def matmul(out: Tensor | None, a: Tensor, b: Tensor, flags: int, alpha: float, beta: float) -> Tensor:
    try:
        if out is None:
            return _matmul(a, b, flags, alpha)
        _matmul_out(out, a, b, flags, alpha, beta)
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        raise
    return _mark_written(out)


def pack(*plain_form: int | Tensor | None) -> Tensor:
    try:
        return _pack(*plain_form)
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        raise


def explain(card: str, out: Tensor | None, x: Tensor, weight: Weight, flags: int, rest: tuple[Any, ...]) -> str:
    if isinstance(weight, Tensor):
        return str(OPERATORS.explain_linear(card, out, x, weight, flags, *rest))
    operands = (x, weight._any_tensor(), *weight._for_operators)
    return str(OPERATORS.explain_quantized_linear(card, out, *operands, flags, *rest))


def _raise_if_out_of_memory(error: RuntimeError) -> None:
    """An exception's class does not cross PyTorch's stable ABI, so src/torch/tensors.cpp says it in words."""
    if "CUDA out of memory" in str(error):
        raise torch.OutOfMemoryError(str(error)) from None


def _mark_written(out: Tensor) -> Tensor:
    """Lets autograd notice that an operator has overwritten a tensor which it may have saved."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out
