"""What lies between the API and the compiled operators. Importing it tells PyTorch all that it must know of them."""

from . import batching, flops, shapes

__all__ = ["batching", "flops", "shapes"]
