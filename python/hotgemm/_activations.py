"""Each activation's code in the C API, and its definition in PyTorch's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

Name = Literal["relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "relu2_glu"]


class _Activation(NamedTuple):
    code: int
    function: Callable[[Tensor], Tensor]
    is_gated: bool = False


def _gelu_tanh(y: Tensor) -> Tensor:
    return F.gelu(y, approximate="tanh")


def _squared_relu(y: Tensor) -> Tensor:
    return F.relu(y).square()


_BY_NAME = {
    "relu": _Activation(1, F.relu),
    "gelu": _Activation(2, F.gelu),
    "gelu_tanh": _Activation(3, _gelu_tanh),
    "silu": _Activation(4, F.silu),
    "swiglu": _Activation(5, F.silu, is_gated=True),
    "geglu": _Activation(6, _gelu_tanh, is_gated=True),
    "relu2_glu": _Activation(7, _squared_relu, is_gated=True),
}
GATED_CODES = frozenset(activation.code for activation in _BY_NAME.values() if activation.is_gated)


def code(name: str | None) -> int:
    return 0 if name is None else _find(name).code


def apply(name: str, y: Tensor) -> Tensor:
    activation = _find(name)
    if not activation.is_gated:
        return activation.function(y)
    half, odd = y.shape[-1] // 2, y.shape[-1] % 2
    if odd:
        raise RuntimeError(
            f"hotgemm: a gated activation needs a weight with an even number of rows, but weight has {y.shape[-1]}"
        )
    return activation.function(y[..., :half]) * y[..., half:]


def _find(name: str) -> _Activation:
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ValueError(f"hotgemm: activation must be None or one of {', '.join(_BY_NAME)}, but is {name!r}")
    return _BY_NAME[name]
