"""AWQ: words of eight codes along N, the even rows first."""

from __future__ import annotations

import torch
from torch import Tensor

from .._quantized.fields import ceil_div, join_fields, split_fields
from . import affine
from .layer import Decoded, StoredLayer
from .overrides import Overrides
from .settings import Settings


class Reader:
    def __init__(self, settings: Settings) -> None:
        _check_layout(settings)
        self._overrides = Overrides(settings)

    def decode(self, layer: StoredLayer) -> Decoded:
        settings = self._overrides.of(layer)
        _check_layout(settings)
        return decode(layer, settings)


def decode(layer: StoredLayer, settings: Settings) -> Decoded:
    affine.checked_bits(settings, 4)
    words = layer.take("qweight", [torch.int32], [None, None])
    k, n = words.shape[0], 8 * words.shape[1]
    size = affine.group_size(settings, k)
    scales = layer.take_scales("scales", [ceil_div(k, size), n])
    # AutoRound and GPTQModel say "zero_point": false of a symmetric layer, and store its zero points all the same.
    has_zero_points = settings.flag("zero_point", default=True)
    if not has_zero_points and "qzeros" not in layer.parts:
        settings.refuse("zero_point", "true")
    zero_points = by_row(layer.take("qzeros", [torch.int32], [ceil_div(k, size), n // 8]))
    if not has_zero_points and (zero_points != affine.middle(4)).any():
        settings.refuse("zero_point", f"true, since {layer.name}.qzeros holds zero points other than 8")
    return Decoded(affine.plain(join_fields(by_row(words), 4), 4, k, size, scales.T, zero_points))


def _check_layout(settings: Settings) -> None:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, "gemm", default="gemm")
    if settings.says("backend", "llm-awq"):  # every other backend names a kernel, and not a layout
        settings.refuse("backend", "one that stores AutoAWQ's layout")


def by_row(words: Tensor) -> Tensor:
    """`[N, any]` from `[any, N / 8]`, where a word's fields are rows 0, 2, 4, 6, 1, 3, 5, 7."""
    return split_fields(words, 4).view(len(words), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(words))
