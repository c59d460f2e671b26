"""Each activation's code in the C API, and its definition in PyTorch's operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class ClampedSwiGLU:
    """The gated activation `g * sigmoid(alpha * g) * (u + offset)`.

    `g` is the gate, cut off above `limit`, and `u` is its partner, clamped to ±`limit`. gpt-oss has
    `ClampedSwiGLU(7, 1.702, 1)`, and DeepSeek-V4 `ClampedSwiGLU(10)`.
    """

    __module__ = "hotgemm"  # the name in pickles

    limit: float
    alpha: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        for name, value in (("limit", self.limit), ("alpha", self.alpha), ("offset", self.offset)):
            if not isinstance(value, (float, int)):
                raise TypeError(f"hotgemm: {name} must be a number, but is {type(value).__name__}")
            if name != "limit" and not -math.inf < value < math.inf:
                raise ValueError(f"hotgemm: {name} must be finite, but is {value}")
        if not self.limit > 0:
            raise ValueError(f"hotgemm: limit must be positive, but is {self.limit}")

    def _apply(self, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up.clamp(-self.limit, self.limit) + self.offset)


Name = Literal["relu", "relu2", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "relu2_glu"]
Activation = Name | ClampedSwiGLU


class _Named(NamedTuple):
    code: int
    function: Callable[[Tensor], Tensor]
    is_gated: bool = False


def _gelu_tanh(y: Tensor) -> Tensor:
    return F.gelu(y, approximate="tanh")


def _squared_relu(y: Tensor) -> Tensor:
    return F.relu(y).square()


_BY_NAME = {
    "relu": _Named(1, F.relu),
    "relu2": _Named(8, _squared_relu),
    "gelu": _Named(2, F.gelu),
    "gelu_tanh": _Named(3, _gelu_tanh),
    "silu": _Named(4, F.silu),
    "swiglu": _Named(5, F.silu, is_gated=True),
    "geglu": _Named(6, _gelu_tanh, is_gated=True),
    "relu2_glu": _Named(7, _squared_relu, is_gated=True),
}
_CLAMPED_SWIGLU = 9
_NAMES: dict[int, Any] = {each.code: name for name, each in _BY_NAME.items()}
GATED_CODES = frozenset({_CLAMPED_SWIGLU, *(each.code for each in _BY_NAME.values() if each.is_gated)})


def encode(activation: Activation | None) -> tuple[int, list[float] | None]:
    """The `activation` and `clamp` of the operators and the C API. Refuses what is no activation."""
    if isinstance(activation, str) and activation in _BY_NAME:
        return _BY_NAME[activation].code, None
    if activation is None:
        return 0, None
    if isinstance(activation, ClampedSwiGLU):
        return _CLAMPED_SWIGLU, [float(activation.limit), float(activation.alpha), float(activation.offset)]
    raise ValueError(
        f"hotgemm: activation must be None, a ClampedSwiGLU or one of {', '.join(_BY_NAME)}, but is {activation!r}"
    )


def decode(code: int, clamp: list[float] | None) -> Activation:
    """The reverse of `encode`, for a code other than 0."""
    activation: Activation = _NAMES[code] if clamp is None else ClampedSwiGLU(*clamp)
    return activation


def columns(code: int, rows: int) -> int:
    """How many columns an activation makes of a weight's `rows`."""
    return rows // 2 if code in GATED_CODES else rows


def check_rows(code: int, name: str, rows: int) -> None:
    if code in GATED_CODES and rows % 2:
        raise RuntimeError(
            f"hotgemm: a gated activation needs a weight with an even number of rows, but {name} has {rows}"
        )


def apply(activation: Activation, y: Tensor) -> Tensor:
    check_rows(encode(activation)[0], "weight", y.shape[-1])
    half = y.shape[-1] // 2
    if isinstance(activation, ClampedSwiGLU):
        return activation._apply(y[..., :half], y[..., half:])
    _, function, is_gated = _BY_NAME[activation]
    return function(y[..., :half]) * y[..., half:] if is_gated else function(y)


def spellings(name: Name) -> list[Callable[[Tensor], Tensor]]:
    """The ways in which models write an activation, for matching their graphs."""
    _, function, is_gated = _BY_NAME[name]

    def sliced(y: Tensor) -> Tensor:
        return apply(name, y)

    def chunked(y: Tensor) -> Tensor:  # as in Phi-3 and GLM
        gate, up = y.chunk(2, -1)
        return up * function(gate)

    return [sliced, chunked] if is_gated else [sliced]
