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

Format = Literal["int4", "ternary", "int8", "fp8", "fp8_block"]

BLOCK = 128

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
INT2 = Encoding("int2", 2, lambda fields: (fields ^ 2).view(torch.int8) - 2)
INT8 = Encoding("int8", 8, lambda fields: fields.view(torch.int8))
E4M3 = Encoding("e4m3", 8, lambda fields: fields.view(torch.float8_e4m3fn), is_integer=False, nan=0x7F)


@dataclass(frozen=True)
class ScaleLayout:
    """Which weights share a scale, and what a scale is. A subclass may add arrays, such as a second level of scales."""

    dtype: torch.dtype = torch.float32
    rows: int = 1
    columns: int | None = None  # None for a whole row, or for the weight's own group size
    group_sizes: tuple[int, ...] = ()  # what a weight may choose from; it may then also reorder its columns
    largest_zero_point: int | None = None  # None if there are no zero points

    @property
    def stored_dtype(self) -> torch.dtype:
        """Scales of one byte are stored as uint8, like codes."""
        return torch.uint8 if self.dtype.itemsize == 1 else self.dtype

    def arrays(self, n: int, groups: int) -> ArraySpecs:
        """The dtype and shape of each array, for `n` rows of `groups` groups."""
        shape = (ceil_div(n, self.rows), groups)
        zero_points = {} if self.largest_zero_point is None else {"zero_points": (torch.uint8, shape)}
        return {"scales": (self.stored_dtype, shape), **zero_points}

    def encode(self, scales: Tensor) -> Tensor:
        return scales.to(self.dtype).view(self.stored_dtype)

    def decode(self, arrays: Arrays) -> Tensor:
        """Each group's factor, in fp32."""
        return arrays["scales"].view(self.dtype).float()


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

    @abstractmethod
    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        """Quantizes as src/formats does on a GPU, where the reasons are given.

        Args:
            groups: Finite fp32 weights, `[rows of groups, groups in a row, weights in a group]`.
            dtype: What the weights were before.

        Returns:
            Each array, with "codes" in the shape of `groups`, a byte each, and the others with a last dimension of 1.
            The "scales" are in fp32.
        """

    def check_values(self, arrays: Arrays) -> None:
        """Raises ValueError for values that the kernels do not take."""
        largest = self.scales.largest_zero_point
        if largest is not None and (arrays["zero_points"] > largest).any():
            raise ValueError(f"zero_points must be at most {largest}, but reach {arrays['zero_points'].max()}")

    def as_if_packed(self, arrays: Arrays) -> Arrays:
        """Drops what packing would drop, since a weight must be the same on every device."""
        return arrays


class Int4(WeightFormat):
    name, code = "int4", 1
    encoding = UINT4
    scales = ScaleLayout(group_sizes=(32, 64, 128), largest_zero_point=31)
    x = None

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        narrow = torch.float16 if dtype is torch.float16 else torch.bfloat16
        below = _largest(-groups)
        least_scales = _largest(groups) / 15 + below / 15
        nearest = least_scales.to(narrow)
        scales = (nearest.view(torch.int16) + (nearest < least_scales)).view(narrow).float()

        def steps(weights: Tensor) -> Tensor:
            count = _in_steps(weights, scales).round_()
            return count.where((count * scales).abs() <= torch.finfo(narrow).max, count - count.sign())

        zero_points = steps(below).clamp_(max=15)
        codes = (steps(groups) + zero_points).clamp_(0, 15)
        return {"codes": codes.byte(), "scales": scales, "zero_points": zero_points.byte()}

    def as_if_packed(self, arrays: Arrays) -> Arrays:
        # Packing gives the lowest five bits of a scale to the zero point.
        return {**arrays, "scales": (arrays["scales"].view(torch.int32) & ~0b11111).view(torch.float32)}


class Ternary(WeightFormat):
    name, code = "ternary", 2
    encoding = INT2
    scales = ScaleLayout()
    x = QuantizedX(INT8)

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        magnitudes = groups.abs()
        kept = magnitudes > magnitudes.mean(-1, keepdim=True) * 0.75
        scales = (magnitudes * kept).sum(-1, keepdim=True) / kept.sum(-1, keepdim=True).clamp_(min=1)
        return {"codes": (groups.sign() * kept).to(torch.int8), "scales": scales}

    def check_values(self, arrays: Arrays) -> None:
        if (arrays["codes"] & ~(arrays["codes"] << 1) & 0b10101010).any():
            raise ValueError("codes must be -1, 0 or 1 for ternary, but hold a -2")


class Int8(WeightFormat):
    name, code = "int8", 3
    encoding = INT8
    scales = ScaleLayout()
    x = QuantizedX(INT8)

    def round(self, groups: Tensor, dtype: torch.dtype) -> Arrays:
        scales = _largest(groups.abs()) / 127
        return {"codes": _in_steps(groups, scales).round_().clamp_(-127, 127).to(torch.int8), "scales": scales}


class _Fp8(WeightFormat):
    encoding = E4M3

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


FORMATS: dict[str, WeightFormat] = {each.name: each for each in (Int4(), Ternary(), Int8(), Fp8(), Fp8Block())}


def _largest(groups: Tensor) -> Tensor:
    return groups.amax(-1, keepdim=True).clamp_(min=0).abs_()


def _in_steps(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).where(scales > 0, 0)
