"""Integer codes of 4 or 8 bits with a scale and a zero point for each group, once a format's words are unpacked."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.fields import ceil_div, join_fields, split_fields
from .._quantized.formats import GROUP_SIZES
from .._quantized.plain import Header, Plain
from .layer import StoredLayer
from .settings import Settings

_FORMATS = {4: "int4", 8: "int8_weight_only"}


def middle(bits: int) -> int:
    """The zero point of a symmetric scheme."""
    return 1 << (bits - 1)


def checked_bits(settings: Settings, *choices: int) -> int:
    """The bits of a layer with GPTQ's tensors or AWQ's. It refuses the settings that would change their meaning."""
    bits: int = settings.choice(settings.first("bits", "w_bit", "wbits"), *choices)
    settings.choice("pack_dtype", "int32", "torch.int32", default="int32")
    settings.choice("data_type", "int", "int_sym", "int_asym", default="int")
    settings.choice("act_bits", 16, 32, default=16)
    settings.choice("super_bits", None)  # scales that are quantized themselves
    return bits


def group_size(settings: Settings, k: int) -> int:
    """The columns in a group, which is `k` for a whole row."""
    key = settings.first("group_size", "q_group_size")
    size = settings.number(key)
    if size == -1 or size >= k:
        return k
    if not (size > 0 and size % min(GROUP_SIZES) == 0):
        settings.refuse(key, f"a multiple of {min(GROUP_SIZES)}, or -1")
    return int(size)


def order_of(layer: StoredLayer, part: str, groups: Tensor, size: int) -> Tensor | None:
    """The order that puts each group's columns side by side, given each column's group. None if they are already."""
    in_order = torch.arange(len(groups), device=groups.device) // size
    if (groups == in_order).all():
        return None
    sorted_groups, order = groups.sort(stable=True)
    if (sorted_groups != in_order).any():
        layer.refuse(part, f"must give {size} columns to each group from 0 up, and the rest to the last")
    return order.int()


def plain(
    codes: Tensor, bits: int, k: int, size: int, scales: Tensor, zero_points: Tensor | None, order: Tensor | None = None
) -> Plain:
    """From rows of bytes in the checkpoint's column order, and a scale and zero point for each row and group."""
    if zero_points is None:
        zero_points = torch.full_like(scales, middle(bits), dtype=torch.uint8)
    if order is not None or 8 * codes.shape[1] != k * bits:
        fields = split_fields(codes, bits)
        codes = join_fields(fields[:, :k] if order is None else fields.index_select(1, order), bits)
    if size == k:
        return Plain(Header(_FORMATS[bits], len(codes), k), codes=codes, scales=scales, zero_points=zero_points)
    # A group that is too long for the kernels becomes several with the same scale.
    ours = max(each for each in GROUP_SIZES if size % each == 0)
    scales, zero_points = (
        each.repeat_interleave(size // ours, 1)[:, : ceil_div(k, ours)] for each in (scales, zero_points)
    )
    header = Header(_FORMATS[bits], len(codes), k, ours, order is not None)
    return Plain(
        header, codes=codes, scales=scales, zero_points=zero_points, **({} if order is None else {"order": order})
    )
