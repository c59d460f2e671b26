"""Operands of small whole numbers, whose products are exact in any order of summation."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._linear import Weight
from .._quantized.fields import split_fields
from .._quantized.formats import BLOCK, FORMATS, Encoding
from .._quantized.plain import Plain
from .._quantized.weight import from_plain, quantize


class Kind(NamedTuple):
    """What picks a format's kernels."""

    dtype: torch.dtype
    format: str | None = None
    allow_tf32: bool = False

    def __str__(self) -> str:
        return self.format or ("tf32" if self.allow_tf32 else str(self.dtype).removeprefix("torch."))


def kinds() -> list[Kind]:
    found = [Kind(torch.float16), Kind(torch.bfloat16), Kind(torch.float32, allow_tf32=True), Kind(torch.float32)]
    for name, traits in FORMATS.items():
        found += [Kind(dtype, name) for dtype in (torch.bfloat16, torch.float16)[: 1 if traits.x else 2]]
    return found


def whole(*shape: int, dtype: torch.dtype, device: str) -> Tensor:
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def tokens(kind: Kind, m: int, k: int, device: str) -> Tensor:
    x = whole(m, k, dtype=kind.dtype, device=device)
    rounding = FORMATS[kind.format].x if kind.format else None
    if rounding:  # the largest code in every block makes each scale 1
        x[:, ::BLOCK] = _values(rounding.encoding).nan_to_num(0).max().item()
    return x


def weight(kind: Kind, *shape: int, device: str) -> tuple[Weight, Tensor]:
    """The weight, and its values in fp64 as the CPU decodes them."""
    if kind.format is None:
        dense = whole(*shape, dtype=kind.dtype, device=device)
        return dense, dense.double()
    traits = FORMATS[kind.format]
    like = quantize(torch.empty(shape, dtype=kind.dtype, device="meta"), traits.name)
    arrays = {name: torch.ones(size, dtype=dtype) for name, (dtype, size) in like._header.arrays().items()}
    values = _values(traits.encoding)
    small = (values == values.round()) & (values.abs() <= (1 if traits.encoding.bits == 2 else 3))
    choices = torch.arange(256, dtype=torch.uint8)[small.all(1)]
    arrays["codes"] = choices[torch.randint(len(choices), arrays["codes"].shape)]
    scales = "block_scales" if "block_scales" in arrays else "scales"
    arrays[scales] = (
        torch.randint(1, 3, arrays[scales].shape).float().to(traits.scales.dtype).view(arrays[scales].dtype)
    )
    plain = Plain(like._header, **arrays)
    return from_plain(plain.to(torch.device(device)), kind.dtype), plain.dequantize(torch.float32).to(device).double()


def _values(encoding: Encoding) -> Tensor:
    """What the codes in each of the 256 bytes stand for."""
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    return encoding.decode(split_fields(every_byte, encoding.bits)).float()
