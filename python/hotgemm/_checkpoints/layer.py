"""One linear layer: as a checkpoint stores it, and as `linear` takes it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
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


class Matrix(NamedTuple):
    """A layer that has been read and checked. Its weight is a tensor if the checkpoint leaves it unquantized."""

    weight: Plain | Tensor
    bias: Tensor | None
    rms_norm: tuple[Tensor, float] | None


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
    aliases: Sequence[str] = ()
    keys: Mapping[str, str] = field(default_factory=dict)  # of parts that are not simply named after the layer
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # of parts that were cut from a stack

    @property
    def names(self) -> list[str]:
        """What the settings may call it. Writers use the model's name, which transformers may change when it saves."""
        return list(dict.fromkeys([self.name, *self.aliases]))

    def key(self, part: str) -> str:
        return self.keys.get(part) or key_of(self.name, part)

    def shape(self, part: str) -> list[int]:
        if part not in self.parts:
            self.refuse(part, "is missing")
        return list(self.tensors[part].shape) if part in self.tensors else self.shards.shape(self.key(part))

    def holds_bytes(self, part: str) -> bool:
        """Whether the part is there, as 8-bit integers or as pairs of FP4 codes."""
        return part in self.parts and self.shards.stored_dtype(self.key(part)) in ("I8", "U8", "F4")

    def refuse(self, part: str, problem: str) -> NoReturn:
        raise ValueError(f"hotgemm: the checkpoint's tensor {self.key(part)} {problem}")

    def take(
        self, part: str, dtypes: Collection[torch.dtype] = (), shape: Sequence[int | None] | None = None
    ) -> Tensor:
        """With no `dtypes`, any will do. None in `shape` stands for any size but 0."""
        if part not in self.parts:
            self.refuse(part, "is missing")
        self.parts.remove(part)
        tensor = self.tensors[part] if part in self.tensors else self.shards.read(self.key(part), self.device)
        if dtypes and tensor.dtype not in dtypes:
            self.refuse(part, f"must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
        if shape is not None and not _fits(tensor.shape, shape):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            self.refuse(part, f"must have shape [{wanted}] by the layer's settings, but has {list(tensor.shape)}")
        return tensor

    def take_scales(
        self, part: str, shape: Sequence[int] | None = None, *, divides: bool = False, bytes_too: bool = False
    ) -> Tensor:
        """Factors in fp32, also where the stored scales are divisors. With `bytes_too`, uint8 is read as E8M0."""
        stored = self.take(part, (*FLOATS, torch.float8_e8m0fnu, *([torch.uint8] if bytes_too else [])), shape)
        scales = (stored.view(torch.float8_e8m0fnu) if stored.dtype is torch.uint8 else stored).float()
        if not scales.isfinite().all():
            self.refuse(part, "holds a NaN or an infinity")
        if divides and not (scales := 1 / scales).isfinite().all():
            self.refuse(part, "holds a zero, by which the layer would divide")
        return scales

    def take_row_scales(self, part: str, n: int, *, divides: bool = False) -> Tensor:
        """`[n, 1]`, from one scale for the tensor or one for each row."""
        scales = self.take_scales(part, divides=divides)
        if scales.shape not in [(), (1,), (1, 1), (n,), (n, 1)]:
            self.refuse(part, f"must hold one scale, or one for each of {n} rows, but has shape {list(scales.shape)}")
        return scales.reshape(-1, 1).expand(n, 1)


def key_of(layer: str, part: str) -> str:
    """A file that holds a single layer may give it no name."""
    return f"{layer}.{part}" if layer else part


def _fits(shape: torch.Size, wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size > 0 if want is None else size == want for size, want in pairs)
