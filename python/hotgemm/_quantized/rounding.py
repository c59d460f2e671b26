"""Quantizes with PyTorch's operators: cuts a weight into groups, which its format then rounds."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .fields import join_fields
from .plain import Header, Plain


def quantize(weight: Tensor, header: Header) -> Plain:
    if not header.experts:
        return _quantize(weight, header)
    plain = Plain.empty(header, weight.device)
    for experts in header.chunks():
        plain[experts] = _quantize(weight[experts], header.of_experts(experts))
    return plain


def _quantize(weight: Tensor, header: Header) -> Plain:
    traits = header.traits
    groups = _as_groups(weight.float(), header)
    finite = groups.isfinite()
    arrays = dict(traits.round(groups.where(finite, 0), weight.dtype))
    codes = arrays.pop("codes").view(torch.uint8)
    if traits.encoding.nan is None:
        name = "scales" if "scales" in arrays else "block_scales"
        shared = (-2, -1) if traits.scales.has_row_scales else (-1,)
        arrays[name] = arrays[name].where(finite.all(shared, keepdim=True), torch.nan)
    else:
        codes = codes.where(finite, traits.encoding.nan)
    if "block_scales" in arrays:
        arrays["block_scales"] = arrays["block_scales"].to(traits.scales.dtype).view(torch.uint8)
    codes = join_fields(_as_matrix(codes, header), header.bits)
    return Plain(header, codes=codes, **{name: array.squeeze(-1) for name, array in arrays.items()})


def _as_groups(matrix: Tensor, header: Header) -> Tensor:
    """[..., rows of groups, groups in a row, weights in a group], padded with zeros."""
    rows, columns = header.group
    padded = F.pad(matrix, (0, -header.k % columns, 0, -header.n % rows))
    blocks: Tensor = padded.unflatten(-1, (-1, columns)).unflatten(-3, (padded.shape[-2] // rows, rows))
    return blocks.transpose(-3, -2).flatten(-2)


def _as_matrix(groups: Tensor, header: Header) -> Tensor:
    padded: Tensor = groups.unflatten(-1, header.group).transpose(-3, -2).flatten(-2).flatten(-3, -2)
    return padded[..., : header.n, : header.k]
