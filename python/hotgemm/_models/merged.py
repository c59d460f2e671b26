"""Projections of one input as one weight, without a second copy."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._quantized.weight import QuantizedWeight, concatenate
from . import devices, writes
from .layers import HotgemmLinear, Projection, QuantizedLinear


class Merged:
    """Making one moves the projections' Parameters into one buffer, or raises ValueError if they differ in kind.

    It is no Module, so `state_dict` and optimizers see only the original Parameters.
    """

    weight: Tensor | QuantizedWeight

    def __init__(self, projections: Sequence[Projection]) -> None:
        quantized = [each for each in projections if isinstance(each, QuantizedLinear)]
        dense = [each.weight for each in projections if not isinstance(each, QuantizedLinear)]
        biases = [each.bias for each in projections if each.bias is not None]
        if (quantized and dense) or len(biases) not in (0, len(projections)):
            raise ValueError("only some of the projections to merge are quantized, or have a bias")
        if any(map(is_view, dense + biases)):
            raise ValueError("a projection lies in a larger buffer, which another library may be using")
        with torch.inference_mode(False), torch.no_grad():  # the Parameters must stay fit for training
            self.weight = _share(quantized) if quantized else _join(dense)
            self.bias = _join(biases) if biases else None
        self.widths = [each.out_features for each in projections]
        self.projections = list(projections)
        self._parts = _parts(projections)
        self._addresses = _addresses(self._parts)
        self._has_parameters = bool(dense or biases)
        devices.finish_writes(self.weight.device)
        for projection in projections:
            if isinstance(projection, HotgemmLinear):
                projection.settle()

    def stands_for(self, projections: Sequence[Projection]) -> bool:
        parts = _parts(projections)
        for part, known in zip([*parts, *projections], [*self._parts, *self.projections], strict=True):
            if part is not known:
                return False
        if not torch.compiler.is_compiling():
            return _addresses(parts) == self._addresses  # only an address shows an assignment to `.data`
        return not (self._has_parameters and _is_exporting())  # a program can hold only the model's own Parameters

    def is_abandoned(self) -> bool:
        """Whether the projections have other weights for good, and not only for the length of a `functional_call`."""
        if any(map(writes.is_under_fsdp, self.projections)):
            return True
        parts = _parts(self.projections)
        is_lent = any(isinstance(each, Tensor) and not isinstance(each, nn.Parameter) for each in parts)
        return not is_lent and not self.stands_for(self.projections)

    def operands(self) -> tuple[Tensor | QuantizedWeight, Tensor | None]:
        return self.weight, self.bias

    def is_constant(self) -> bool:
        return all([each.is_constant() for each in self.projections])  # noqa: C419  (each must see its write)


def is_view(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.untyped_storage().nbytes() > parameter.nbytes


def is_slice(parameter: Tensor) -> bool:
    """Whether its storage is a slice of another, as `_join` makes it. Such a storage cannot be resized."""
    return type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable()


def give_own_memory(projection: nn.Module, lacks_it: Callable[[Tensor], bool]) -> None:
    with torch.inference_mode(False):
        for parameter in filter(lacks_it, projection.parameters(recurse=False)):
            parameter.data = parameter.data.clone()
            devices.finish_writes(parameter.device)
    if isinstance(projection, HotgemmLinear):
        projection.settle()


def separate(projection: nn.Module) -> None:
    """Undoes any merge."""
    give_own_memory(projection, is_slice)
    if isinstance(projection, QuantizedLinear):
        with torch.inference_mode(False):
            projection.hold(projection.weight)


def _join(parameters: Sequence[Tensor]) -> Tensor:
    if len({(type(each), each.dtype, each.device, each.shape[1:]) for each in parameters}) > 1:
        raise ValueError("the projections to merge differ in dtype, device or number of inputs")
    joined = torch.cat([each.detach() for each in parameters]).contiguous()
    # Each gets a storage of its own, which keeps the whole alive. Savers take views of one storage for tied weights.
    start = 0
    for parameter in parameters:
        storage = joined.untyped_storage()[start : start + parameter.nbytes]
        parameter.data = joined.new_empty(0).set_(storage).view(parameter.shape).detach()
        start += parameter.nbytes
    return nn.Parameter(joined, requires_grad=False)  # compiled CUDA graphs would copy any other tensor at each call


def _share(projections: Sequence[QuantizedLinear]) -> QuantizedWeight:
    *first_rows, rows = itertools.accumulate((each.out_features for each in projections), initial=0)
    placed = list(zip(projections, first_rows, strict=True))
    stored = projections[0].stored
    if stored.shape[0] == rows and all(each.stored is stored and each.first_row == row for each, row in placed):
        return stored
    try:
        stored = concatenate([each.weight for each in projections])
    except ValueError:
        raise ValueError("the projections to merge differ in format, in g_idx or in their blocks of scales") from None
    for projection, row in placed:
        projection.hold(stored, row)
    return stored


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Dynamo must call it: when PyTorch 2.11 traces is_exporting(), it is true for torch.compile too.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _parts(projections: Sequence[Projection]) -> list[Any]:
    weights = [each.stored if isinstance(each, QuantizedLinear) else each.weight for each in projections]
    return [*weights, *(each.bias for each in projections)]


def _addresses(parts: Sequence[object]) -> list[int]:
    return [part.data_ptr() for part in parts if isinstance(part, Tensor)]
