"""NVIDIA's ModelOpt, whose `quant_algo` says how a layer is stored."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._quantized.fields import ceil_div, join_fields, split_fields
from .._quantized.plain import Plain
from . import activations, affine, eight_bit, fp4
from .layer import Decoded, StoredLayer
from .settings import Settings

METHOD = "modelopt"
TENSOR_SCALE = "weight_scale_2"

_MIXED = "MIXED_PRECISION"


def _fp8(layer: StoredLayer, settings: Settings) -> Plain:
    return eight_bit.with_row_scales(layer, "fp8", eight_bit.take_codes(layer, torch.float8_e4m3fn), "weight_scale")


def _fp8_blocks(layer: StoredLayer, settings: Settings) -> Plain:
    layer.note(activations.WEIGHTS_ALONE)
    return eight_bit.with_block_scales(layer, eight_bit.take_codes(layer, torch.float8_e4m3fn), "weight_scale")


def nvfp4(layer: StoredLayer, settings: Settings) -> Plain:
    return fp4.nvfp4(layer, fp4.take_codes(layer, "weight"), TENSOR_SCALE)


def _mxfp4(layer: StoredLayer, settings: Settings) -> Plain:
    return fp4.mxfp4(layer, fp4.take_codes(layer, "weight"), "weight_scale")


def _int8(layer: StoredLayer, settings: Settings) -> Plain:
    codes = eight_bit.take_codes(layer, torch.int8) ^ affine.middle(8)
    n, k = codes.shape
    return affine.plain(codes, 8, k, k, layer.take_row_scales("weight_scale", n), None)


def _int4(layer: StoredLayer, settings: Settings) -> Plain:
    """A byte holds a column's codes of two rows, in two's complement."""
    codes = split_fields(layer.take("weight", [torch.uint8], [None, None]).T, 4).T ^ affine.middle(4)
    n, k = codes.shape
    groups = settings.section("config_groups")
    says_size = settings.has("group_size") or not groups.values
    size = affine.group_size(settings if says_size else groups.section(min(groups.values)).section("weights"), k)
    scales = layer.take_scales("weight_scale", [n, ceil_div(k, size)])
    return affine.plain(join_fields(codes, 4), 4, k, size, scales, None)


_ALGORITHMS: dict[str, Callable[[StoredLayer, Settings], Plain]] = {
    "FP8": _fp8,
    "FP8_PER_CHANNEL_PER_TOKEN": _fp8,
    "FP8_PB_WO": _fp8_blocks,
    "NVFP4": nvfp4,
    "W4A16_NVFP4": nvfp4,
    "MXFP4": _mxfp4,
    "W4A16_MXFP4": _mxfp4,
    "W4A8_MXFP4_FP8": _mxfp4,
    "W8A16": _int8,
    "W4A16_AWQ": _int4,
}


class Reader:
    def __init__(self, settings: Settings) -> None:
        # hf_quant_config.json keeps the same keys one level down.
        is_nested = settings.has("quantization") and not settings.has("quant_algo")
        self._settings = settings.section("quantization") if is_nested else settings
        if self._settings.has("quant_algo"):  # it is null if only the KV cache is quantized
            self._settings.choice("quant_algo", *_ALGORITHMS, _MIXED)

    def decode(self, layer: StoredLayer) -> Decoded:
        settings = self._settings
        if settings.says("quant_algo", _MIXED):
            table = settings.section("quantized_layers")
            settings = table.section(table.first(*layer.names))
        plain = _ALGORITHMS[settings.choice("quant_algo", *_ALGORITHMS)](layer, settings)
        is_x_kept = plain.header.traits.x is None
        activations.drop_scales(layer, activations.KEPT_IN_16_BITS if is_x_kept else activations.STATIC_SCALES)
        return Decoded(plain)
