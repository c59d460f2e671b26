"""`quant_method: "hotgemm"`: each layer's weight in the plain form, as `save_pretrained` writes it."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._quantized import state
from .._quantized.formats import E4M3, FORMATS
from .._quantized.plain import Header
from . import eight_bit
from .layer import Decoded, StoredLayer
from .settings import Settings

METHOD = "hotgemm"

# The name in a layer of each tensor of the plain form. The header stands where the matrix was, because transformers
# ignores a quant_method that it does not know and fills missing weights at random, but raises over a wrong shape.
PARTS = {"header": "weight"} | {
    array: f"weight_{array}" for name in FORMATS for array in Header(name, 1, 1, reordered=True).arrays()
}


def stack_key(projection: str, name: str) -> str:
    """Like `PARTS`, for a stack of experts, which is a parameter such as "down_proj" and no layer."""
    return projection + PARTS[name].removeprefix("weight")


def wrote(keys: Iterable[str]) -> bool:
    """The tensors show it where config.json does not, as when `accelerate` was given only a part of the model."""
    return any(key.endswith((f".{PARTS['codes']}", stack_key("_proj", "codes"))) for key in keys)


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._norm_eps = settings.number("rms_norm_eps", least=0) if settings.has("rms_norm_eps") else None

    def decode(self, layer: StoredLayer) -> Decoded:
        saved = {name: layer.take(part) for name, part in PARTS.items() if part in layer.parts}
        if "header" in saved:
            saved["header"] = _one_header(saved["header"])
        try:
            plain, _ = state.read(saved)
        except ValueError as error:
            layer.refuse("weight", f"and those named after it are no quantized weight: {error}")
        traits = plain.header.traits
        for name, factors in traits.scales.factors(plain.arrays()).items():
            if not factors.isfinite().all():
                layer.refuse(PARTS[name], "holds a NaN or an infinity")
        if traits.encoding is E4M3 and eight_bit.holds_nan(plain.codes):
            layer.refuse(PARTS["codes"], "holds a NaN")
        return Decoded(plain, norm_eps=self._norm_eps if layer.parts - {"bias"} else None)


def _one_header(stored: Tensor) -> Tensor:
    """With hotgemm 0.1, transformers saved some models' q, k and v as one layer, by joining even their headers."""
    if stored.dtype is not torch.int64 or stored.dim() != 1 or len(stored) % 6 or len(stored) <= 6:
        return stored
    headers = stored.view(-1, 6).clone()
    headers[:, 2] = headers[:, 2].sum()  # N
    return headers[0] if (headers == headers[0]).all() else stored
