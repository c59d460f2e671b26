"""Every weight format. A new one is a class here, with its name in `Format` and its entry in `FORMATS`.

A format is made of three independent things: the encoding of a weight, the layout of the scales, and the type of x.
The rest of the package asks a format for those, and never for its name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .fields import ceil_div

Format = Literal["int4", "ternary", "int8", "fp8", "fp8_block", "mxfp4", "nvfp4", "int8_weight_only"]

BLOCK = 128
GROUP_SIZES = (32, 64, 128)

Arrays = Mapping[str, Tensor]
ArraySpecs = dict[str, tuple[torch.dtype, tuple[int, ...]]]


@dataclass(frozen=True)
class Encoding:
    """What the bits of one code mean."""

    name: str
    bits: int
    decode: Callable[[Tensor], Tensor]  # from uint8 fields to their numbers, in any dtype
    is_integer: bool = True
    nan: int | None = None  # the code of a NaN; without one, the group's scale becomes NaN


UINT4 = Encoding("uint4", 4, lambda fields: fields)
UINT8 = Encoding("uint8", 8, lambda fields: fields)
INT2 = Encoding("int2", 2, lambda fields: (fields ^ 2).view(torch.int8) - 2)
INT8 = Encoding("int8", 8, lambda fields: fields.view(torch.int8))
E4M3 = Encoding("e4m3", 8, lambda fields: fields.view(torch.float8_e4m3fn), is_integer=False, nan=0x7F)
# E2M1's bits, in the same places of an E4M3, stand for a 64th of its number.
E2M1 = Encoding("e2m1", 4, lambda fields: E4M3.decode((fields & 7) << 2 | (fields & 8) << 4).half() * 64, False)


@dataclass(frozen=True)
class ScaleLayout:
    """Which weights share a scale, and what a scale is.

    Scales in fp32 are the array "scales". Those of one byte are "block_scales", and are stored as uint8, like codes.
    """

    dtype: torch.dtype = torch.float32
    rows: int = 1
    columns: int | None = None  # None for a whole row, or for the weight's own group size
    group_sizes: tuple[int, ...] = ()  # what a weight may choose from; it may then also reorder its columns
    largest_zero_point: int | None = None  # None if there are no zero points
    has_row_scales: bool = False  # "scales" then multiplies each row's "block_scales"

    def arrays(self, n: int, groups: int) -> ArraySpecs:
        """The dtype and shape of each array, for `n` rows of `groups` groups."""
        shape = (ceil_div(n, self.rows), groups)
        return {
            **({"scales": (self.dtype, shape)} if self.dtype.itemsize > 1 else {"block_scales": (torch.uint8, shape)}),
            **({"scales": (torch.float32, (n, 1))} if self.has_row_scales else {}),
            **({} if self.largest_zero_point is None else {"zero_points": (torch.uint8, shape)}),
        }

    def factors(self, arrays: Arrays) -> dict[str, Tensor]:
        """The arrays by which a code is multiplied, in that order, as fp32."""
        dtypes = {"block_scales": self.dtype, "scales": torch.float32}
        return {name: arrays[name].view(dtype).float() for name, dtype in dtypes.items() if name in arrays}


@dataclass(frozen=True)
class QuantizedX:
    """What a product rounds x to."""

    encoding: Encoding
    columns: int | None = None  # that share a scale; None for a whole token


class WeightFormat(ABC):
    name: Format
    code: int  # as in the C API and in saved headers
    encoding: Encoding
    scales: ScaleLayout
    x: QuantizedX | None  # None if x stays in 16 bits
    exceeds_fp16 = False  # whether a product with an fp16 x takes weights that are outside the range of fp16
    reads_nan_scales = False  # from a state_dict; true of the formats in which version 0.1 pickled them

    @abstractmethod
    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        """Quantizes as src/formats does on a GPU, where the reasons are given.

        Args:
            groups: Finite fp32 weights, `[..., rows of groups, groups in a row, weights in a group]`.
            dtype: What the weights were before.

        Returns:
            Each array, with "codes" in the shape of `groups`, a byte each, and the others with a last dimension of 1.
            Scales of both kinds are in fp32.
        """

    def check_values(self, arrays: Arrays) -> None:
        """Raises ValueError for values that the kernels do not take."""
        largest = self.scales.largest_zero_point
        if largest is not None and (arrays["zero_points"] > largest).any():
            raise ValueError(f"zero_points must be at most {largest}, but reach {arrays['zero_points'].max()}")
        for name, factors in {} if self.reads_nan_scales else self.scales.factors(arrays).items():
            if factors.isnan().any():
                raise ValueError(f"{name} holds a NaN")

    def as_if_packed(self, arrays: Arrays) -> Arrays:
        """Drops what packing would drop, since a weight must be the same on every device."""
        return arrays


class _Affine(WeightFormat):
    """Unsigned codes that span a group's weights and zero."""

    x = None

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        narrow = torch.float16 if dtype is torch.float16 else torch.bfloat16
        below, top = _largest(-groups), 2**self.encoding.bits - 1
        least_scales = _largest(groups) / top + below / top
        nearest = least_scales.to(narrow)
        scales = (nearest.view(torch.int16) + (nearest < least_scales)).view(narrow).float()

        def steps(weights: Tensor) -> Tensor:
            count = _in_steps(weights, scales).round_()
            return count.where((count * scales).abs() <= torch.finfo(narrow).max, count - count.sign())

        zero_points = steps(below).clamp_(max=top)
        codes = (steps(groups) + zero_points).clamp_(0, top)
        return {"codes": codes.byte(), "scales": scales, "zero_points": zero_points.byte()}

    def as_if_packed(self, arrays: Arrays) -> Arrays:
        # Packing gives the lowest bits of a scale to the zero point.
        kept = ~(self.scales.largest_zero_point or 0)
        return {**arrays, "scales": (arrays["scales"].view(torch.int32) & kept).view(torch.float32)}


class Int4(_Affine):
    name, code = "int4", 1
    encoding = UINT4
    scales = ScaleLayout(group_sizes=GROUP_SIZES, largest_zero_point=31)
    reads_nan_scales = True


class Ternary(WeightFormat):
    name, code = "ternary", 2
    encoding = INT2
    scales = ScaleLayout()
    x = QuantizedX(INT8)
    reads_nan_scales = True

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        magnitudes = groups.abs()
        kept = magnitudes > magnitudes.mean(-1, keepdim=True) * 0.75
        scales = (magnitudes * kept).sum(-1, keepdim=True) / kept.sum(-1, keepdim=True).clamp_(min=1)
        return {"codes": (groups.sign() * kept).to(torch.int8), "scales": scales}

    def check_values(self, arrays: Arrays) -> None:
        if (arrays["codes"] << 1).bitwise_not_().bitwise_and_(arrays["codes"]).bitwise_and_(0b10101010).any():
            raise ValueError("codes must be -1, 0 or 1 for ternary, but hold a -2")


class Int8(WeightFormat):
    name, code = "int8", 3
    encoding = INT8
    scales = ScaleLayout()
    x = QuantizedX(INT8)
    reads_nan_scales = True

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        scales = _largest(groups.abs()) / 127
        return {"codes": _in_steps(groups, scales).round_().clamp_(-127, 127).to(torch.int8), "scales": scales}


class _Fp8(WeightFormat):
    encoding = E4M3
    reads_nan_scales = True

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        scales = _largest(groups.abs()) / 448
        return {"codes": _in_steps(groups, scales).clamp_(-448, 448).to(torch.float8_e4m3fn), "scales": scales}


class Fp8(_Fp8):
    name, code = "fp8", 4
    scales = ScaleLayout()
    x = QuantizedX(E4M3)


class Fp8Block(_Fp8):
    name, code = "fp8_block", 5
    scales = ScaleLayout(rows=BLOCK, columns=BLOCK)
    x = QuantizedX(E4M3, columns=BLOCK)


class Mxfp4(WeightFormat):
    name, code = "mxfp4", 6
    encoding = E2M1
    scales = ScaleLayout(torch.float8_e8m0fnu, columns=32)
    x = None
    exceeds_fp16 = True

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        # The least power of two that brings the largest weight within 6, which is 0.75 * 2**3.
        fractions, exponents = _largest(groups.abs()).frexp()
        biased = (exponents - 3 + (fractions > 0.75) + 127).clamp_(0, 254).where(fractions > 0, 0)
        scales = biased.byte().view(self.scales.dtype).float()
        return {"codes": _to_e2m1(groups / scales), "block_scales": scales}


class Nvfp4(WeightFormat):
    name, code = "nvfp4", 7
    encoding = E2M1
    scales = ScaleLayout(torch.float8_e4m3fn, columns=16, has_row_scales=True)
    x = None
    exceeds_fp16 = True

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        largest = _largest(groups.abs())
        rows = largest.amax(-2, keepdim=True) / (6 * 448)
        blocks = _in_steps(largest / 6, rows).clamp_(max=448).to(self.scales.dtype).float()
        return {"codes": _to_e2m1(_in_steps(groups, blocks * rows)), "block_scales": blocks, "scales": rows}


class Int8WeightOnly(_Affine):
    name, code = "int8_weight_only", 8
    encoding = UINT8
    scales = ScaleLayout(group_sizes=GROUP_SIZES, largest_zero_point=255)


FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (Int4(), Ternary(), Int8(), Fp8(), Fp8Block(), Mxfp4(), Nvfp4(), Int8WeightOnly())
}


def _largest(groups: Tensor) -> Tensor:
    return groups.amax(-1, keepdim=True).clamp_(min=0).abs_()


def _in_steps(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).where(scales > 0, 0)


def _to_e2m1(values: Tensor) -> Tensor:
    """The nearest codes, and the even one in a tie. Codes step by 0.5 up to 2, by 1 up to 4, and then by 2."""
    size = values.abs()
    codes = (2 * size).round_().minimum(size.round() + 2).minimum((size / 2).round_() + 4).clamp_(max=7)
    return codes.byte() | values.signbit().byte() << 3
