"""From the command line's words to the cases to measure."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import _json_files
from .._quantized.formats import Format
from . import models, spelling, traces
from .case import Case

DEFAULT_M = (1, 4, 16, 64, 128, 256, 1024, 4096)


def gather(
    sources: Sequence[str],
    ms: Sequence[int],
    dtypes: Sequence[str],
    layouts: Sequence[str],
    formats: Sequence[Format | None] = (),
) -> tuple[list[Case], list[str]]:
    """The cases, and notes on what was left out. Any `ms`, `dtypes` or `layouts` replace those of the sources."""
    found = [] if sources else _model(models.LLAMA_3_1_8B)
    notes: list[str] = []
    for is_shape, words in itertools.groupby(sources, key=spelling.is_shape):
        if is_shape:  # the shell cuts `4096 x 14336` into three words
            found += [case for shape in spelling.shapes(" ".join(words)) for case in _shape(shape)]
            continue
        for word in words:
            cases, left_out = _path(Path(word).expanduser())
            found += cases
            notes += left_out
    varied = (
        replace(case, m=m, dtype=dtype or case.dtype, layout=layout or case.layout, format=weight_format)
        for weight_format, dtype, layout, case in itertools.product(
            formats or [None], dtypes or [""], layouts or [""], found
        )
        for m in ms or [case.m]
    )
    return list(dict.fromkeys(varied)), notes


def _shape(sides: tuple[int, ...], layer: str = "") -> list[Case]:
    *given_m, n, k = sides
    return [Case(m, n, k, layer=layer) for m in given_m or DEFAULT_M]


def _model(config: Mapping[str, Any]) -> list[Case]:
    return [case for layer, shape in models.weight_shapes(config).items() for case in _shape(shape, layer)]


def _path(path: Path) -> tuple[list[Case], list[str]]:
    if not path.exists():
        raise ValueError(f"{path} is neither a shape such as 4096x14336 nor an existing file or folder")
    if trace := traces.root_of(path):
        return traces.read(trace, None if path.is_dir() else path.stem)
    if path.is_dir():
        if not (path / "config.json").exists():
            raise ValueError(f"{path} has neither a model's config.json nor a trace's definitions folder")
        path /= "config.json"
    if path.suffix in (".safetensors", ".bin", ".gguf", ".pt"):
        raise ValueError(f"{path} holds weights; give the model's config.json")
    config = _json_files.read_object(path)
    if "axes" in config:
        raise ValueError(f"{path}: a definition is read in its trace's definitions folder, with workloads beside that")
    try:
        return _model(config), []
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
