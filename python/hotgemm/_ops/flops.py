"""What `FlopCounterMode` counts for each product: a multiplication and an addition a term, as for PyTorch's own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.utils.flop_counter import register_flop_formula

from . import groups
from .binding import OPERATORS

Shape = Sequence[int]


@register_flop_formula(OPERATORS.linear)
def _linear(x: Shape, weight: Shape, *rest: Any, **keywords: Any) -> int:
    return 2 * math.prod(x) * weight[0]


@register_flop_formula(OPERATORS.quantized_linear)
def _quantized_linear(x: Shape, packed: Shape, n: int, *rest: Any, **keywords: Any) -> int:
    return 2 * math.prod(x) * n


@register_flop_formula(OPERATORS.matmul)
def _matmul(a: Shape, *rest: Any, out_shape: Shape, **keywords: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1]


@register_flop_formula(OPERATORS.linear_out)
def _linear_out(out: Shape, x: Shape, weight: Shape, *rest: Any, **keywords: Any) -> int:
    return 2 * math.prod(x) * weight[0]


@register_flop_formula(OPERATORS.quantized_linear_out)
def _quantized_linear_out(out: Shape, x: Shape, packed: Shape, n: int, *rest: Any, **keywords: Any) -> int:
    return 2 * math.prod(x) * n


@register_flop_formula(OPERATORS.matmul_out)
def _matmul_out(out: Shape, a: Shape, *rest: Any, **keywords: Any) -> int:
    return 2 * math.prod(out) * a[-1]


@register_flop_formula(OPERATORS.experts)
def _experts(
    x: Shape,
    gate_up: Shape,
    gate_up_packing: Shape | None,
    down: Shape,
    down_packing: Shape | None,
    ids: Shape,
    *rest: Any,
    **keywords: Any,
) -> int:
    """Every slot counts, since the host does not know which ids are out of range."""
    return 2 * math.prod(ids) * (_expert_size(gate_up, gate_up_packing) + _expert_size(down, down_packing))


@register_flop_formula(OPERATORS.grouped_linear)
def _grouped_linear(x: Shape, weight: Shape, packing: Shape | None, *rest: Any, **keywords: Any) -> int:
    return 2 * x[0] * _expert_size(weight, packing)


@register_flop_formula(OPERATORS.experts_out)
def _experts_out(out: Shape, *arguments: Any, **keywords: Any) -> int:
    return int(_experts(*arguments))


@register_flop_formula(OPERATORS.grouped_linear_out)
def _grouped_linear_out(out: Shape, *arguments: Any, **keywords: Any) -> int:
    return int(_grouped_linear(*arguments))


def _expert_size(weight: Shape, packing: Shape | None) -> int:
    """N times K. A dense stack's shape and a packed one's packing both start with E, N and K."""
    return math.prod((packing or weight)[1:3])


@register_flop_formula([groups.OPERATORS.multiply_each, groups.OPERATORS.sum_each])
def _each_group(a: Shape, b: Shape, *rest: Any, **keywords: Any) -> int:
    return 2 * math.prod(a) * b[1]
