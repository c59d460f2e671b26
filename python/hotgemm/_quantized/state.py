"""A plain weight as a dict of tensors: the form that is saved, and that every later version reads."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from .._ops.capi import DTYPES as _DTYPE_CODES
from .formats import FORMATS
from .plain import Header, Plain

# A matrix is still written in version 1, which every release reads.
_MATRIX_VERSION, _STACK_VERSION = 1, 2

_DTYPES = {code: dtype for dtype, code in _DTYPE_CODES.items()}


def write(plain: Plain, dtype: torch.dtype) -> dict[str, Tensor]:
    header = plain.header
    version = _STACK_VERSION if header.experts else _MATRIX_VERSION
    numbers = [version, header.traits.code, header.n, header.k, header.group_size, _DTYPE_CODES[dtype], *header.batch]
    return {"header": torch.tensor(numbers, device="cpu"), **plain.arrays()}


def read(state: Mapping[str, Tensor]) -> tuple[Plain, torch.dtype]:
    """Raises ValueError for anything that `write` could not have written."""
    header, dtype = _read_header(state)
    specified = header.arrays()
    if state.keys() != {"header", *specified}:
        raise ValueError(f"the keys for {header.format} must be {['header', *specified]}, but are {list(state)}")
    for name, (array_dtype, shape) in specified.items():
        array = state[name]
        if not isinstance(array, Tensor) or (array.dtype, array.shape) != (array_dtype, shape):
            raise ValueError(f"{name} must be {array_dtype} of shape {list(shape)}, but is {_describe(array)}")
    plain = Plain(header, **{name: state[name].detach() for name in specified}).to(state["codes"].device)
    if not plain.codes.is_meta:
        _check_values(plain)
    return plain, dtype


def _read_header(state: Mapping[str, Tensor]) -> tuple[Header, torch.dtype]:
    tensor = state.get("header")
    if not isinstance(tensor, Tensor) or tensor.dtype is not torch.int64 or tensor.dim() != 1 or tensor.is_meta:
        raise ValueError(f"header must be a vector of torch.int64 that holds values, but is {_describe(tensor)}")
    numbers, formats = tensor.tolist(), {each.code: name for name, each in FORMATS.items()}
    if numbers and numbers[0] > _STACK_VERSION:
        raise ValueError(f"this weight was saved in version {numbers[0]} of the plain form: upgrade hotgemm to read it")
    is_matrix = len(numbers) == 6 and numbers[0] == _MATRIX_VERSION
    is_stack = len(numbers) == 7 and numbers[0] == _STACK_VERSION and numbers[6] > 0
    if not (is_matrix or is_stack) or numbers[1] not in formats or numbers[5] not in _DTYPES:
        fields = "format, N, K, group size, dtype"
        raise ValueError(f"header must be [1, {fields}] or [2, {fields}, E], but is {numbers}")
    header = Header(formats[numbers[1]], numbers[2], numbers[3], numbers[4], "order" in state, *numbers[6:])
    header.check()
    return header, _DTYPES[numbers[5]]


def _check_values(plain: Plain) -> None:
    arrays = plain.arrays()
    plain.header.traits.check_values(arrays)
    order, k = arrays.get("order"), plain.header.k
    if order is not None and (order.sort().values != torch.arange(k, device=order.device)).any():
        raise ValueError(f"order must hold each column from 0 to {k - 1} once")


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)} on {value.device}"
    return "missing" if value is None else type(value).__name__
