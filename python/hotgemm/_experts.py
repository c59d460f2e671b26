"""`experts`."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _activations, _linear, _routing
from ._linear import Weight
from ._ops import autograd, checks, groups, results, unfused


def experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: _activations.Activation | None = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    rms_norm: tuple[Tensor, float] | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    constant_weight: bool = False,
) -> Tensor:
    """A layer of experts: each token passes through the MLPs that its `ids` name, and their results are added up.

    Computes `residual + sum(weights * (hidden @ down[id].T + down_bias[id]))` over a token's slots, where `hidden` is
    `activation(rms_norm(x) @ gate_up[id].T + gate_up_bias[id])`.

    Args:
        x: `[..., H]`, with any strides.
        gate_up: `[E, 2 * I, H]`, each expert's `[gate; up]`, or `[E, I, H]` for an activation without a gate. It has
            x's dtype and any strides, or is a `QuantizedWeight`. E is at most 1024.
        down: `[E, H, I]`, likewise.
        ids: `[..., top_k]`, int32 or int64, with top_k at most 32. A slot whose id is outside 0 to E - 1 adds nothing.
        weights: Of the shape of `ids`, in x's dtype or float32.
        activation: Any that `linear` takes.
        gate_up_bias: `[E, 2 * I]`, or `[E, I]` without a gate.
        down_bias: `[E, H]`.
        rms_norm: `(gain, eps)`, where gain is `[H]`.
        residual: Of x's shape.
        out: Receives the result and is returned. It may be `residual`, but may overlap no other input.
        constant_weight: As for `linear`. It covers `gate_up` and `down` alone.
    """
    if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        checks.tensors(x=x, ids=ids, weights=weights)
    _linear.check_weight("gate_up", gate_up)
    _linear.check_weight("down", down)
    gain, eps = (None, 0.0) if rms_norm is None else _linear.split_norm(rms_norm)
    code, _ = _activations.encode(activation)

    out_dtype = None
    if out is None and _routing.autocast_may_apply() and (dtype := _routing.autocast_product_dtype(x)) is not None:
        x, weights = x.to(dtype), _routing.autocast_companion(weights, dtype)
        gate_up, down = _routing.autocast(gate_up, dtype), _routing.autocast(down, dtype)
        gate_up_bias, down_bias, gain, residual = (
            _routing.autocast_companion(each, dtype) for each in (gate_up_bias, down_bias, gain, residual)
        )
        out_dtype = residual.dtype if isinstance(residual, Tensor) else None

    result_dtype = results.dtype(x, out, out_dtype)
    _check(x, gate_up, down, ids, weights, code, gate_up_bias, down_bias, residual)
    rows = x if gain is None else unfused.rms_norm(x, gain, eps)
    result = _step_by_step(rows, gate_up, down, ids, weights, activation, gate_up_bias, down_bias)
    return results.deliver((result if residual is None else result + residual).to(result_dtype), out)


def _check(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    activation: int,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
) -> None:
    checks.optional_tensors(gate_up_bias=gate_up_bias, down_bias=down_bias, residual=residual)
    checks.floating("x", x)
    checks.stack("gate_up", gate_up, x)
    checks.stack("down", down, x)
    count, rows, hidden = gate_up.shape
    if x.shape[-1:] != (hidden,):
        raise RuntimeError(
            f"hotgemm: x must have shape [..., {hidden}] to match gate_up of shape {list(gate_up.shape)}, "
            f"but has shape {list(x.shape)}"
        )
    _activations.check_rows(activation, "gate_up", rows)
    checks.shape("down", down, (count, hidden, _activations.columns(activation, rows)))

    checks.indices("ids", ids, x)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise RuntimeError(
            f"hotgemm: ids must have a row of top_k for each row of x, which has shape {list(x.shape)}, "
            f"but has shape {list(ids.shape)}"
        )
    if not 1 <= ids.shape[-1] <= checks.MAX_TOP_K:
        raise RuntimeError(f"hotgemm: top_k must be between 1 and {checks.MAX_TOP_K}, but is {ids.shape[-1]}")
    checks.companion("weights", weights, x)
    checks.shape("weights", weights, ids.shape)

    for name, addend, shape in (
        ("gate_up_bias", gate_up_bias, (count, rows)),
        ("down_bias", down_bias, (count, hidden)),
        ("residual", residual, x.shape),
    ):
        if addend is not None:
            checks.companion(name, addend, x)
            checks.broadcasts(name, addend, shape)


def _step_by_step(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    activation: _activations.Activation | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> Tensor:
    """Sorts the slots by expert, takes two grouped products, and adds up each token's slots in fp32 at least."""
    count, top_k = gate_up.shape[0], ids.shape[-1]
    is_used = (ids >= 0) & (ids < count)
    sorted_ids, slots = ids.where(is_used, count).flatten().sort(stable=True)  # the unused ones follow the last group
    ends = torch.searchsorted(sorted_ids, torch.arange(count, device=ids.device), right=True)
    hidden = groups.linear(autograd.as_rows(x)[slots // top_k], gate_up, ends, gate_up_bias, activation)
    each = groups.linear(hidden.to(x.dtype), down, ends, down_bias, None)[slots.argsort()]
    return (each.view(*ids.shape, x.shape[-1]) * weights.where(is_used, 0).unsqueeze(-1)).sum(-2)
