"""What the checkpoints with 8-bit weights share."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.plain import BLOCK, Header, Plain, ceil_div
from .layer import StoredLayer

WEIGHTS_ALONE = "This checkpoint has 8-bit weights alone. hotgemm also quantizes activations, with per-token scales."
STATIC_SCALES = "This checkpoint has static activation scales. hotgemm drops them, and uses per-token scales."


def take_codes(layer: StoredLayer, dtype: torch.dtype) -> Tensor:
    codes = layer.take("weight", [dtype], [None, None]).view(torch.uint8)
    if dtype is torch.float8_e4m3fn and (codes & 0x7F == 0x7F).any():
        layer.refuse("weight", "holds a NaN")
    return codes


def with_row_scales(layer: StoredLayer, format_name: str, codes: Tensor, part: str) -> Plain:
    n, k = codes.shape
    return Plain(Header(format_name, n, k), codes, layer.take_row_scales(part, n))


def with_block_scales(layer: StoredLayer, codes: Tensor, part: str) -> Plain:
    n, k = codes.shape
    return Plain(Header("fp8_block", n, k), codes, layer.take_scales(part, [ceil_div(n, BLOCK), ceil_div(k, BLOCK)]))


def drop_activation_scales(layer: StoredLayer) -> None:
    if stored := layer.parts & {"input_scale", "input_zero_point", "activation_scale"}:
        layer.parts -= stored
        layer.note(STATIC_SCALES)
