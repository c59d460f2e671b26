"""The kernels that make and read weights on a GPU. The packed layout is known to them alone."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from .._ops import binding
from .plain import Header, Plain

_EXPERT_ALIGNMENT = 256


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


def select_experts(packed: Tensor, header: Header, experts: slice) -> Tensor:
    """A packed stack is its experts' bytes in turn, the same number for each. The result may share its memory."""
    return packed.view(header.experts, -1)[experts].flatten()


def as_stack(packed: Tensor) -> Tensor:
    """A packed matrix as a stack of one, which shares its memory unless it has to be padded."""
    padding = -len(packed) % _EXPERT_ALIGNMENT
    return F.pad(packed, (0, padding)) if padding else packed
