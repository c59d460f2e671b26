"""AWQ: words of eight codes along N, the even rows first."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.plain import ceil_div, join_fields, split_fields
from . import four_bit
from .layer import Decoded, StoredLayer
from .settings import Settings


class Reader:
    def __init__(self, settings: Settings) -> None:
        settings.choice(settings.first("bits", "w_bit"), 4)
        settings.choice("zero_point", True, default=True)
        for key in ("version", "format"):
            settings.choice(key, "gemm", default="gemm")
        self._settings = settings

    def decode(self, layer: StoredLayer) -> Decoded:
        words = layer.take("qweight", [torch.int32], [None, None])
        k, n = words.shape[0], 8 * words.shape[1]
        size = four_bit.group_size(self._settings, self._settings.first("group_size", "q_group_size"), k)
        scales = layer.take_scales("scales", [ceil_div(k, size), n])
        zero_points = _by_row(layer.take("qzeros", [torch.int32], [ceil_div(k, size), n // 8]))
        return Decoded(four_bit.plain(join_fields(_by_row(words), 4), scales.T, zero_points, k, size))


def _by_row(words: Tensor) -> Tensor:
    """`[N, any]` from `[any, N / 8]`, where a word's fields are rows 0, 2, 4, 6, 1, 3, 5, 7."""
    return split_fields(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(words))
