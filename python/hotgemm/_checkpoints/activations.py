"""What a checkpoint says of its activations. The weight's format alone decides what a product does with x."""

from __future__ import annotations

from .layer import StoredLayer

WEIGHTS_ALONE = "This checkpoint has 8-bit weights alone. hotgemm also quantizes activations, with per-token scales."
STATIC_SCALES = "This checkpoint has static activation scales. hotgemm drops them, and uses per-token scales."
KEPT_IN_16_BITS = "This checkpoint quantizes activations too. With its weights, hotgemm keeps them in 16 bits."

SCALE_PARTS = frozenset({"input_scale", "input_global_scale", "input_zero_point", "activation_scale"})


def drop_scales(layer: StoredLayer, note: str) -> None:
    if stored := layer.parts & SCALE_PARTS:
        layer.parts -= stored
        layer.note(note)
