"""Joins and splits plain weights, exactly. Each function raises ValueError if no one weight can hold its result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .fields import split_fields
from .plain import Header, Plain


def concatenate(parts: Sequence[Plain]) -> Plain:
    """The rows of all the parts. For stacks, of each expert."""
    first, rows = parts[0].header, parts[0].header.group[0]
    if len({(replace(each.header, n=0), each.codes.device) for each in parts}) > 1:
        raise ValueError(f"hotgemm: weights must differ only in N to merge, column order included, but are {parts}")
    if any(each.header.n % rows for each in parts[:-1]):
        raise ValueError(f"hotgemm: {first.format} weights merge only in whole blocks of {rows} rows, but are {parts}")
    arrays = parts[0].arrays()
    if first.reordered and not all(torch.equal(each.arrays()["order"], arrays["order"]) for each in parts):
        raise ValueError("hotgemm: weights must have the same column order to merge, but these differ")
    for name in arrays.keys() - {"order"}:
        arrays[name] = torch.cat([each.arrays()[name] for each in parts], -2)
    return Plain(replace(first, n=arrays["codes"].shape[-2]), **arrays)


def select_rows(plain: Plain, rows: Tensor) -> Plain:
    header, arrays = replace(plain.header, n=len(rows)), plain.arrays()
    size = header.group[0]
    blocks = rows[::size] // size
    if not torch.equal(rows // size, blocks.repeat_interleave(size)[: len(rows)]):
        raise ValueError(f"hotgemm: {header.format} weights split only in whole blocks of {size} rows")
    for name in arrays.keys() - {"order"}:
        arrays[name] = arrays[name][..., rows if name == "codes" else blocks, :]
    return Plain(header, **arrays)


def alike(matrices: Sequence[Plain]) -> list[Plain]:
    """The same values under one header, where matrices with zero points differ in bits, groups or having an order."""
    headers = {each.header for each in matrices}
    if len(headers) == 1 or not all(each.traits.scales.group_sizes for each in headers):
        return list(matrices)
    name = max(headers, key=lambda each: each.bits).format
    size = min((each.group_size for each in headers if each.group_size), default=0)
    reordered = any(each.reordered for each in headers)
    return [_widened(each, Header(name, each.header.n, each.header.k, size, reordered)) for each in matrices]


def _widened(plain: Plain, header: Header) -> Plain:
    arrays, size = plain.arrays(), header.group[1]
    if header.bits != plain.header.bits:
        arrays["codes"] = split_fields(plain.codes, plain.header.bits)[:, : header.k]
    groups = torch.arange(0, header.k, size, device=plain.codes.device) // plain.header.group[1]
    arrays |= {name: arrays[name][:, groups] for name in ("scales", "zero_points")}
    arrays.setdefault("order", torch.arange(header.k, dtype=torch.int32, device=plain.codes.device))
    return Plain(header, **arrays)


def stack(matrices: Iterable[Plain], count: int) -> Plain:
    """Takes the `count` matrices one at a time, so that they need not all be in memory beside the stack."""
    result = None
    for expert, matrix in enumerate(matrices):
        header = replace(matrix.header, experts=count)
        if result is None:
            result = Plain.empty(header, matrix.codes.device)
        if matrix.header.experts or (header, matrix.codes.device) != (result.header, result.codes.device):
            raise ValueError(f"hotgemm: experts must be matrices of one kind to stack, but are {result[0]}, {matrix}")
        result[expert] = matrix
    if result is None:
        raise ValueError("hotgemm: a stack must have an expert at least")
    return result
