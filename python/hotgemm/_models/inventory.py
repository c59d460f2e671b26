"""Where a model's bytes are, for the report and for warnings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from . import experts
from .stored import Storing

# The report omits a matrix that is below both this size and this share of its model.
_SMALL_BYTES = 2**20
_SMALL_SHARE = 0.001


class Item(NamedTuple):
    """A Parameter, or all quantized weights of a module."""

    name: str
    module: nn.Module
    parameter: nn.Parameter | None
    nbytes: int

    @property
    def is_matrix(self) -> bool:
        return self.parameter is None or (self.parameter.dim() > 1 and not self.name.endswith("bias"))

    @property
    def is_table(self) -> bool:
        return isinstance(self.module, (nn.Embedding, nn.EmbeddingBag))


def items(model: nn.Module) -> Iterator[Item]:
    """A tied weight comes once for each module that has it."""
    for name, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            yield Item(f"{name}.{key}".removeprefix("."), module, parameter, _nbytes(parameter))
        if isinstance(module, Storing):
            yield Item(name, module, None, sum(map(_nbytes, module._bytes().values())))


def total(some: list[Item]) -> int:
    return sum({id(each.module if each.parameter is None else each.parameter): each.nbytes for each in some}.values())


def is_large(item: Item, all_bytes: int) -> bool:
    return item.is_matrix and item.nbytes >= min(_SMALL_BYTES, _SMALL_SHARE * all_bytes)


def why_left(item: Item) -> str:
    """For a matrix in a module that is neither a linear layer nor experts."""
    kind = type(item.module).__name__
    if item.is_table:
        return "a table that is looked up, not multiplied"
    if "router" in kind.lower():
        return "a router that transformers runs"
    if "expert" in kind.lower() and not experts.is_experts(item.module):
        return f"{kind} is outside transformers' experts interface"
    return f"{kind} is no linear layer"


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
