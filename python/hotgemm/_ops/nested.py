"""A nested tensor as the rows of all its components, which one product takes at once."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor


def rows(x: Any) -> Tensor:
    if x.layout is torch.jagged:
        if x._ragged_idx == x.dim() - 1:
            raise RuntimeError(
                f"hotgemm: a nested tensor's last dimension must not be ragged, but its shape is {x.shape}"
            )
        values: Tensor = x.values()
        return values
    return torch.cat([part.reshape(-1, x.size(-1)) for part in x.unbind()])


def matching_rows(residual: Any, x: Tensor) -> Any:
    """The residual for `rows(x)`. One that is not nested is the same for every row."""
    if not isinstance(residual, Tensor):
        return residual
    if not residual.is_nested:
        if math.prod(residual.shape[:-1]) == 1:
            return residual.flatten()
    elif residual.layout is x.layout and _leading_sizes(residual) == _leading_sizes(x):
        return rows(residual)
    raise RuntimeError("hotgemm: residual must be nested like x, or a single row")


def like(x: Any, result: Tensor) -> Tensor:
    """The result for `rows(x)`, nested as x is."""
    if x.layout is torch.jagged:
        limits = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
        return torch.nested.nested_tensor_from_jagged(result, x.offsets(), x.lengths(), x._ragged_idx, **limits)
    sizes = _leading_sizes(x)
    parts = result.split([math.prod(each) for each in sizes])
    return torch.nested.as_nested_tensor(
        [part.view(*each, result.shape[-1]) for part, each in zip(parts, sizes, strict=True)]
    )


def refuse(name: str) -> NoReturn:
    raise RuntimeError(f"hotgemm: {name} must not be nested here; pass its rows, such as {name}.values()")


def refuse_out(out: Tensor | None) -> None:
    if out is not None:
        raise RuntimeError("hotgemm: out must be None for a product of nested tensors")


def _leading_sizes(x: Tensor) -> list[torch.Size]:
    return [x.shape[:-1]] if x.layout is torch.jagged else [part.shape[:-1] for part in x.unbind()]
