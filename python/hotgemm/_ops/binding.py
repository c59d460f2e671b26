"""The calls of the compiled operators, for dense and quantized weights alike. None of them has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import libraries

if TYPE_CHECKING:
    from .._linear import Weight

torch.ops.load_library(str(libraries.find("libhotgemm_torch.so")))

OPERATORS = torch.ops.hotgemm

quantize: Callable[..., None] = OPERATORS.quantize.default
unpack: Callable[..., None] = OPERATORS.unpack.default
_pack: Callable[..., Tensor] = OPERATORS.pack.default

# An overload's __call__ only passes its arguments on to _op, at a tenth of a call's host time. Dynamo needs the former.
_linear: Any = OPERATORS.linear.default
_linear_out: Any = OPERATORS.linear_out.default
_quantized_linear: Any = OPERATORS.quantized_linear.default
_quantized_linear_out: Any = OPERATORS.quantized_linear_out.default
_matmul: Any = OPERATORS.matmul.default
_matmul_out: Any = OPERATORS.matmul_out.default


class Rest(NamedTuple):
    """The arguments of the `linear` operators that follow `flags`, as src/torch/linear.cpp defines them."""

    bias: Tensor | None = None
    gain: Tensor | None = None
    eps: float = 0.0
    activation: int = 0
    residual: Tensor | None = None
    clamp: list[float] | None = None


def linear(out: Tensor | None, x: Tensor, weight: Weight, flags: int, rest: tuple[Any, ...]) -> Tensor:
    """`rest` is the start of a `Rest`, as far as it differs from the defaults."""
    if isinstance(weight, Tensor):
        returning, writing, arguments = _linear, _linear_out, (x, weight, flags, *rest)
    elif isinstance(packed := weight._stored, Tensor):
        returning, writing = _quantized_linear, _quantized_linear_out
        arguments = (x, packed, *weight._for_operators, flags, *rest)
    else:
        raise RuntimeError(f"hotgemm: weight must be on {x.device} like x, but is on {weight.device}")
    try:
        if out is None:
            result: Tensor = (returning if is_dynamo_compiling() else returning._op)(*arguments)
            return result
        (writing if is_dynamo_compiling() else writing._op)(out, *arguments)
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        raise
    return _mark_written(out)


def matmul(out: Tensor | None, a: Tensor, b: Tensor, flags: int, alpha: float, beta: float) -> Tensor:
    try:
        if out is None:
            result: Tensor = (_matmul if is_dynamo_compiling() else _matmul._op)(a, b, flags, alpha)
            return result
        (_matmul_out if is_dynamo_compiling() else _matmul_out._op)(out, a, b, flags, alpha, beta)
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
