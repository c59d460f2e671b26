"""A FlashInfer-Bench definition of a dense GEMM."""

from pathlib import Path
from typing import NamedTuple

import torch

from ... import _json_files
from ..._bench import spelling, traces

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


class Definition(NamedTuple):
    """A[M, K] @ B[N, K].T, for any M."""

    name: str
    n: int
    k: int
    dtype: torch.dtype


def read(path: Path) -> Definition:
    record = _json_files.read_object(path)
    if record.get("op_type") != "gemm":
        raise ValueError(f'{path}: expected a definition whose "op_type" is "gemm", got {record.get("op_type")!r}')
    if not isinstance(name := record.get("name"), str) or not name:
        raise ValueError(f'{path}: the definition has no "name"')
    try:
        dtype = record["inputs"]["A"]["dtype"]
        outputs = [(output["shape"], output["dtype"]) for output in record["outputs"].values()]
        plain = traces.is_dense(record) and list(record["inputs"]) == ["A", "B"] and outputs == [(["M", "N"], dtype)]
    except (KeyError, AttributeError, TypeError):
        plain = False
    if not plain or dtype not in _DTYPES:
        raise ValueError(f"{path}: expected C[M, N] = A[M, K] @ B[N, K].T, all in one of {', '.join(_DTYPES)}")
    try:
        n, k = (spelling.stored_size(record["axes"][axis]["value"], f"{path}: {axis}") for axis in "NK")
    except (KeyError, TypeError):
        raise ValueError(f'{path}: expected "axes" in which N and K each have a "value"') from None
    return Definition(name, n, k, _DTYPES[dtype])
