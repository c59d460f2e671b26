"""How the operators shard over DTensors. The rules are registered on first use, since DTensor is slow to import."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .. import _activations
from .binding import Rest

Rule = tuple[list[Any], list[Any]]
"""On one dimension of a mesh: the placement of the result, and that of each operand that is present."""


def is_dtensor(kind: type) -> bool:
    """Whether this subclass of Tensor is a DTensor. The first one that is registers the rules."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is None or not issubclass(kind, dtensor):
        return False
    _register()
    return True


is_dtensor._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _register() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(torch.ops.hotgemm.linear.default)(_linear_rules)
    register_sharding(torch.ops.hotgemm.matmul.default)(_matmul_rules)


def _linear_rules(x: Any, weight: Any, flags: int, *arguments: Any, **keywords: Any) -> Iterator[Rule]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    rest = Rest(*arguments, **keywords)
    whole, last = Replicate(), x.ndim - 1
    shape = (*x.shape[:-1], weight.shape[0])

    def rule(result: Any, of_x: Any, of_weight: Any) -> Rule:
        placed = [
            (rest.bias, _following(result, shape, rest.bias)),
            (rest.gain, whole),
            (rest.residual, _following(result, shape, rest.residual)),
        ]
        return [result], [of_x, of_weight, *(placement for operand, placement in placed if operand is not None)]

    yield rule(whole, whole, whole)
    for dimension in range(last):
        yield rule(Shard(dimension), Shard(dimension), whole)
    if rest.activation not in _activations.GATED_CODES:  # a shard of [gate; up] holds no pairs
        yield rule(Shard(last), whole, Shard(0))
    if rest.gain is None and not rest.activation:  # both need a whole sum
        yield rule(Partial(), Shard(last), Shard(1))


def _matmul_rules(a: Any, b: Any, flags: int, alpha: float) -> Iterator[Rule]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    whole, has_rows, has_columns = Replicate(), a.ndim > 1, b.ndim > 1
    batch = max(a.ndim, b.ndim, 2) - 2
    yield [whole], [whole, whole]
    yield [Partial()], [Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0))]
    if has_rows:
        yield [Shard(batch)], [Shard(a.ndim - 2), whole]
    if has_columns:
        yield [Shard(batch + has_rows)], [whole, Shard(b.ndim - 1)]
    for dimension in range(batch):
        own = [dimension - batch + each.ndim - 2 for each in (a, b)]
        spans = [index >= 0 and each.shape[index] != 1 for index, each in zip(own, (a, b), strict=True)]
        if any(spans):
            yield [Shard(dimension)], [Shard(index) if span else whole for index, span in zip(own, spans, strict=True)]


def _following(result: Any, shape: tuple[int, ...], addend: Any) -> Any:
    """The placement of something that is broadcast and added to the result. Being partial too, it counts once."""
    from torch.distributed.tensor import Replicate, Shard

    if addend is None or not result.is_shard():
        return result
    own = result.dim - len(shape) + addend.ndim
    return Shard(own) if own >= 0 and addend.shape[own] == shape[result.dim] else Replicate()
