"""The plain form of a quantized weight, which docs/quantization.md and hotgemm.h document."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Format = Literal["int4", "ternary", "int8", "fp8", "fp8_block"]

FORMAT_CODES = {"int4": 1, "ternary": 2, "int8": 3, "fp8": 4, "fp8_block": 5}  # as in the C API
GROUP_SIZES = (32, 64, 128)
BLOCK = 128
LARGEST_ZERO_POINT = 31

_LONGEST_INTEGER_ROW = 2**17  # beyond it, a sum could overflow int32


@dataclass(frozen=True)
class Header:
    """All that is known of a weight without its arrays. A `group_size` of 0 means a whole row."""

    format: str
    n: int
    k: int
    group_size: int = 0
    reordered: bool = False

    @property
    def bits(self) -> int:
        return {"int4": 4, "ternary": 2}.get(self.format, 8)

    @property
    def group(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        return (BLOCK, BLOCK) if self.format == "fp8_block" else (1, self.group_size or self.k)

    @property
    def for_operators(self) -> tuple[int, int, int]:
        """The `n`, `k` and `kind` of src/torch/quantized.h."""
        return self.n, self.k, FORMAT_CODES[self.format] + 256 * self.group_size + 65536 * int(self.reordered)

    def arrays(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and shape of each array that such a weight has."""
        rows, columns = self.group
        groups = (ceil_div(self.n, rows), ceil_div(self.k, columns))
        arrays: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "codes": (torch.uint8, (self.n, ceil_div(self.k * self.bits, 8))),
            "scales": (torch.float32, groups),
        }
        if self.format == "int4":
            arrays["zero_points"] = (torch.uint8, groups)
        if self.reordered:
            arrays["order"] = (torch.int32, (self.k,))
        return arrays

    def check(self) -> None:
        if self.n < 0 or self.k < 1:
            raise ValueError(f"a quantized weight must have a column at least, but its shape is {[self.n, self.k]}")
        if self.format in ("int8", "ternary") and self.k > _LONGEST_INTEGER_ROW:
            raise ValueError(f"{self.format} takes at most {_LONGEST_INTEGER_ROW} columns, but the weight has {self.k}")
        if self.format != "int4" and (self.group_size or self.reordered):
            raise ValueError(f"only int4 has a group size or an order, but this weight is {self.format}")
        if self.group_size not in (0, *GROUP_SIZES):
            raise ValueError(f"the group size must be 32, 64, 128 or a whole row, but is {self.group_size}")


@dataclass(frozen=True)
class Plain:
    """The weight in row i and column `order[j]` is `(code(i, j) - zero point) * scale`."""

    header: Header
    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    order: Tensor | None = None

    @staticmethod
    def empty(header: Header, device: torch.device) -> Plain:
        specified = header.arrays().items()
        return Plain(
            header, **{name: torch.empty(size, dtype=dtype, device=device) for name, (dtype, size) in specified}
        )

    @property
    def for_operators(self) -> tuple[int | Tensor | None, ...]:
        return *self.header.for_operators, self.codes, self.scales, self.zero_points, self.order

    def arrays(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.header.arrays()}

    def to(self, device: torch.device) -> Plain:
        return Plain(self.header, **{name: array.to(device).contiguous() for name, array in self.arrays().items()})

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        header = self.header
        rows, columns = header.group

        def spread(per_group: Tensor) -> Tensor:
            if rows > 1:
                per_group = per_group.repeat_interleave(rows, 0)[: header.n]
            return per_group if columns >= header.k else per_group.repeat_interleave(columns, 1)[:, : header.k]

        values = self._steps().to(torch.float64 if dtype is torch.float64 else torch.float32)
        if self.zero_points is not None:
            values -= spread(self.zero_points)
        values = values.mul_(spread(self.scales)).to(dtype)
        return values if self.order is None else torch.empty_like(values).index_copy_(1, self.order.long(), values)

    def _steps(self) -> Tensor:
        if self.header.bits == 8:
            return self.codes.view(torch.int8 if self.header.format == "int8" else torch.float8_e4m3fn)
        fields = split_fields(self.codes, self.header.bits)[:, : self.header.k]
        return fields if self.header.format == "int4" else (fields ^ 2).view(torch.int8) - 2


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def as_bytes(words: Tensor) -> Tensor:
    """Each row of integers as a row of bytes, the lowest first."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), words.shape[1] * words.element_size())


def split_fields(words: Tensor, bits: int) -> Tensor:
    """Each row of integers as a row of uint8 fields, the lowest bits first."""
    octets = as_bytes(words)
    return torch.stack([(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=2).flatten(1)


def join_fields(fields: Tensor, bits: int) -> Tensor:
    """The reverse, into bytes. Each field gives its lowest bits, so a negative one is in two's complement."""
    per_byte = 8 // bits
    fields = F.pad(fields.view(torch.uint8) & (2**bits - 1), (0, -fields.shape[1] % per_byte))
    octets = fields[:, ::per_byte].contiguous()
    for place in range(1, per_byte):
        octets |= fields[:, place::per_byte] << (place * bits)
    return octets
