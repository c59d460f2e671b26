"""What the checkpoints with FP4 weights share. All hold two E2M1 codes in a byte, the even column in the low half."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.plain import Header, Plain
from .layer import FLOATS, StoredLayer

BYTES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)


def take_codes(layer: StoredLayer, part: str) -> Tensor:
    return layer.take(part, BYTES, [None, None]).view(torch.uint8)


def mxfp4(layer: StoredLayer, codes: Tensor, part: str) -> Plain:
    header = Header("mxfp4", len(codes), 2 * codes.shape[1])
    return Plain(header, codes=codes, block_scales=_take_block_scales(layer, header, part, torch.uint8))


def nvfp4(layer: StoredLayer, codes: Tensor, tensor_scale: str, *, divides: bool = False) -> Plain:
    header = Header("nvfp4", len(codes), 2 * codes.shape[1])
    block_scales = _take_block_scales(layer, header, "weight_scale")
    scales = layer.take_row_scales(tensor_scale, header.n, divides=divides)
    return Plain(header, codes=codes, block_scales=block_scales, scales=scales)


def _take_block_scales(layer: StoredLayer, header: Header, part: str, *raw: torch.dtype) -> Tensor:
    """As bytes, which the dtypes `raw` hold too. Wider floats are what a model leaves that was loaded and saved."""
    dtype = header.traits.scales.dtype
    stored = layer.take(part, [dtype, *raw, *FLOATS], header.arrays()["block_scales"][1])
    scales = stored.to(dtype) if stored.dtype in FLOATS else stored.view(dtype)
    if scales.float().isnan().any():
        layer.refuse(part, "holds a NaN")
    if stored.dtype in FLOATS and (scales.float() != stored).any():
        layer.refuse(part, f"holds a number that {dtype} lacks")
    return scales.view(torch.uint8)
