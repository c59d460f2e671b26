"""The products that the cost model is fitted on, written as `FORMAT:MxNxK`, `:LAYOUT` and `:EPILOGUE`."""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hotgemm._ops import capi
from hotgemm._quantized.formats import FORMATS

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "f32": torch.float32}

# N and K of linear layers, with projections merged as inference engines merge them.
LAYERS = {
    "Llama 3.1 8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Llama 3.1 70B, an eighth": [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)],
    "Llama 3.2 1B": [(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)],
    "Qwen2.5 7B": [(4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)],
    "Qwen3 30B A3B": [(5120, 2048), (2048, 4096), (128, 2048), (1536, 2048), (2048, 768)],
    "Qwen3 32B, a half": [(5120, 5120), (5120, 4096), (25600, 5120), (5120, 12800)],
    "DeepSeek V3": [(256, 7168), (2112, 7168), (576, 7168), (7168, 2048)],
    "Gemma 2 9B": [(3584, 4096), (28672, 3584), (3584, 14336)],
    "Phi 3 mini": [(9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)],
    "Mixtral 8x22B, a quarter": [(2048, 6144), (6144, 1536), (8192, 6144)],
    "Llama 3.1 70B": [(10240, 8192), (8192, 8192), (8192, 28672)],
    "SmolLM2 135M": [(960, 576), (576, 1536), (49152, 576)],
}
TOKENS = [(1, 16), (17, 64), (65, 256), (65, 256), (257, 1200), (257, 1200), (1200, 16384)]
DECODING_TOKENS = [(1, 1), (1, 1), (2, 8), (9, 16), (9, 16), (17, 64)]


class Case(NamedTuple):
    format: str
    m: int
    n: int
    k: int
    layout: str = "nt"  # of a @ b, where t is stored transposed
    epilogue: str = "none"  # or norm, residual, gelu, or swiglu, which comes with a norm

    @classmethod
    def parse(cls, text: str) -> "Case":
        name, sizes, *rest = text.split(":")
        m, n, k = map(int, sizes.split("x"))
        return cls(name, m, n, k, *rest)

    def __str__(self) -> str:
        return f"{self.format}:{self.m}x{self.n}x{self.k}:{self.layout}:{self.epilogue}"

    def operands(self, device: str, copies: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """Random x, and `copies` dense weights."""

        def matrices(count: int, rows: int, k_major: bool) -> torch.Tensor:
            sizes = (rows, self.k) if k_major else (self.k, rows)
            stored = torch.randn(count, *sizes, dtype=DTYPES.get(self.format, torch.float16), device=device)
            return stored if k_major else stored.mT

        return matrices(1, self.m, self.layout[0] == "n")[0], matrices(copies, self.n, self.layout[1] == "t")

    def options(self, plan: str | None = None, constant_weight: bool = False) -> capi.Options:
        return capi.Options(plan=plan, constant_weight=constant_weight, allow_tf32=self.format == "tf32")

    def arguments(self, x: torch.Tensor) -> dict[str, Any]:
        """The epilogue, as `hotgemm.linear` takes it."""
        arguments: dict[str, Any] = {}
        if self.epilogue in ("norm", "swiglu"):
            arguments["rms_norm"] = (x.new_full((self.k,), self.k**-0.5), 1e-5)
        if self.epilogue in ("gelu", "swiglu"):
            arguments["activation"] = self.epilogue
        if self.epilogue == "residual":
            arguments["residual"] = x.new_empty(self.m, self.n).normal_()
        return arguments

    @property
    def quantization(self) -> capi.Quantization:
        if self.format in DTYPES:
            return capi.Quantization()
        format_ = FORMATS[self.format]
        return capi.Quantization(format_.code, 128 if format_.scales.group_sizes else 0)

    def problem(self, x: torch.Tensor, dense: torch.Tensor, **arguments: Any) -> capi.Problem:
        problem = capi.problem(x, dense, **arguments)
        problem.quantization = self.quantization
        return problem


def sample(formats: list[str], seed: int, decoding: bool = False) -> Iterator[Case]:
    """Real layers without end, and as many invented ones. M is drawn most often where plans differ most."""
    chance = random.Random(seed)
    layers = [layer for model in LAYERS.values() for layer in model]

    def size(low: int, high: int) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))))

    while True:
        invented = [(128 * size(2, 256), 128 * size(4, 128)) for _ in layers]
        for n, k in chance.sample(layers + invented, len(layers)):
            m = size(*chance.choice(DECODING_TOKENS if decoding else TOKENS))
            name = chance.choice(formats)
            epilogue = chance.choice(["none"] * 12 + ["norm", "residual", "gelu", "swiglu"])
            layout = "nn" if name not in FORMATS and chance.random() < 0.04 else "nt"
            yield Case(name, min(m, int(2e11 / n / k)), n, k, layout, epilogue)
