"""`quant_method: "hotgemm"`: each layer's weight in the plain form, as `save_pretrained` writes it."""

from __future__ import annotations

import torch

from .._quantized import state
from .layer import Decoded, StoredLayer
from .settings import Settings

METHOD = "hotgemm"

# The name in a layer of each tensor of the plain form. The header stands where the matrix was, because transformers
# ignores a quant_method that it does not know and fills missing weights at random, but raises over a wrong shape.
PARTS = {"header": "weight"} | {name: f"weight_{name}" for name in ("codes", "scales", "zero_points", "order")}

_DTYPES = (torch.int64, torch.int32, torch.uint8, torch.float32)


class Reader:
    def __init__(self, settings: Settings) -> None:
        self._norm_eps = settings.number("rms_norm_eps") if settings.has("rms_norm_eps") else None

    def decode(self, layer: StoredLayer) -> Decoded:
        saved = {name: layer.take(part, _DTYPES) for name, part in PARTS.items() if part in layer.parts}
        try:
            plain, _ = state.read(saved)
        except ValueError as error:
            layer.refuse("weight", f"and those named after it are no quantized weight: {error}")
        return Decoded(plain, norm_eps=self._norm_eps if layer.parts - {"bias"} else None)
