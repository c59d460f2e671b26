"""GPTQ: words of eight codes along K, and zero points packed along N."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.fields import as_bytes, ceil_div, split_fields
from . import four_bit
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
    four_bit.check_scheme(settings)
    words = layer.take("qweight", [torch.int32], [None, None])
    k, n = 8 * words.shape[0], words.shape[1]
    size = four_bit.group_size(settings, k)
    groups = ceil_div(k, size)
    scales = layer.take_scales("scales", [groups, n])
    zero_points = _zero_points(layer, layer.take("qzeros", [torch.int32], [groups, ceil_div(n, 8)]), is_v1=is_v1)[:, :n]
    if settings.flag("sym") and (zero_points != four_bit.SYMMETRIC_ZERO_POINT).any():
        layer.refuse("qzeros", "holds zero points other than 8: it, sym or checkpoint_format is wrong")

    order = None
    is_scattered = settings.flag("desc_act") and not settings.flag("static_groups")
    if "g_idx" in layer.parts or (is_scattered and groups > 1):
        order = four_bit.order_of(layer, "g_idx", layer.take("g_idx", [torch.int32, torch.int64], [k]), size)
    return Decoded(four_bit.plain(as_bytes(words.T), scales.T, zero_points.T, k, size, order))


def _is_v1(settings: Settings) -> bool:
    """Refuses every layout but v1 and v2."""
    settings.choice("is_marlin_format", False, default=False)
    key = settings.first("checkpoint_format", "format", "version")
    return bool(settings.choice(key, "gptq", "gptq_v2", default="gptq") == "gptq")


def _zero_points(layer: StoredLayer, words: Tensor, *, is_v1: bool) -> Tensor:
    if is_v1 and (words >> 24 == -1).any():
        layer.note(
            f"{layer.name}.qzeros has words that end in all ones. AutoGPTQ writes those after a zero point of 0, "
            "and loses the zero points that follow it, so some groups of this layer may be wrong."
        )
    # v1 took one from every field with a single subtraction, so a zero point of 0 borrowed from its neighbour.
    return split_fields(words + 0x11111111 if is_v1 else words, 4)
