"""What the checkpoints with 8-bit weights share."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.fields import ceil_div
from .._quantized.formats import BLOCK, Format
from .._quantized.plain import Header, Plain
from .layer import StoredLayer


def take_codes(layer: StoredLayer, dtype: torch.dtype) -> Tensor:
    codes = layer.take("weight", [dtype], [None, None]).view(torch.uint8)
    if dtype is torch.float8_e4m3fn and holds_nan(codes):
        layer.refuse("weight", "holds a NaN")
    return codes


def holds_nan(codes: Tensor) -> bool:
    """E4M3's NaNs are the largest byte, signed and unsigned, so no temporary is needed."""
    return codes.numel() > 0 and bool((codes.view(torch.int8).amax() == 0x7F) | (codes.amax() == 0xFF))


def with_row_scales(layer: StoredLayer, name: Format, codes: Tensor, part: str, *, divides: bool = False) -> Plain:
    n, k = codes.shape
    return Plain(Header(name, n, k), codes=codes, scales=layer.take_row_scales(part, n, divides=divides))


def with_block_scales(
    layer: StoredLayer, codes: Tensor, part: str, *, divides: bool = False, bytes_too: bool = False
) -> Plain:
    n, k = codes.shape
    down, across = ceil_div(n, BLOCK), ceil_div(k, BLOCK)
    modelopts = [[down, 1, across, 1], *([[]] if down == across == 1 else [])]
    shape = layer.shape(part) if layer.shape(part) in modelopts else [down, across]
    scales = layer.take_scales(part, shape, divides=divides, bytes_too=bytes_too)
    return Plain(Header("fp8_block", n, k), codes=codes, scales=scales.view(down, across))
