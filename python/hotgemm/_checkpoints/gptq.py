"""GPTQ: words of eight codes along K, and zero points packed along N."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.plain import as_bytes, ceil_div, split_fields
from . import four_bit
from .layer import Decoded, StoredLayer
from .settings import Settings


class Reader:
    def __init__(self, settings: Settings) -> None:
        settings.choice("is_marlin_format", False, default=False)
        settings.choice("pack_dtype", "int32", "torch.int32", default="int32")
        key = settings.first("checkpoint_format", "format")
        self._is_v1 = settings.choice(key, "gptq", "gptq_v2", default="gptq") == "gptq"
        self._settings = settings

    def decode(self, layer: StoredLayer) -> Decoded:
        self._holder(layer, "bits").choice("bits", 4)
        words = layer.take("qweight", [torch.int32], [None, None])
        k, n = 8 * words.shape[0], words.shape[1]
        size = four_bit.group_size(self._holder(layer, "group_size"), "group_size", k)
        groups = ceil_div(k, size)
        scales = layer.take_scales("scales", [groups, n])
        zero_points = self._zero_points(layer, layer.take("qzeros", [torch.int32], [groups, ceil_div(n, 8)]), n)

        order = None
        is_scattered = self._holder(layer, "desc_act").flag("desc_act") and not self._settings.flag("static_groups")
        if "g_idx" in layer.parts or (is_scattered and groups > 1):
            order = four_bit.order_of(layer, "g_idx", layer.take("g_idx", [torch.int32, torch.int64], [k]), size)
        return Decoded(four_bit.plain(as_bytes(words.T), scales.T, zero_points.T, k, size, order))

    def _zero_points(self, layer: StoredLayer, words: Tensor, n: int) -> Tensor:
        # v1 took one from every field with a single subtraction, so a zero point of 0 borrowed from its neighbour.
        zero_points = split_fields(words + 0x11111111 if self._is_v1 else words, 4)[:, :n]
        if self._holder(layer, "sym").flag("sym") and (zero_points != four_bit.SYMMETRIC_ZERO_POINT).any():
            layer.refuse("qzeros", "holds zero points other than 8: it, sym or checkpoint_format is wrong")
        if self._is_v1 and (words >> 24 == -1).any():
            layer.note(
                f"{layer.name}.qzeros has words that end in all ones. AutoGPTQ writes those after a zero point of 0, "
                "and loses the zero points that follow it, so some groups of this layer may be wrong."
            )
        return zero_points

    def _holder(self, layer: StoredLayer, key: str) -> Settings:
        """The settings that decide `key` for this layer: those of the first pattern that matches it, or the rest."""
        dynamic = self._settings.section("dynamic")
        for pattern in dynamic.values:
            if self._settings.matches("dynamic", pattern.removeprefix("+:").removeprefix("-:"), layer.name):
                if pattern.startswith("-:"):
                    layer.refuse("qweight", f"is there, but {dynamic.prefix}{pattern} leaves the layer unquantized")
                return dynamic.section(pattern) if dynamic.section(pattern).has(key) else self._settings
        return self._settings
