"""The fake kernels by which `torch.compile` learns the shapes of results.

They leave the checks of shapes to the real kernels: one here would put a guard on M.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _activations, _options
from . import checks
from .binding import OPERATORS, Groups, Layer, Rest


def _fake_linear(x: Tensor, weight: Tensor, flags: int, *rest: Any, **keywords: Any) -> Tensor:
    columns = _activations.columns(Rest(*rest, **keywords).activation, weight.shape[0])
    return x.new_empty((*x.shape[:-1], columns), dtype=_result_dtype(x, flags))


def _fake_quantized_linear(x: Tensor, packed: Tensor, n: int, k: int, kind: int, *rest: Any, **keywords: Any) -> Tensor:
    return _fake_linear(x, x.new_empty(n, k), *rest, **keywords)


def _fake_matmul(a: Tensor, b: Tensor, flags: int, alpha: float) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return a.new_empty((*batch, *a.shape[-2:-1], *columns), dtype=_result_dtype(a, flags))


def _fake_experts(
    x: Tensor, gate_up: Tensor, gate_up_packing: Any, down: Tensor, down_packing: Any, *rest: Any
) -> Tensor:
    return x.new_empty(x.shape, dtype=_result_dtype(x, Layer(x, gate_up, down, *rest).flags))


def _fake_grouped_linear(x: Tensor, weight: Tensor, packing: list[int] | None, *rest: Any, **keywords: Any) -> Tensor:
    groups = Groups(x, weight, *rest, **keywords)
    columns = _activations.columns(groups.activation, (packing or weight.shape)[1])
    return x.new_empty(x.shape[0], columns, dtype=_result_dtype(x, groups.flags))


def _fake_route(logits: Tensor, top_k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _fake_write_to_out(*arguments: object, **keywords: object) -> None:
    return None


def _result_dtype(first: Tensor, flags: int) -> torch.dtype:
    return _options.result_dtype(flags, first.dtype)


def _register(name: str, fake: Callable[..., Any]) -> None:
    """One meta tensor among real ones brings a call here too, which would then return memory that nothing wrote."""
    names = [each.name for each in getattr(OPERATORS, name).default._schema.arguments]

    def checked(*arguments: Any, **keywords: Any) -> Any:
        named = [*zip(names, arguments, strict=False), *keywords.items()]
        first, *others = [pair for pair in named if isinstance(pair[1], Tensor)]
        for other in others:
            checks.same_device(*other, *first)
        return fake(*arguments, **keywords)

    torch.library.register_fake(f"hotgemm::{name}", checked)


_PRODUCTS: dict[str, Callable[..., Tensor]] = {
    "linear": _fake_linear,
    "quantized_linear": _fake_quantized_linear,
    "matmul": _fake_matmul,
    "experts": _fake_experts,
    "grouped_linear": _fake_grouped_linear,
}
for _name, _fake in _PRODUCTS.items():
    _register(_name, _fake)
    _register(f"{_name}_out", _fake_write_to_out)
_register("route", _fake_route)
_register("unpack", _fake_write_to_out)
