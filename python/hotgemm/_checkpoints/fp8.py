"""`quant_method: "fp8"`: E4M3 weights with a scale for the tensor, for each row, or for each block of 128 by 128.

DeepSeek-V4 has FP4 experts under this method too, which only their tensors show.
"""

from __future__ import annotations

import torch

from .._quantized.fields import ceil_div
from .._quantized.formats import BLOCK
from .._quantized.plain import Plain
from . import activations, eight_bit, fp4, modelopt
from .layer import Decoded, StoredLayer
from .overrides import Overrides
from .settings import Settings

_SCALE_PARTS = ("weight_scale_inv", "weight_scale", "scale")  # the name says nothing of the direction


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._overrides = Overrides(settings)

    def decode(self, layer: StoredLayer) -> Decoded:
        settings = self._overrides.of(layer)
        for key in ("fmt", "format", "checkpoint_format"):
            settings.choice(key, "e4m3", "float8_e4m3fn", "float8_e4m3", "fp8", default="e4m3")
        settings.choice("bits", 8, default=8)
        part = next((each for each in _SCALE_PARTS if each in layer.parts), _SCALE_PARTS[0])
        if layer.holds_bytes("weight"):
            return Decoded(_fp4(layer, settings, part))
        codes = eight_bit.take_codes(layer, torch.float8_e4m3fn)

        activations.drop_scales(layer, activations.STATIC_SCALES)
        if settings.choice("activation_scheme", "dynamic", "static", default="dynamic") == "static":
            layer.note(activations.STATIC_SCALES)
        has_exponents = settings.choice("scale_fmt", "float", "ue8m0", default="float") == "ue8m0"
        if has_exponents:
            layer.note("This checkpoint rounds activation scales up to powers of two. hotgemm leaves them unrounded.")

        # GPTQModel alone writes these two keys, and its scales divide.
        method = settings.choice("weight_scale_method", None, "tensor", "row", "block")
        divides = settings.choice("weight_scale_semantics", None, "inverse") is not None or method is not None
        if _has_blocks(layer, settings, part, codes.shape):
            return Decoded(eight_bit.with_block_scales(layer, codes, part, divides=divides, bytes_too=has_exponents))
        return Decoded(eight_bit.with_row_scales(layer, "fp8", codes, part, divides=divides))


def _fp4(layer: StoredLayer, settings: Settings, part: str) -> Plain:
    layer.parts -= activations.SCALE_PARTS
    layer.note(activations.KEPT_IN_16_BITS)
    if modelopt.TENSOR_SCALE in layer.parts:
        return modelopt.nvfp4(layer, settings)
    return fp4.mxfp4(layer, fp4.take_codes(layer, "weight"), part)


def _has_blocks(layer: StoredLayer, settings: Settings, part: str, shape: torch.Size) -> bool:
    if "weight_block_size" in settings.values:
        return settings.choice("weight_block_size", [BLOCK, BLOCK], None) is not None
    # Without the key, transformers means blocks and vLLM means a scale for the tensor, so the scales have to tell.
    blocks = [ceil_div(size, BLOCK) for size in shape]
    return blocks != [1, 1] and layer.shape(part) in (blocks, [blocks[0], 1, blocks[1], 1])
