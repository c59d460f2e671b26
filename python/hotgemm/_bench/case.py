"""One product to measure or explain."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._quantized.formats import FORMATS, Format

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "fp32": torch.float32}
LAYOUTS = ("nt", "nn", "tn", "tt")


@dataclass(frozen=True)
class Case:
    """`a[m, k] @ b[k, n]`. The layout has a letter for each: n if it is row-major, t if it is stored transposed."""

    m: int
    n: int
    k: int
    dtype: str = "fp16"
    layout: str = "nt"
    layer: str = ""
    format: Format | None = None  # of a quantized weight

    def __post_init__(self) -> None:
        if self.format and (DTYPES[self.dtype].itemsize != 2 or self.layout != "nt"):
            raise ValueError(f"{self.format} takes fp16 or bf16 in the layout nt, not {self.dtype} {self.layout}")

    def __str__(self) -> str:
        return f"{self.n}x{self.k}, M = {self.m}, {self.kind}"

    @property
    def label(self) -> str:
        return f"{self.layer} {self.n}x{self.k}".strip()

    @property
    def kind(self) -> str:
        return f"{self.dtype} {self.format or self.layout}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """The least traffic possible: each operand and the result once."""
        itemsize = DTYPES[self.dtype].itemsize
        weight_bits = FORMATS[self.format].encoding.bits if self.format else 8 * itemsize
        return self.m * (self.k + self.n) * itemsize + self.n * self.k * weight_bits // 8

    def operands(self, device: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Random `x[m, k]` and `weight[n, k]`, which is `b.T`. Zeros would draw less power and so run faster."""

        def matrix(rows: int, columns: int, letter: str) -> torch.Tensor:
            if letter == "t":
                return matrix(columns, rows, "n").T
            make = torch.empty if device == "meta" else torch.randn  # a meta randn imports half of torch.compile
            return make(rows, columns, dtype=DTYPES[self.dtype], device=device)

        return matrix(self.m, self.k, self.layout[0]), matrix(self.k, self.n, self.layout[1]).T

    @contextlib.contextmanager
    def precision(self) -> Iterator[None]:
        """Lets hotgemm and PyTorch round to TF32 only if this case says so."""
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high" if self.dtype == "tf32" else "highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)
