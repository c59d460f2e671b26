"""The calls of the compiled operators, for dense and quantized weights alike. None of them has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _routing
from . import cards, checks, cublas, libraries, nested

if TYPE_CHECKING:
    from .._linear import Weight
    from .._quantized.weight import QuantizedWeight

torch.ops.load_library(str(libraries.find("libhotgemm_torch.so")))

OPERATORS = torch.ops.hotgemm

quantize: Callable[..., None] = OPERATORS.quantize.default
unpack: Callable[..., None] = OPERATORS.unpack.default
_pack: Callable[..., Tensor] = OPERATORS.pack.default

# Each product's operator that allocates its result, and the one that writes `out`.
_LINEAR = OPERATORS.linear.default, OPERATORS.linear_out.default
_QUANTIZED_LINEAR = OPERATORS.quantized_linear.default, OPERATORS.quantized_linear_out.default
_MATMUL = OPERATORS.matmul.default, OPERATORS.matmul_out.default
_EXPERTS = OPERATORS.experts.default, OPERATORS.experts_out.default
_GROUPED_LINEAR = OPERATORS.grouped_linear.default, OPERATORS.grouped_linear_out.default
_ROUTE = OPERATORS.route.default, None


class Rest(NamedTuple):
    """The arguments of the `linear` operators that follow `flags`, as src/torch/linear.cpp defines them."""

    bias: Tensor | None = None
    gain: Tensor | None = None
    eps: float = 0.0
    activation: int = 0
    residual: Tensor | None = None
    clamp: list[float] | None = None
    x_scales: Tensor | None = None  # only with a quantized weight


class Layer(NamedTuple):
    """The arguments of the `experts` operators, as src/torch/experts.cpp defines them, but for the weights' packing."""

    x: Tensor
    gate_up: Weight
    down: Weight
    ids: Tensor
    weights: Tensor
    flags: int
    activation: int
    clamp: list[float] | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gain: Tensor | None
    eps: float
    residual: Tensor | None


class Groups(NamedTuple):
    """The arguments of the `grouped_linear` operators, as src/torch/grouped.cpp defines them, but for the packing."""

    x: Tensor
    weight: Weight
    offsets: Tensor
    flags: int
    bias: Tensor | None = None
    activation: int = 0
    clamp: list[float] | None = None


def linear(out: Tensor | None, x: Tensor, weight: Weight, flags: int, rest: tuple[Any, ...]) -> Tensor:
    """`rest` is the start of a `Rest`, as far as it differs from the defaults."""
    if isinstance(weight, Tensor):
        if _routing.has_other_cards() and cards.why_pytorch(x, weight, flags):
            return cublas.linear(out, x, weight, flags, *rest)
        return _call(_LINEAR, out, (x, weight, flags, *rest))
    return _call(_QUANTIZED_LINEAR, out, (x, _packed("weight", weight, x), *weight._for_operators, flags, *rest))


def packed_linear(out: Tensor | None, *arguments: Any) -> Tensor:
    """For packed bytes that no `QuantizedWeight` holds."""
    return _call(_QUANTIZED_LINEAR, out, arguments)


def matmul(out: Tensor | None, a: Tensor, b: Tensor, flags: int, alpha: float, beta: float) -> Tensor:
    if _routing.has_other_cards() and cards.why_pytorch(a, b.T if b.dim() == 2 else b, flags):
        return cublas.matmul(out, a, b, flags, alpha, beta)
    return _call(_MATMUL, out, (a, b, flags, alpha) if out is None else (a, b, flags, alpha, beta))


def experts(out: Tensor | None, layer: Layer) -> Tensor:
    x, gate_up, down, *rest = layer
    return _call(_EXPERTS, out, (x, *_stack("gate_up", gate_up, x), *_stack("down", down, x), *rest))


def grouped_linear(out: Tensor | None, groups: Groups) -> Tensor:
    x, weight, *rest = groups
    return _call(_GROUPED_LINEAR, out, (x, *_stack("weight", weight, x), *rest))


def route(*arguments: Any) -> tuple[Tensor, Tensor]:
    ids, weights = _call(_ROUTE, None, arguments)
    return ids, weights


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


def explain_experts(card: str, out: Tensor | None, layer: Layer) -> str:
    x, gate_up, down, *rest = layer
    return str(OPERATORS.explain_experts(card, out, x, *planned_stack(gate_up), *planned_stack(down), *rest))


def explain_grouped_linear(card: str, out: Tensor | None, groups: Groups) -> str:
    x, weight, *rest = groups
    return str(OPERATORS.explain_grouped_linear(card, out, x, *planned_stack(weight), *rest))


def _call(operators: tuple[Any, Any], out: Tensor | None, arguments: tuple[Any, ...]) -> Tensor:
    # An overload's __call__ only passes its arguments on to _op, at a tenth of a call's host time. Dynamo needs it.
    returning, writing = operators
    try:
        if out is None:
            result: Tensor = (returning if is_dynamo_compiling() else returning._op)(*arguments)
            return result
        (writing if is_dynamo_compiling() else writing._op)(out, *arguments)
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        if not is_dynamo_compiling():  # Dynamo cannot read a schema, and would report that in place of the error
            _check_tensors(returning, out, arguments)
        raise
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)  # so that autograd notices, if it has saved this tensor
    return out


def _check_tensors(operator: Any, out: Tensor | None, arguments: tuple[Any, ...]) -> None:
    """Names what PyTorch's dispatcher refused. It runs only after a failure, so that a good call pays nothing."""
    declared = zip(operator._schema.arguments, arguments, strict=False)
    tensors = {"out": out} | {each.name: value for each, value in declared if "Tensor" in str(each.type)}
    checks.optional_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor is not None and tensor.is_nested:
            nested.refuse(name)


def _packed(name: str, weight: QuantizedWeight, x: Tensor) -> Tensor:
    if not isinstance(packed := weight._stored, Tensor):
        raise RuntimeError(f"hotgemm: {name} must be on {x.device} like x, but is on {weight.device}")
    return packed


def _stack(name: str, weight: Weight, x: Tensor) -> tuple[Tensor, tuple[int, ...] | None]:
    """The two arguments by which an operator takes experts: their tensor, and E, N, K and kind if it is packed."""
    if isinstance(weight, Tensor):
        return weight, None
    return _packed(name, weight, x), (weight._header.experts, *weight._for_operators)


def planned_stack(weight: Weight) -> tuple[Tensor, tuple[int, ...] | None]:
    """Like `_stack`, but a plan reads no bytes, so the weight need not be packed."""
    if isinstance(weight, Tensor):
        return weight, None
    return weight._any_tensor(), (weight._header.experts, *weight._for_operators)


def _raise_if_out_of_memory(error: RuntimeError) -> None:
    """An exception's class does not cross PyTorch's stable ABI, so src/torch/tensors.cpp says it in words."""
    if "CUDA out of memory" in str(error):
        raise torch.OutOfMemoryError(str(error)) from None
