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


@register_flop_formula([groups.OPERATORS.multiply_each, groups.OPERATORS.sum_each])
def _each_group(a: Shape, b: Shape, *rest: Any, **keywords: Any) -> int:
    return 2 * math.prod(a) * b[1]
