"""Products with an x that is quantized already: `linear` with `x_scales`, and `compat`'s 8-bit operands."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import _activations, _options, _routing
from ._ops import binding, checks, nested, results, unfused
from ._quantized import packing
from ._quantized.fields import ceil_div
from ._quantized.formats import FORMATS, QuantizedX
from ._quantized.plain import Header, Plain

if TYPE_CHECKING:
    from ._linear import Weight

_FORMAT_OF_CODES = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}
CODE_DTYPES = tuple(_FORMAT_OF_CODES)
_INT32_TERMS = 2**17  # this many products of -128 and -128 overflow
_ROWS_THAT_REPAY_A_TRANSPOSE = 4096  # 8-bit tensor cores need K-major operands, and transposing bytes is slow


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    x_scales: Tensor,
    out: Tensor | None,
    dtype: torch.dtype,
    activation: _activations.Activation | None,
    residual: Tensor | None,
    constant_weight: bool,
) -> Tensor:
    """`linear` with `x_scales`, once `result_dtype` has checked the arguments."""
    has_kernel = _routing.is_on_gpu(x) and not _routing.needs_gradient(x, x_scales)
    if has_kernel and not _routing.needs_gradient(bias, residual, out):
        return binding.linear(out, x, weight, flags(dtype, constant_weight), rest(bias, activation, residual, x_scales))

    def product(codes: Tensor) -> Tensor:
        if has_kernel:
            wide = flags(torch.float32, constant_weight)
            y = binding.linear(None, codes, weight, wide, rest(None, None, None, x_scales))
        else:
            y = unfused.pytorch_linear(_dequantize(codes, x_scales, weight), weight, None, widen=True)
        if bias is None:
            return y
        checks.broadcasts("bias", bias, weight.shape[:1])
        return y + bias

    checks.optional_tensors(bias=bias, residual=residual)
    return results.deliver(unfused.linear(product, x, None, activation, residual).to(dtype), out)


def has_matmul(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether `matmul` suits these matrices. Packing has neither a gradient nor a size that a compiler can know."""
    return (
        a.dtype is b.dtype
        and a.dtype in CODE_DTYPES
        and _routing.is_on_gpu(a)
        and not _routing.has_other_cards()  # where cuBLAS in 16 bits is likely to be faster
        and a.device == b.device
        and not torch.compiler.is_compiling()
        and not _routing.needs_gradient(a, b, out)
        and 0 < len(b) < _INT32_TERMS
        and out.numel() > 0
        and (b.stride(0) == 1 or len(a) >= _ROWS_THAT_REPAY_A_TRANSPOSE)
    )


def matmul(a: Tensor, b: Tensor, out: Tensor, alpha: float) -> None:
    """`out = alpha * a @ b`. It packs b for this call alone, since making a `QuantizedWeight` waits for the GPU."""
    header = Header(_FORMAT_OF_CODES[b.dtype], *b.T.shape)
    ones = torch.ones(header.n, 1, dtype=torch.float32, device=b.device)
    packed = packing.pack(Plain(header, codes=b.T.view(torch.uint8).contiguous(), scales=ones))
    others = rest(None, None, None, ones[0] if alpha == 1 else ones[0] * alpha)
    binding.packed_linear(out, a, packed, *header.for_operators, flags(out.dtype, False), *others)


def result_dtype(
    x: Tensor, weight: Weight, x_scales: Tensor, rms_norm: object, out: Tensor | None, out_dtype: torch.dtype | None
) -> torch.dtype:
    """The dtype of the result of a call with `x_scales`. Refuses the arguments that no device takes."""
    checks.tensors(x_scales=x_scales)
    wanted = torch.int8 if _rounding_of_x(weight).encoding.is_integer else torch.float8_e4m3fn
    if x.dtype is not wanted:
        raise RuntimeError(f"hotgemm: x must be {wanted} with x_scales and this weight's format, but is {x.dtype}")
    if rms_norm is not None:
        raise ValueError("hotgemm: rms_norm must be None with x_scales, since a norm comes before the quantization")
    if x.is_nested:
        nested.refuse("x")

    checks.optional_tensors(out=out)
    dtype = out_dtype or (weight.dtype if out is None else out.dtype)
    if dtype not in _routing.KERNEL_DTYPES:
        raise RuntimeError(f"hotgemm: the result must be float16, bfloat16 or float32, but would be {dtype!r}")
    results.check_dtypes_agree(out, out_dtype)
    return dtype


def flags(dtype: torch.dtype, constant_weight: bool) -> int:
    return _options.flags(torch.int8, constant_weight) | _options.RESULT_DTYPES[dtype]


def rest(
    bias: Tensor | None, activation: _activations.Activation | None, residual: Tensor | None, x_scales: Tensor
) -> binding.Rest:
    code, clamp = _activations.encode(activation)
    return binding.Rest(bias, None, 0.0, code, residual, clamp, x_scales)


def _rounding_of_x(weight: Weight) -> QuantizedX:
    if isinstance(weight, Tensor) or weight._header.traits.x is None:
        names = ", ".join([name for name, each in FORMATS.items() if each.x is not None])
        found = "dense" if isinstance(weight, Tensor) else weight.format
        raise ValueError(f"hotgemm: x_scales needs a weight in one of the formats {names}, but it is {found}")
    return weight._header.traits.x


def _dequantize(codes: Tensor, scales: Tensor, weight: Weight) -> Tensor:
    checks.columns(codes, weight)
    k = weight.shape[-1]
    columns = _rounding_of_x(weight).columns or k
    shape = (*codes.shape[:-1], ceil_div(k, columns))
    checks.same_device("x_scales", scales, "x", codes)
    if scales.dtype is not torch.float32:
        raise RuntimeError(f"hotgemm: x_scales must be float32, but is {scales.dtype}")
    checks.broadcasts("x_scales", scales, shape)
    return codes.float() * scales.expand(shape).repeat_interleave(columns, -1)[..., :k]
