"""Codes of less than a byte, side by side in bytes or words."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def as_bytes(words: Tensor) -> Tensor:
    """Each row of integers as a row of bytes, the lowest first."""
    octets = words.contiguous().flatten().view(torch.uint8)
    return octets.view(*words.shape[:-1], words.shape[-1] * words.element_size())


def split_fields(words: Tensor, bits: int) -> Tensor:
    """Each row of integers as a row of uint8 fields, the lowest bits first."""
    octets = as_bytes(words)
    return torch.stack([(octets >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=-1).flatten(-2)


def join_fields(fields: Tensor, bits: int) -> Tensor:
    """The reverse, into bytes. Each field gives its lowest bits, so a negative one is in two's complement."""
    per_byte = 8 // bits
    fields = F.pad(fields.view(torch.uint8) & (2**bits - 1), (0, -fields.shape[-1] % per_byte))
    octets = fields[..., ::per_byte].contiguous()
    for place in range(1, per_byte):
        octets |= fields[..., place::per_byte] << (place * bits)
    return octets
