"""`experts`."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _activations, _linear, _options, _routing
from ._linear import Weight
from ._ops import autograd, binding, checks, groups, nested, results, unfused
from ._ops.binding import Layer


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
    interleaved: bool = False,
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
        interleaved: Gate and up rows alternate in `gate_up` and its bias, as gpt-oss stores them.
    """
    rest = gate_up_bias, down_bias, rms_norm, residual, out, constant_weight, interleaved
    layer = prepare(x, gate_up, down, ids, weights, activation, *rest)
    has_kernel = _routing.is_on_gpu(x) and layer.x.dtype in _routing.GROUPED_DTYPES
    if has_kernel and not _routing.needs_gradient(*layer, out):
        return binding.experts(out, layer)

    dtype = results.dtype(layer.x, out, None if out is not None else _options.result_dtype(layer.flags, layer.x.dtype))
    _check(layer)
    return results.deliver(_step_by_step(layer, activation, has_kernel).to(dtype), out)


def prepare(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    activation: _activations.Activation | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    rms_norm: tuple[Tensor, float] | None,
    residual: Tensor | None,
    out: Tensor | None,
    constant_weight: bool,
    interleaved: bool,
) -> Layer:
    """Applies autocast and the options, and checks what an operator could not."""
    if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        checks.tensors(x=x, ids=ids, weights=weights)
    if x.is_nested:
        nested.refuse("x")
    _linear.check_weight("gate_up", gate_up)
    _linear.check_weight("down", down)
    gain, eps = (None, 0.0) if rms_norm is None else _linear.split_norm(rms_norm)
    code, clamp = _activations.encode(activation)

    if interleaved and code not in _activations.GATED_CODES:
        raise ValueError(f"hotgemm: interleaved needs a gated activation, but activation is {activation!r}")

    result_flag = 0
    if out is None and _routing.autocast_may_apply() and (dtype := _routing.autocast_product_dtype(x)) is not None:
        first, second = gate_up, down
        x, gate_up, down = x.to(dtype), _routing.autocast(gate_up, dtype), _routing.autocast(down, dtype)
        constant_weight = constant_weight and gate_up is first and down is second
        weights = _routing.autocast_companion(weights, dtype)
        gate_up_bias, down_bias, gain, residual = (
            _routing.autocast_companion(each, dtype) for each in (gate_up_bias, down_bias, gain, residual)
        )
        if isinstance(residual, Tensor):  # as for `linear`, an fp32 residual makes the result fp32
            result_flag = results.flag(x, None, residual.dtype)
    flags = _options.flags(x.dtype, constant_weight) | result_flag | (_options.INTERLEAVED if interleaved else 0)
    return Layer(x, gate_up, down, ids, weights, flags, code, clamp, gate_up_bias, down_bias, gain, eps, residual)


def _check(layer: Layer) -> None:
    x, gate_up, down, ids, weights, _, activation, _, gate_up_bias, down_bias, _, _, residual = layer
    checks.optional_tensors(gate_up_bias=gate_up_bias, down_bias=down_bias, residual=residual)
    checks.floating("x", x)
    checks.stack("gate_up", gate_up, x)
    checks.stack("down", down, x)
    count, rows, hidden = gate_up.shape
    checks.columns(x, gate_up, "gate_up")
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


def _step_by_step(layer: Layer, activation: _activations.Activation | None, has_kernel: bool) -> Tensor:
    """Sorts the slots by expert, takes two grouped products, and adds up each token's slots in fp32 at least."""
    x = layer.x if layer.gain is None else unfused.rms_norm(layer.x, layer.gain, layer.eps)
    ids, count, flags = layer.ids, layer.gate_up.shape[0], layer.flags if has_kernel else None
    is_used = (ids >= 0) & (ids < count)
    sorted_ids, slots = ids.where(is_used, count).flatten().sort(stable=True)  # the unused ones follow the last group
    ends = torch.searchsorted(sorted_ids, torch.arange(count, device=ids.device), right=True)

    rows = autograd.as_rows(x)[slots // ids.shape[-1]]
    rows = groups.linear(rows, layer.gate_up, ends, layer.gate_up_bias, None, flags)
    if layer.flags & _options.INTERLEAVED:
        rows = torch.cat([rows[:, ::2], rows[:, 1::2]], 1)
    rows = rows if activation is None else _activations.apply(activation, rows)
    rows = groups.linear(rows.to(x.dtype), layer.down, ends, layer.down_bias, None, flags)
    by_slot = rows[slots.argsort()].view(*ids.shape, x.shape[-1])
    result = (by_slot * layer.weights.where(is_used, 0).unsqueeze(-1)).sum(-2)
    return result if layer.residual is None else result + layer.residual
