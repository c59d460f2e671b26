"""One layer of experts to measure or explain, and its routings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from .._quantized.formats import FORMATS, Format
from .case import DTYPES

ROUTINGS = ("uniform", "skewed")


@dataclass(frozen=True)
class ExpertsCase:
    """`m` tokens that choose `top_k` experts each: at random if uniform, and all the same ones if skewed."""

    m: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True
    dtype: str = "fp16"
    routing: str = "uniform"
    format: Format | None = None  # of quantized weights

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"a token cannot choose {self.top_k} of {self.experts} experts")
        if DTYPES[self.dtype].itemsize != 2:
            raise ValueError(f"experts take fp16 or bf16, not {self.dtype}")

    def __str__(self) -> str:
        return f"{self.label}, M = {self.m}, {self.kind}"

    @property
    def label(self) -> str:
        return f"{self.experts}x{self.top_k}x{self.hidden}x{self.intermediate}{'' if self.gated else ' ungated'}"

    @property
    def kind(self) -> str:
        return f"{self.dtype} {self.format or 'dense'} experts, {self.routing}"

    @property
    def activation(self) -> Literal["swiglu", "relu2"]:
        return "swiglu" if self.gated else "relu2"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.top_k * self._expert_size

    @property
    def weight_bytes(self) -> int:
        """Of the experts that one call reads, without their scales."""
        bits = FORMATS[self.format].encoding.bits if self.format else 16
        return self.chosen * self._expert_size * bits // 8

    @property
    def bytes_moved(self) -> int:
        """The least traffic possible: the chosen experts, x and the result, once each."""
        return self.weight_bytes + 4 * self.m * self.hidden

    @property
    def chosen(self) -> int:
        """How many experts get a token."""
        return int(self._ids.max()) + 1

    def routings(self) -> Tensor:
        """`[turns, m, top_k]` ids. All turns have the same loads, and no two share an expert."""
        turns = self.experts // self.chosen
        names = torch.randperm(self.experts, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
        return names[: turns * self.chosen].view(turns, self.chosen)[:, self._ids]

    def operands(self, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Random `x`, `gate_up`, `down` and routing weights, at scales that keep every value near 1."""

        def normal(*shape: int, std: float) -> Tensor:
            empty = torch.empty(shape, dtype=DTYPES[self.dtype], device=device)
            return empty if device == "meta" else empty.normal_(std=std)

        return (
            normal(self.m, self.hidden, std=1),
            normal(self.experts, (1 + self.gated) * self.intermediate, self.hidden, std=self.hidden**-0.5),
            normal(self.experts, self.hidden, self.intermediate, std=self.intermediate**-0.5),
            normal(self.m, self.top_k, std=self.top_k**-0.5).abs_().float(),
        )

    @property
    def _expert_size(self) -> int:
        return (2 + self.gated) * self.hidden * self.intermediate

    @cached_property
    def _ids(self) -> Tensor:
        """One routing, with the chosen experts numbered from 0."""
        if self.routing == "skewed":
            return torch.arange(self.top_k).expand(self.m, -1)
        scores = torch.rand(self.m, self.experts, generator=torch.Generator().manual_seed(0))
        ids: Tensor = scores.topk(self.top_k).indices.unique(return_inverse=True)[1]
        return ids
