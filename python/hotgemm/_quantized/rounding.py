"""Quantizes a matrix with PyTorch's operators. src/kernels/quantize.cuh does the same on a GPU, and says why."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .plain import Header, Plain, join_fields

_E4M3_NAN = 0x7F


def quantize(weight: Tensor, header: Header) -> Plain:
    groups = _as_groups(weight.float(), header)
    finite = groups.isfinite()
    groups = groups.where(finite, 0)
    zero_points = None
    if header.format == "int4":
        codes, scales, zero_points = _int4(groups, torch.float16 if weight.dtype is torch.float16 else torch.bfloat16)
    elif header.format == "ternary":
        codes, scales = _ternary(groups)
    elif header.format == "int8":
        scales = _largest(groups.abs()) / 127
        codes = _in_steps(groups, scales).round_().clamp_(-127, 127).to(torch.int8)
    else:
        scales = _largest(groups.abs()) / 448
        codes = _in_steps(groups, scales).clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)

    if header.format in ("fp8", "fp8_block"):
        codes = codes.where(finite, _E4M3_NAN)
    else:
        scales = scales.where(finite.all(3, keepdim=True), torch.nan)
    codes = join_fields(codes.flatten(2).flatten(0, 1)[: header.n, : header.k], header.bits)
    return Plain(header, codes, scales[:, 0, :, 0], None if zero_points is None else zero_points[:, 0, :, 0])


def _as_groups(matrix: Tensor, header: Header) -> Tensor:
    """[group down, row, group across, column], padded with zeros."""
    rows, columns = header.group
    padded = F.pad(matrix, (0, -header.k % columns, 0, -header.n % rows))
    return padded.reshape(len(padded) // rows, rows, padded.shape[1] // columns, columns)


def _largest(groups: Tensor) -> Tensor:
    return groups.amax((1, 3), keepdim=True).clamp_(min=0).abs_()


def _in_steps(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).where(scales > 0, 0)


def _int4(groups: Tensor, narrow: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    below = _largest(-groups)
    least_scales = _largest(groups) / 15 + below / 15
    nearest = least_scales.to(narrow)
    scales = (nearest.view(torch.int16) + (nearest < least_scales)).view(narrow).float()

    def steps(weights: Tensor) -> Tensor:
        count = _in_steps(weights, scales).round_()
        return count.where((count * scales).abs() <= torch.finfo(narrow).max, count - count.sign())

    zero_points = steps(below).clamp_(max=15)
    return (steps(groups) + zero_points).clamp_(0, 15).byte(), scales, zero_points.byte()


def _ternary(rows: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = rows.abs()
    kept = magnitudes > magnitudes.mean(3, keepdim=True) * 0.75
    scales = (magnitudes * kept).sum(3, keepdim=True) / kept.sum(3, keepdim=True).clamp_(min=1)
    return (rows.sign() * kept).to(torch.int8), scales
