"""`explain`, `explain_experts` and `explain_grouped_linear`."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _activations, _experts, _grouped, _linear, _options, _quantized_x, _routing
from ._ops import binding, cards, nested, results

Plan = dict[str, Any]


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
    x_scales: Tensor | None = None,
    card: str | None = None,
) -> Plan:
    """The plan that `linear` follows for these arguments when no gradient is needed: kernel, tile, split, and why.

    Nothing is multiplied. Meta tensors serve as well as real ones.

    Args:
        card: A name such as "H100". The tensors are then planned as if they were on that GPU, which need not be here.
    """
    _linear.check_operands(x, weight)
    if x_scales is not None:
        dtype = _quantized_x.result_dtype(x, weight, x_scales, rms_norm, out, out_dtype)
        flags = _quantized_x.flags(dtype, constant_weight)
        rest: tuple[Any, ...] = _quantized_x.rest(bias, activation, residual, x_scales)
        return _plan(x, _quantized_x.CODE_DTYPES, card, lambda on: binding.explain(on, out, x, weight, flags, rest))

    _linear.check_unscaled_x(x, weight)
    if x.is_nested:
        nested.refuse_out(out)
        x, residual = nested.rows(x), nested.matching_rows(residual, x)
    gain, eps = (None, 0.0) if rms_norm is None else _linear.split_norm(rms_norm)
    if out is None:
        given = weight
        x, weight, bias, gain, residual, out_dtype = _linear.autocast(x, weight, bias, gain, residual, out_dtype)
        constant_weight = constant_weight and weight is given
    flags = _options.flags(x.dtype, constant_weight) | results.flag(x, out, out_dtype)
    code, clamp = _activations.encode(activation)
    rest = (bias, gain, eps, code, residual, clamp)
    plan = _plan(x, _routing.KERNEL_DTYPES, card, lambda on: binding.explain(on, out, x, weight, flags, rest))
    may_be_slower = "plan" in plan and (card or _routing.has_other_cards())
    if may_be_slower and isinstance(weight, Tensor) and (reason := cards.why_pytorch(x, weight, flags, card)):
        return plan | _left_to_pytorch(f"{reason}; the other fields describe the plan that is passed over")
    return plan


def explain_experts(*arguments: Any, card: str | None = None, **keywords: Any) -> Plan:
    """Like `explain`, for the arguments of `experts`. The plans of its two products are under "gate_up" and "down"."""
    named = _by_name(_experts.experts, arguments, keywords)
    layer = _experts.prepare(**named)
    return _plan(layer.x, _routing.GROUPED_DTYPES, card, lambda on: binding.explain_experts(on, named["out"], layer))


def explain_grouped_linear(*arguments: Any, card: str | None = None, **keywords: Any) -> Plan:
    """Like `explain`, for the arguments of `grouped_linear`."""
    named = _by_name(_grouped.grouped_linear, arguments, keywords)
    call = _grouped.prepare(**named)
    return _plan(
        call.x, _routing.GROUPED_DTYPES, card, lambda on: binding.explain_grouped_linear(on, named["out"], call)
    )


def _by_name(function: Callable[..., Tensor], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


def _plan(x: Tensor, dtypes: tuple[torch.dtype, ...], card: str | None, ask: Callable[[str], str]) -> Plan:
    """`ask` gives the JSON for a card's name. It is called if a kernel takes x, which must have one of `dtypes`."""
    if x.dtype not in dtypes:
        return _left_to_pytorch(f"hotgemm has no kernel for {x.dtype}")
    if not card and not _routing.is_on_gpu(x) and not x.is_meta:
        return _left_to_pytorch(f'x is on {x.device}, not on a CUDA device (card="H100" shows the plan for that GPU)')
    if not card and x.is_meta and not torch.cuda.is_available():
        raise ValueError('hotgemm: there is no GPU here to plan for, so name one, such as card="H100"')
    plan: Plan = json.loads(ask(card or ""))
    return plan


def _left_to_pytorch(reason: str) -> Plan:
    return {"kernel": "pytorch", "family": "pytorch", "why": f"PyTorch computes this call: {reason}"}
