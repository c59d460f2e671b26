"""Each layer's own settings: the checkpoint's, under those that GPTQModel or AutoRound recorded for that layer."""

from __future__ import annotations

import re

from .layer import StoredLayer
from .patterns import Patterns
from .settings import Settings

# Keys by which writers say that a layer is more than a product with its weight.
_TRANSFORMS = {
    "rotation": "rotations",  # GPTQModel
    "adapter": "adapters",
    "rotation_config": "rotations",  # AutoRound
    "hadamard_config": "rotations",
    "spinquant_config": "rotations",
    "transform_config": "rotations",  # compressed-tensors
}


def refuse_transforms(settings: Settings) -> None:
    for key, what in _TRANSFORMS.items():
        if settings.values.get(key):
            settings.refuse(key, f"empty, since hotgemm applies no {what} of a checkpoint")


class Overrides:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._dynamic, self._extra = settings.section("dynamic"), settings.section("extra_config")
        self._dynamic_keys = list(self._dynamic.values)
        self._dynamic_patterns = Patterns(
            settings, "dynamic", (re.sub("^[+-]:", "", key) for key in self._dynamic_keys)
        )
        # AutoRound's keys are layers' names, or patterns that may match anywhere in a name.
        self._extra_keys = [key for key in self._extra.values if not re.fullmatch(r"[\w.]*", key)]
        anywhere = (key if key.startswith((".*", "^")) else f".*(?:{key})" for key in self._extra_keys)
        self._extra_patterns = Patterns(settings, "extra_config", anywhere)

    def of(self, layer: StoredLayer) -> Settings:
        settings = self._settings
        if key := _first(self._dynamic_patterns, self._dynamic_keys, layer):
            if key.startswith("-:"):
                part = "qweight" if "qweight" in layer.parts else "weight"
                layer.refuse(part, f"is there, but {self._dynamic.prefix}{key} leaves the layer unquantized")
            settings = settings.under(self._dynamic.section(key))
        named = next(filter(self._extra.has, layer.names), None)
        if key := named or _first(self._extra_patterns, self._extra_keys, layer):
            settings = settings.under(self._extra.section(key))
        refuse_transforms(settings)
        return settings


def _first(patterns: Patterns, keys: list[str], layer: StoredLayer) -> str | None:
    return next((keys[index] for name in layer.names if (index := patterns.first(name)) is not None), None)
