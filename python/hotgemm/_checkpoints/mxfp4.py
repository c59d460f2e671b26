"""`quant_method: "mxfp4"`, as in gpt-oss: the codes lie in blocks of 16 bytes, each with an E8M0 scale."""

from __future__ import annotations

import torch

from . import fp4
from .layer import Decoded, StoredLayer
from .settings import Settings

METHOD = "mxfp4"
BLOCKS = "weight_blocks"


class Reader:
    def __init__(self, settings: Settings) -> None:
        pass

    def decode(self, layer: StoredLayer) -> Decoded:
        blocks = layer.take(BLOCKS, [torch.uint8], [None, None, 16])
        return Decoded(fp4.mxfp4(layer, blocks.flatten(1), "weight_scales"))
