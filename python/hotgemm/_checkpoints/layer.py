"""One linear layer: as a checkpoint stores it, and as `linear` takes it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from .._quantized.plain import Plain
from .shards import Shards

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Decoded(NamedTuple):
    plain: Plain
    bias_factor: Tensor | None = None  # where the checkpoint adds its bias before the weight's scale
    norm_eps: float | None = None  # where the layer has an RMS norm of its own


class Reader(Protocol):
    """Knows one method of quantization. Making it checks the settings that hold for every layer."""

    def decode(self, layer: StoredLayer) -> Decoded: ...


@dataclass
class StoredLayer:
    """The tensors under one prefix. Each is checked as it is taken, so any that remain were not understood."""

    name: str
    parts: set[str]
    shards: Shards
    device: torch.device
    note: Callable[[str], None]

    def refuse(self, part: str, problem: str) -> NoReturn:
        raise ValueError(f"hotgemm: the checkpoint's tensor {self.name}.{part} {problem}")

    def take(self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int | None] | None = None) -> Tensor:
        """None in `shape` stands for any size but 0."""
        if part not in self.parts:
            self.refuse(part, "is missing")
        self.parts.remove(part)
        tensor = self.shards.read(f"{self.name}.{part}", self.device)
        if tensor.dtype not in dtypes:
            self.refuse(part, f"must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
        if shape is not None and not _fits(tensor.shape, shape):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(part, f"must have shape [{wanted}] by the layer's settings, but has {list(tensor.shape)}")
        return tensor

    def take_scales(self, part: str, shape: Sequence[int] | None = None) -> Tensor:
        scales = self.take(part, (*FLOATS, torch.float8_e8m0fnu), shape).float()
        if not scales.isfinite().all():
            self.refuse(part, "holds a NaN or an infinity")
        return scales

    def take_row_scales(self, part: str, n: int) -> Tensor:
        """`[n, 1]`, from one scale for the tensor or one for each row."""
        scales = self.take_scales(part)
        if scales.shape not in [(), (1,), (1, 1), (n,), (n, 1)]:
            self.refuse(part, f"must hold one scale, or one for each of {n} rows, but has shape {list(scales.shape)}")
        return scales.reshape(-1, 1).expand(n, 1)


def _fits(shape: torch.Size, wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size > 0 if want is None else size == want for size, want in pairs)
