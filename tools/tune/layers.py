"""The layers of experts that the tuner measures."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from hotgemm._quantized.formats import FORMATS

# Experts, top-k, hidden and intermediate size of published models. Some are one shard of several.
MODELS = [
    (32, 4, 2880, 2880),
    (128, 4, 2880, 768),
    (128, 8, 2048, 768),
    (128, 8, 4096, 384),
    (64, 8, 4096, 1536),
    (256, 8, 2048, 512),
    (512, 10, 4096, 256),
    (256, 8, 7168, 256),
    (32, 8, 7168, 2048),
    (128, 8, 2816, 704),
    (128, 6, 2688, 1856),
    (64, 8, 2048, 1024),
    (64, 6, 2048, 1408),
    (32, 8, 1024, 512),
    (16, 2, 4096, 6400),
    (8, 2, 4096, 14336),
]
TOKENS = [1, 1, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]


class Layer(NamedTuple):
    format: str  # bf16, or a quantized format with a bf16 x
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    @staticmethod
    def parse(text: str) -> "Layer":
        name, tokens, sizes = text.split(":")
        return Layer(name, int(tokens), *map(int, sizes.split("x")))

    @property
    def code(self) -> int:
        return FORMATS[self.format].code if self.format in FORMATS else 0

    def __str__(self) -> str:
        return f"{self.format}:{self.tokens}:{'x'.join(map(str, self[2:]))}"


def sample(formats: list[str], seed: int) -> Iterator[Layer]:
    """Without end. Each stack of weights serves several numbers of tokens, since making it takes a while."""
    generator = random.Random(seed)
    while True:
        for sizes in generator.sample(MODELS, len(MODELS)):
            name = generator.choice(formats)
            for tokens in sorted(set(generator.sample(TOKENS, 5))):
                yield Layer(name, tokens, *sizes)
