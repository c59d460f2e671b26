"""`quant_method: "fp8"`: E4M3 weights with a scale for the tensor, or for each block of 128 by 128."""

from __future__ import annotations

import torch

from .._quantized.plain import BLOCK
from . import eight_bit
from .layer import Decoded, StoredLayer
from .settings import Settings


class Reader:
    def __init__(self, settings: Settings) -> None:
        settings.choice("fmt", "e4m3", default="e4m3")
        self._has_blocks = settings.choice("weight_block_size", [BLOCK, BLOCK], None) is not None
        self._is_static = settings.choice("activation_scheme", "dynamic", "static", default="dynamic") == "static"
        self._has_powers_of_two = settings.choice("scale_fmt", "float", "ue8m0", default="float") == "ue8m0"

    def decode(self, layer: StoredLayer) -> Decoded:
        codes = eight_bit.take_codes(layer, torch.float8_e4m3fn)
        part = "weight_scale" if "weight_scale" in layer.parts else "weight_scale_inv"  # a factor under either name
        eight_bit.drop_activation_scales(layer)
        if self._is_static:
            layer.note(eight_bit.STATIC_SCALES)
        if self._has_powers_of_two:
            layer.note("This checkpoint rounds activation scales up to powers of two. hotgemm leaves them unrounded.")
        if self._has_blocks:
            return Decoded(eight_bit.with_block_scales(layer, codes, part))
        return Decoded(eight_bit.with_row_scales(layer, "fp8", codes, part))
