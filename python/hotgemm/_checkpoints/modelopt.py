"""NVIDIA's ModelOpt, whose `quant_algo` says how a layer is stored."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._quantized.plain import Plain
from . import eight_bit
from .layer import Decoded, StoredLayer
from .settings import Settings

_MIXED = "MIXED_PRECISION"


def _fp8(layer: StoredLayer) -> Plain:
    return eight_bit.with_row_scales(layer, "fp8", eight_bit.take_codes(layer, torch.float8_e4m3fn), "weight_scale")


def _fp8_blocks(layer: StoredLayer) -> Plain:
    layer.note(eight_bit.WEIGHTS_ALONE)
    return eight_bit.with_block_scales(layer, eight_bit.take_codes(layer, torch.float8_e4m3fn), "weight_scale")


_ALGORITHMS: dict[str, Callable[[StoredLayer], Plain]] = {
    "FP8": _fp8,
    "FP8_PER_CHANNEL_PER_TOKEN": _fp8,
    "FP8_PB_WO": _fp8_blocks,
}


class Reader:
    def __init__(self, settings: Settings) -> None:
        # hf_quant_config.json keeps the same keys one level down.
        is_nested = settings.has("quantization") and not settings.has("quant_algo")
        self._settings = settings.section("quantization") if is_nested else settings
        self._algorithm = self._settings.choice("quant_algo", *_ALGORITHMS, _MIXED)

    def decode(self, layer: StoredLayer) -> Decoded:
        algorithm = self._algorithm
        if algorithm == _MIXED:
            table = self._settings.section("quantized_layers")
            algorithm = table.section(table.first(*layer.names)).choice("quant_algo", *_ALGORITHMS)
        eight_bit.drop_activation_scales(layer)
        return Decoded(_ALGORITHMS[algorithm](layer))
