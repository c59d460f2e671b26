"""The kernels that make and read weights on a GPU. The packed layout is known to them alone."""

from __future__ import annotations

from torch import Tensor

from .. import _ops
from .plain import Header, Plain


def quantize(weight: Tensor, header: Header) -> Plain:
    plain = Plain.empty(header, weight.device)
    _ops.quantize(weight, *header.for_operators, *plain[1:])
    return plain


def pack(plain: Plain) -> Tensor:
    return _ops.pack(*plain.header.for_operators, *plain[1:])


def unpack(packed: Tensor, header: Header) -> Plain:
    plain = Plain.empty(header, packed.device)
    _ops.unpack(packed, *header.for_operators, *plain[1:])
    return plain
