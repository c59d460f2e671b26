"""How `torch.vmap` maps the operators: as one product, wherever the mapped dimension can become rows or a batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .binding import OPERATORS

Dimensions = Sequence[int | None]
"""For each argument, the dimension that is mapped, if any."""


def _map_linear(operator: Any, info: Any, dimensions: Dimensions, *arguments: Any) -> tuple[Tensor, int]:
    names = [each.name for each in operator._schema.arguments]
    named = dict(zip(names, arguments, strict=False))
    mapped = {name: dimension for name, dimension in zip(names, dimensions, strict=False) if dimension is not None}
    for name, dimension in mapped.items():
        named[name] = named[name].movedim(dimension, 0)

    if mapped.keys() <= {"x", "residual", "x_scales"} and "x" in mapped and named["x"].dim() > 1:
        for name in mapped:
            named[name] = _with_rank(named[name], named["x"].dim())
        return operator(**named), 0
    samples = (named | {name: named[name][index] for name in mapped} for index in range(info.batch_size))
    return torch.stack([operator(**sample) for sample in samples]), 0


def _map_matmul(info: Any, dimensions: Dimensions, a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, int]:
    a, b = _mapped_first(a, dimensions[0]), _mapped_first(b, dimensions[1])
    a_is_vector, b_is_vector = a.dim() == 2, b.dim() == 2
    a, b = a.unsqueeze(-2) if a_is_vector else a, b.unsqueeze(-1) if b_is_vector else b
    rank = max(a.dim(), b.dim())
    result = OPERATORS.matmul(_with_rank(a, rank), _with_rank(b, rank), *rest)
    result = result.squeeze(-2) if a_is_vector else result
    return result.squeeze(-1) if b_is_vector else result, 0


def _mapped_first(tensor: Tensor, dimension: int | None) -> Tensor:
    return tensor[None] if dimension is None else tensor.movedim(dimension, 0)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Keeps the first dimension first, where broadcasting would push it to the right."""
    return tensor[(slice(None), *[None] * (rank - tensor.dim()))]


for _operator in (OPERATORS.linear.default, OPERATORS.quantized_linear.default):
    torch.library.register_vmap(_operator, functools.partial(_map_linear, _operator))
torch.library.register_vmap(OPERATORS.matmul.default, _map_matmul)
