"""`explain`."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from . import _activations, _linear, _options, _routing
from ._ops import binding, results
from ._quantized.weight import QuantizedWeight


def explain(
    x: Tensor,
    weight: _linear.Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    rms_norm: tuple[Tensor, float] | None = None,
    activation: _activations.Activation | None = None,
    residual: Tensor | None = None,
    constant_weight: bool = False,
    card: str | None = None,
) -> dict[str, Any]:
    """The plan that `linear` follows for these arguments when no gradient is needed: kernel, tile, split, and why.

    Nothing is multiplied. Meta tensors serve as well as real ones.

    Args:
        card: A name such as "H100". The tensors are then planned as if they were on that GPU, which need not be here.
    """
    if not isinstance(x, Tensor) or not isinstance(weight, (QuantizedWeight, Tensor)):
        raise TypeError(f"hotgemm: x and weight must be tensors, but are {type(x).__name__}, {type(weight).__name__}")
    if x.dtype not in _routing.KERNEL_DTYPES:
        return _left_to_pytorch(f"hotgemm has no kernel for {x.dtype}")
    if not card and not _routing.is_on_gpu(x) and not x.is_meta:
        return _left_to_pytorch(f'x is on {x.device}, not on a CUDA device (card="H100" shows the plan for that GPU)')
    if not card and x.is_meta and not torch.cuda.is_available():
        raise ValueError('hotgemm: there is no GPU here to plan for, so name one, such as card="H100"')

    gain, eps = (None, 0.0) if rms_norm is None else _linear.split_norm(rms_norm)
    if out is None:
        given = weight
        x, weight, bias, gain, residual, out_dtype = _linear.autocast(x, weight, bias, gain, residual, out_dtype)
        constant_weight = constant_weight and weight is given
    flags = _options.flags(x.dtype) | results.flag(x, out, out_dtype)
    if constant_weight:
        flags |= _options.CONSTANT_WEIGHT
    code, clamp = _activations.encode(activation)
    rest = (bias, gain, eps, code, residual) if clamp is None else (bias, gain, eps, code, residual, clamp)
    plan: dict[str, Any] = json.loads(binding.explain(card or "", out, x, weight, flags, rest))
    return plan


def _left_to_pytorch(reason: str) -> dict[str, Any]:
    return {"kernel": "pytorch", "family": "pytorch", "why": f"PyTorch computes this call: {reason}"}
