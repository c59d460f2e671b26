"""Quantized weights: their plain form, the rounding that makes it, and the object that `linear` takes."""
