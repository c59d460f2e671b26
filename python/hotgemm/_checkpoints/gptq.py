"""GPTQ: words of 4-bit or 8-bit codes along K, and zero points packed along N."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from .._quantized.fields import as_bytes, ceil_div, split_fields
from . import affine
from .layer import Decoded, StoredLayer
from .overrides import Overrides
from .settings import Settings


class Reader:
    def __init__(self, settings: Settings) -> None:
        _is_v1(settings)
        self._overrides = Overrides(settings)

    def decode(self, layer: StoredLayer) -> Decoded:
        settings = self._overrides.of(layer)
        return decode(layer, settings, is_v1=_is_v1(settings))


def decode(layer: StoredLayer, settings: Settings, *, is_v1: bool) -> Decoded:
    bits = affine.checked_bits(settings, 4, 8)
    words = layer.take("qweight", [torch.int32], [None, None])
    k, n = 32 // bits * words.shape[0], words.shape[1]
    size = affine.group_size(settings, k)
    groups = ceil_div(k, size)
    scales = layer.take_scales("scales", [groups, n])
    zero_words = layer.take("qzeros", [torch.int32], [groups, ceil_div(n * bits, 32)])
    zero_points = split_fields(_as_v2(layer, zero_words, bits) if is_v1 else zero_words, bits)[:, :n]
    if settings.flag("sym") and (zero_points != (middle := affine.middle(bits))).any():
        layer.refuse("qzeros", f"holds zero points other than {middle}: it, sym or checkpoint_format is wrong")

    order = None
    is_scattered = settings.flag("desc_act") and not settings.flag("static_groups")
    if "g_idx" in layer.parts or (is_scattered and groups > 1):
        order = affine.order_of(layer, "g_idx", layer.take("g_idx", [torch.int32, torch.int64], [k]), size)
    return Decoded(affine.plain(as_bytes(words.T), bits, k, size, scales.T, zero_points.T, order))


def _is_v1(settings: Settings) -> bool:
    """Refuses every layout but v1 and v2."""
    settings.choice("is_marlin_format", False, default=False)
    key = settings.first("checkpoint_format", "format", "version")
    return bool(settings.choice(key, "gptq", "gptq_v2", default="gptq") == "gptq")


def _as_v2(layer: StoredLayer, words: Tensor, bits: int) -> Tensor:
    if (words >> (32 - 2 * bits) == -1).any():
        name = re.sub(r"(?<=experts\.)\d+", "*", layer.key("qzeros"))  # one note for all of a layer's experts
        layer.note(
            f"{name} has words that end in all ones. AutoGPTQ writes those after a zero point of 0, "
            "and loses the zero points that follow it, so some groups of this layer may be wrong."
        )
    # v1 took one from every field with a single subtraction, so a zero point of 0 borrowed from its neighbour.
    return words + sum(1 << shift for shift in range(0, 32, bits))
