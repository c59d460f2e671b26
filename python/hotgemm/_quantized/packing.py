"""The kernels that make and read weights on a GPU. The packed layout is known to them alone."""

from __future__ import annotations

from torch import Tensor

from .._ops import binding
from .plain import Header, Plain


def quantize(weight: Tensor, header: Header) -> Plain:
    plain = Plain.empty(header, weight.device)
    binding.quantize(weight, *plain.for_operators)
    return plain


def pack(plain: Plain) -> Tensor:
    return binding.pack(*plain.for_operators)


def unpack(packed: Tensor, header: Header) -> Plain:
    plain = Plain.empty(header, packed.device)
    binding.unpack(packed, *plain.for_operators)
    return plain
