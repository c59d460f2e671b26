"""The GEMM workloads of a FlashInfer trace: definitions/**/NAME.json, each with its workloads/**/NAME.jsonl."""

import glob
from pathlib import Path
from typing import Any

from . import files, spelling
from .case import Case


def read_folder(folder: Path) -> tuple[list[Case], list[str]]:
    """The cases of every dense GEMM, and a note for each GEMM that is of another kind."""
    cases, notes = [], []
    for path in sorted(folder.glob("definitions/**/[!.]*.json")):
        definition = files.read_object(path)
        if definition.get("op_type") != "gemm":
            continue
        if _is_dense(definition):
            cases += read_definition(path)
        else:
            notes.append(f"Left out {path.name}: it is not A[M, K] @ B[N, K].T in a dtype that the benchmark has.")
    if not cases:
        raise ValueError(f"{folder / 'definitions'} has no dense GEMM with a workload")
    return cases, notes


def read_definition(path: Path) -> list[Case]:
    definition = files.read_object(path)
    if not _is_dense(definition):
        raise ValueError(f"{path}: expected the definition of A[M, K] @ B[N, K].T in fp16, bf16 or fp32")
    root = next((folder.parent for folder in path.absolute().parents if folder.name == "definitions"), None)
    if root is None:
        raise ValueError(f"{path}: a definition is read in its trace's definitions folder, with workloads beside it")
    try:
        fixed = {name: axis["value"] for name, axis in definition["axes"].items() if "value" in axis}
    except (KeyError, AttributeError, TypeError):
        raise ValueError(f'{path}: expected "axes" with an object for each of M, N and K') from None
    dtype = spelling.dtype(definition["inputs"]["A"]["dtype"])
    listings = root.glob(f"workloads/**/{glob.escape(path.stem)}.jsonl")
    shapes = {shape for listing in listings for shape in _shapes(listing, fixed)}
    return [Case(m, n, k, dtype) for m, n, k in sorted(shapes)]


def _shapes(listing: Path, fixed: dict[str, Any]) -> list[tuple[int, ...]]:
    try:
        workloads = [fixed | record["workload"]["axes"] for record in files.read_objects(listing)]
        return [tuple(files.size(axes[name], f"{listing}: {name}") for name in "MNK") for axes in workloads]
    except (KeyError, TypeError):
        raise ValueError(f'{listing}: expected "workload" with "axes" that give M, N and K on every line') from None


def _is_dense(definition: dict[str, Any]) -> bool:
    try:
        inputs = definition["inputs"]
        dtypes = {spelling.dtype(operand["dtype"]) for operand in inputs.values()}
        shapes = {name: operand["shape"] for name, operand in inputs.items()}
    except (KeyError, AttributeError, TypeError, ValueError):
        return False
    return len(dtypes) == 1 and shapes == {"A": ["M", "K"], "B": ["N", "K"]}
