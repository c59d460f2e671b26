"""AutoRound: GPTQ's tensors or AWQ's, as `packing_format` says."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from . import awq, gptq
from .layer import Decoded, StoredLayer
from .overrides import Overrides
from .settings import Settings

_PACKINGS: dict[str, Callable[[StoredLayer, Settings], Decoded]] = {
    **dict.fromkeys(["auto_round:auto_gptq", "auto_round:gptq", "auto"], partial(gptq.decode, is_v1=True)),
    **dict.fromkeys(["auto_round", "auto_round:gptqmodel"], partial(gptq.decode, is_v1=False)),
    **dict.fromkeys(["auto_round:auto_awq", "auto_round:awq"], awq.decode),
}


class Reader:
    def __init__(self, settings: Settings) -> None:
        key = settings.first("packing_format", "backend")  # the second is the older name
        self._decode = _PACKINGS[settings.choice(key, *_PACKINGS, default="auto")]
        self._overrides = Overrides(settings)

    def decode(self, layer: StoredLayer) -> Decoded:
        return self._decode(layer, self._overrides.of(layer))
