"""The plain form of a quantized weight, which docs/quantization.md and hotgemm.h document."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .fields import ceil_div, split_fields
from .formats import FORMATS, ArraySpecs, WeightFormat

_LONGEST_INTEGER_ROW = 2**17  # beyond it, a sum could overflow int32
_CHUNK_WEIGHTS = 2**24  # PyTorch's operators take some 20 bytes for each weight that they round or dequantize
_OPERATOR_ARRAYS = ("codes", "scales", "zero_points", "order")  # any others of a format follow these


@dataclass(frozen=True)
class Header:
    """All that is known of a weight without its arrays."""

    format: str
    n: int
    k: int
    group_size: int = 0  # 0 if the weight chose none
    reordered: bool = False
    experts: int = 0  # the matrices in a stack, and 0 for a lone one

    @property
    def batch(self) -> tuple[int, ...]:
        """The dimensions in front of every array."""
        return (self.experts,) if self.experts else ()

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.batch, self.n, self.k))

    @property
    def traits(self) -> WeightFormat:
        return FORMATS[self.format]

    @property
    def bits(self) -> int:
        return self.traits.encoding.bits

    @property
    def group(self) -> tuple[int, int]:
        """The rows and columns that share a scale."""
        layout = self.traits.scales
        return layout.rows, layout.columns or self.group_size or self.k

    @property
    def for_operators(self) -> tuple[int, int, int]:
        """The `n`, `k` and `kind` of src/torch/quantized.h."""
        return self.n, self.k, self.traits.code + 256 * self.group_size + 65536 * int(self.reordered)

    def arrays(self) -> ArraySpecs:
        """The dtype and shape of each array that such a weight has."""
        each = {
            "codes": (torch.uint8, (self.n, ceil_div(self.k * self.bits, 8))),
            **self.traits.scales.arrays(self.n, ceil_div(self.k, self.group[1])),
            **({"order": (torch.int32, (self.k,))} if self.reordered else {}),
        }
        return {name: (dtype, (*self.batch, *shape)) for name, (dtype, shape) in each.items()}

    def of_experts(self, index: int | slice) -> Header:
        """Of one expert's matrix, or of a stack of some."""
        return replace(self, experts=len(range(self.experts)[index]) if isinstance(index, slice) else 0)

    def chunks(self) -> list[slice]:
        """A stack's experts, a few at a time, to bound the memory of temporaries."""
        step = max(_CHUNK_WEIGHTS // max(self.n * self.k, 1), 1)
        return [slice(first, first + step) for first in range(0, self.experts, step)]

    def check(self) -> None:
        x, sizes = self.traits.x, self.traits.scales.group_sizes
        if self.n < 0 or self.k < 1:
            raise ValueError(f"a quantized weight must have a column at least, but its shape is {list(self.shape)}")
        if x is not None and x.encoding.is_integer and self.k > _LONGEST_INTEGER_ROW:
            raise ValueError(f"{self.format} takes at most {_LONGEST_INTEGER_ROW} columns, but the weight has {self.k}")
        if not sizes and (self.group_size or self.reordered):
            raise ValueError(f"only {grouped_formats()} have a group size or an order, but this is {self.format}")
        if self.group_size not in (0, *sizes):
            choices = ", ".join(map(str, sizes))
            raise ValueError(f"the group size must be {choices} or a whole row, but is {self.group_size}")


class Plain:
    """The arrays that a header lists. Row i, column `order[j]` is `(code(i, j) - zero point) * scale`."""

    def __init__(self, header: Header, **arrays: Tensor) -> None:
        self.header = header
        self._arrays = {name: arrays[name] for name in header.arrays()}

    @staticmethod
    def empty(header: Header, device: torch.device) -> Plain:
        specified = header.arrays().items()
        return Plain(
            header, **{name: torch.empty(size, dtype=dtype, device=device) for name, (dtype, size) in specified}
        )

    @property
    def shape(self) -> torch.Size:
        return self.header.shape

    @property
    def codes(self) -> Tensor:
        return self._arrays["codes"]

    @property
    def for_operators(self) -> tuple[int | Tensor | None, ...]:
        others = [array for name, array in self._arrays.items() if name not in _OPERATOR_ARRAYS]
        return *self.header.for_operators, *[self._arrays.get(name) for name in _OPERATOR_ARRAYS], *others

    def arrays(self) -> dict[str, Tensor]:
        return dict(self._arrays)

    def __repr__(self) -> str:
        header = self.header
        groups = f" in groups of {header.group_size}" * (header.group_size > 0) + " with an order" * header.reordered
        return f"{header.format} {list(header.shape)}{groups} on {self.codes.device}"

    def __getitem__(self, experts: int | slice) -> Plain:
        """A view of one expert, or of some, that shares this stack's memory."""
        return Plain(self.header.of_experts(experts), **{name: array[experts] for name, array in self._arrays.items()})

    def __setitem__(self, experts: int | slice, source: Plain) -> None:
        for name, array in self._arrays.items():
            array[experts] = source._arrays[name]

    def to(self, device: torch.device, *, copy: bool = False) -> Plain:
        moved = {name: array.to(device, copy=copy).contiguous() for name, array in self._arrays.items()}
        return Plain(self.header, **moved)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        header, arrays = self.header, self._arrays
        rows, columns = header.group

        def spread(per_group: Tensor) -> Tensor:
            if rows > 1:
                per_group = per_group.repeat_interleave(rows, -2)[..., : header.n, :]
            is_whole_row = per_group.shape[-1] == 1
            return per_group if is_whole_row else per_group.repeat_interleave(columns, -1)[..., : header.k]

        fields = self.codes if header.bits == 8 else split_fields(self.codes, header.bits)[..., : header.k]
        values = header.traits.encoding.decode(fields).to(torch.float64 if dtype is torch.float64 else torch.float32)
        if "zero_points" in arrays:
            values -= spread(arrays["zero_points"])
        for factors in header.traits.scales.factors(arrays).values():
            values *= spread(factors)
        values = values.to(dtype)
        if header.reordered:
            return torch.empty_like(values).scatter_(-1, arrays["order"].long().unsqueeze(-2).expand_as(values), values)
        return values


def grouped_formats() -> str:
    """For messages: the formats whose weights choose a group size."""
    return " and ".join(name for name, each in FORMATS.items() if each.scales.group_sizes)
