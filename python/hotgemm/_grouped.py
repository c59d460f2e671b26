"""`grouped_linear`."""

from __future__ import annotations

from torch import Tensor

from . import _activations, _linear, _options, _routing
from ._linear import Weight
from ._ops import binding, checks, groups, nested, results
from ._ops.binding import Groups


def grouped_linear(
    x: Tensor,
    weight: Weight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: _activations.Activation | None = None,
    out: Tensor | None = None,
    constant_weight: bool = False,
) -> Tensor:
    """`linear` with a weight for each group of rows: rows `offsets[e - 1]` to `offsets[e]` meet `weight[e]`.

    Args:
        x: `[M, K]`, with any strides.
        weight: `[E, N, K]`, of x's dtype and with any strides, or a `QuantizedWeight`. E is at most 1024.
        offsets: `[E]`, int32 or int64, on x's device: where each group ends. Rows past the last one become zero. An
            offset counts as no less than 0 and than the one before it, and as no more than M.
        bias: `[E, N]`.
        activation: Any that `linear` takes.
        out: Receives the result and is returned. It may overlap no input.
        constant_weight: As for `linear`. It does not cover `offsets`.
    """
    call = prepare(x, weight, offsets, bias, activation, out, constant_weight)
    has_kernel = _routing.is_on_gpu(x) and call.x.dtype in _routing.GROUPED_DTYPES
    if has_kernel and not _routing.needs_gradient(*call, out):
        return binding.grouped_linear(out, call)

    dtype = results.dtype(call.x, out, None)
    _check(call)
    ends = offsets.long().clamp(0, x.shape[0]).cummax(0).values
    result = groups.linear(call.x, call.weight, ends, call.bias, activation, call.flags if has_kernel else None)
    return results.deliver(result.to(dtype), out)


def prepare(
    x: Tensor,
    weight: Weight,
    offsets: Tensor,
    bias: Tensor | None,
    activation: _activations.Activation | None,
    out: Tensor | None,
    constant_weight: bool,
) -> Groups:
    """Applies autocast and the options, and checks what an operator could not."""
    if not (isinstance(x, Tensor) and isinstance(offsets, Tensor)):
        checks.tensors(x=x, offsets=offsets)
    _linear.check_weight("weight", weight)
    if out is None and _routing.autocast_may_apply():
        given = weight
        x, weight, bias, *_ = _linear.autocast(x, weight, bias, None, None, None)
        constant_weight = constant_weight and weight is given
    return Groups(x, weight, offsets, _options.flags(x.dtype, constant_weight), bias, *_activations.encode(activation))


def _check(call: Groups) -> None:
    x, weight, offsets, _, bias, activation, _ = call
    checks.optional_tensors(bias=bias)
    if x.is_nested:
        nested.refuse("x")
    checks.floating("x", x)
    checks.stack("weight", weight, x)
    count, n, k = weight.shape
    if x.dim() != 2 or x.shape[1] != k:
        raise RuntimeError(
            f"hotgemm: x must have shape [M, {k}] to match weight of shape {list(weight.shape)}, "
            f"but has shape {list(x.shape)}"
        )
    _activations.check_rows(activation, "weight", n)
    checks.indices("offsets", offsets, x)
    checks.shape("offsets", offsets, (count,))
    if bias is not None:
        checks.companion("bias", bias, x)
        checks.broadcasts("bias", bias, (count, n))
