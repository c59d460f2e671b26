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

# The arguments that have a row for each token, and those that broadcast to them.
_PER_TOKEN = {
    OPERATORS.linear.default: ["x"],
    OPERATORS.quantized_linear.default: ["x"],
    OPERATORS.experts.default: ["x", "ids", "weights"],
    OPERATORS.route.default: ["logits"],
    OPERATORS.grouped_linear.default: [],
}
_BROADCAST = {"residual", "x_scales"}


def _map_tokens(operator: Any, info: Any, dimensions: Dimensions, *arguments: Any) -> tuple[Any, int]:
    names, per_token = [each.name for each in operator._schema.arguments], _PER_TOKEN[operator]
    named = dict(zip(names, arguments, strict=False))
    mapped = {name: dimension for name, dimension in zip(names, dimensions, strict=False) if isinstance(dimension, int)}
    batched = {name: _mapped_first(named[name], mapped.get(name)) for name in [*mapped, *per_token]}

    if mapped.keys() <= {*per_token, *_BROADCAST} and (rank := batched[per_token[0]].dim()) > 1:
        for name, tensor in batched.items():
            named[name] = _with_rank(tensor.expand(info.batch_size, *tensor.shape[1:]), rank)
        return operator(**named), 0
    samples = [{name: batched[name][index] for name in mapped} for index in range(info.batch_size)]
    # With no samples, one of zeros gives the result's shape.
    samples = samples or [{name: batched[name].new_zeros(batched[name].shape[1:]) for name in mapped}]
    results = [operator(**named | sample) for sample in samples]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    return tuple(torch.stack(each)[: info.batch_size] for each in zip(*results, strict=True)), 0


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


for _operator in _PER_TOKEN:
    torch.library.register_vmap(_operator, functools.partial(_map_tokens, _operator))
torch.library.register_vmap(OPERATORS.matmul.default, _map_matmul)
