"""`grouped_linear`."""

from __future__ import annotations

from torch import Tensor

from . import _activations, _linear, _routing
from ._linear import Weight
from ._ops import checks, groups, results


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
    if not (isinstance(x, Tensor) and isinstance(offsets, Tensor)):
        checks.tensors(x=x, offsets=offsets)
    _linear.check_weight("weight", weight)
    code, _ = _activations.encode(activation)
    if out is None and _routing.autocast_may_apply() and (dtype := _routing.autocast_product_dtype(x)) is not None:
        x, weight = _routing.autocast(x, dtype), _routing.autocast(weight, dtype)
        bias = _routing.autocast_companion(bias, dtype)

    result_dtype = results.dtype(x, out, None)
    _check(x, weight, offsets, bias, code)
    ends = offsets.long().clamp(0, x.shape[0]).cummax(0).values
    return results.deliver(groups.linear(x, weight, ends, bias, activation).to(result_dtype), out)


def _check(x: Tensor, weight: Weight, offsets: Tensor, bias: Tensor | None, activation: int) -> None:
    checks.optional_tensors(bias=bias)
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
