"""BitNet b1.58 as transformers stores it: a byte holds four rows that lie a quarter of the matrix apart."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.fields import join_fields
from .._quantized.plain import Header, Plain
from .layer import FLOATS, Decoded, StoredLayer
from .settings import Settings


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._divides = (
            settings.choice("linear_class", "bitlinear", "autobitlinear", default="bitlinear") == "bitlinear"
        )
        settings.choice("quantization_mode", "offline", default="offline")
        self._norm_eps = (
            settings.number("rms_norm_eps", default=1e-6, least=0) if settings.flag("use_rms_norm") else None
        )

    def decode(self, layer: StoredLayer) -> Decoded:
        values = _take_values(layer)
        n, k = values.shape
        scales = layer.take_row_scales("weight_scale", n, divides=self._divides)
        plain = Plain(Header("ternary", n, k), codes=join_fields(values, 2), scales=scales)
        return Decoded(plain, None if self._divides else scales[:, 0], self._norm_eps)


def _take_values(layer: StoredLayer) -> Tensor:
    """The values as int8. An autobitlinear layer that was loaded and saved again holds them unpacked, as floats."""
    stored = layer.take("weight", [torch.uint8, *FLOATS], [None, None])
    if stored.dtype is torch.uint8:
        stored = torch.cat([(stored >> shift) & 3 for shift in range(0, 8, 2)]).view(torch.int8) - 1
    if (stored != stored.sign()).any():
        layer.refuse("weight", "holds a value other than -1, 0 and 1")
    return stored.to(torch.int8)
