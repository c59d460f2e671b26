"""The GEMM workloads of a FlashInfer trace: definitions/**/NAME.json, each with its workloads/**/NAME.jsonl."""

from pathlib import Path
from typing import Any

from .. import _json_files
from . import spelling
from .case import Case


def root_of(path: Path) -> Path | None:
    """The trace that this path is, or whose definitions or workloads it belongs to."""
    if (path / "definitions").is_dir():
        return path
    path = path.absolute()
    parts = (part for part in (path, *path.parents) if part.name in ("definitions", "workloads"))
    return next((part.parent for part in parts if (part.parent / "definitions").is_dir()), None)


def read(root: Path, name: str | None = None) -> tuple[list[Case], list[str]]:
    """The cases of every dense GEMM, or of the one with this name, and a note for each GEMM that gives none."""
    cases, notes = [], []
    for path in _files(root / "definitions", ".json", name):
        definition = _json_files.read_object(path)
        if definition.get("op_type") != "gemm":
            continue
        if not is_dense(definition):
            notes.append(f"Left out {path.name}: it is not A[M, K] @ B[N, K].T in fp16, bf16 or fp32.")
        elif found := _cases(path, definition, _files(root / "workloads", ".jsonl", path.stem)):
            cases += found
        else:
            notes.append(f"Left out {path.name}: there is no workload in a workloads/{path.stem}.jsonl.")
    if not cases:
        raise ValueError(" ".join([f"{root} has no dense GEMM{f' named {name}' if name else ''} to measure.", *notes]))
    return cases, notes


def _files(folder: Path, suffix: str, name: str | None) -> list[Path]:
    visible = folder.glob("**/[!.]*")  # archives made on macOS have a hidden binary file beside each real one
    return sorted(path for path in visible if path.suffix.lower() == suffix and name in (None, path.stem))


def _cases(path: Path, definition: dict[str, Any], listings: list[Path]) -> list[Case]:
    try:
        fixed = {name: axis["value"] for name, axis in definition["axes"].items() if "value" in axis}
    except (KeyError, AttributeError, TypeError):
        raise ValueError(f'{path}: expected "axes" with an object for each of M, N and K') from None
    dtype = spelling.dtype(definition["inputs"]["A"]["dtype"])
    shapes = {shape for listing in listings for shape in _shapes(listing, fixed)}
    return [Case(m, n, k, dtype) for m, n, k in sorted(shapes)]


def _shapes(listing: Path, fixed: dict[str, Any]) -> list[tuple[int, ...]]:
    try:
        workloads = [fixed | record["workload"]["axes"] for record in _json_files.read_objects(listing)]
        return [tuple(spelling.stored_size(axes[name], f"{listing}: {name}") for name in "MNK") for axes in workloads]
    except (KeyError, TypeError):
        raise ValueError(f'{listing}: expected "workload" with "axes" that give M, N and K on every line') from None


def is_dense(definition: dict[str, Any]) -> bool:
    try:
        inputs = definition["inputs"]
        dtypes = {spelling.dtype(operand["dtype"]) for operand in inputs.values()}
        shapes = {name: operand["shape"] for name, operand in inputs.items()}
    except (KeyError, AttributeError, TypeError, ValueError):
        return False
    return len(dtypes) == 1 and shapes == {"A": ["M", "K"], "B": ["N", "K"]}
