"""From the command line's words to the cases to measure."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from .. import _json_files
from .._quantized.formats import Format
from . import meta_model, models, spelling, traces
from .case import DTYPES, Case
from .experts_case import ExpertsCase

DEFAULT_M = (1, 4, 16, 64, 128, 256, 1024, 4096)

Found = tuple[Sequence[Case | ExpertsCase], list[str]]  # cases, and notes on what was left out

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt")


def gather(
    sources: Sequence[str],
    ms: Sequence[int],
    dtypes: Sequence[str],
    layouts: Sequence[str],
    formats: Sequence[Format | None] = (),
    experts: Sequence[str] = (),
    routings: Sequence[str] = (),
) -> Found:
    """Any `ms`, `dtypes` or `layouts` replace those of the sources."""
    found = [] if sources or experts else _model(models.products(models.LLAMA_3_1_8B))
    notes: list[str] = []
    for is_shape, words in itertools.groupby(sources, key=spelling.is_shape):
        if is_shape:  # the shell cuts `4096 x 14336` into three words
            found += [case for shape in spelling.shapes(" ".join(words)) for case in _shape(shape)]
            continue
        for word in words:
            cases, left_out = _source(word)
            found += cases
            notes += left_out
    found += [ExpertsCase(m, *sizes) for sizes in spelling.expert_layers(experts) for m in DEFAULT_M]
    has_experts = any(isinstance(case, ExpertsCase) for case in found)
    if routings and not has_experts:
        raise ValueError("--routing goes with --experts, or with a model that has experts")

    def varied(case: Case | ExpertsCase, dtype: str, layout: str) -> Iterator[Case | ExpertsCase]:
        if isinstance(case, Case):
            yield replace(case, dtype=dtype, layout=layout or case.layout)
        elif experts or DTYPES[dtype].itemsize == 2:  # those that were asked for by name are refused instead
            yield from (replace(case, dtype=dtype, routing=routing) for routing in routings or [case.routing])
        elif (note := f"Left out the experts in {dtype}: they take fp16 or bf16.") not in notes:
            notes.append(note)

    every = (
        replace(each, m=m, format=weight_format)
        for weight_format, dtype, layout, case in itertools.product(
            formats or [None], dtypes or [""], layouts or [""], found
        )
        for each in varied(case, dtype or case.dtype, layout)
        for m in ms or [case.m]
    )
    return list(dict.fromkeys(every)), notes


def _shape(sides: tuple[int, ...], layer: str = "") -> list[Case]:
    *given_m, n, k = sides
    return [Case(m, n, k, layer=layer) for m in given_m or DEFAULT_M]


def _model(products: models.Products) -> list[Case | ExpertsCase]:
    linear = [case for layer, shape in products.linear for case in _shape(shape, layer)]
    return [*linear, *(ExpertsCase(m, *each) for each in products.experts for m in DEFAULT_M)]


def _source(word: str) -> Found:
    if (path := Path(word).expanduser()).exists():
        return _path(path)
    mistake = f"{path} is neither a shape such as 4096x14336 nor an existing file or folder"
    name = word.strip().removeprefix("https://huggingface.co/").removesuffix("/")
    is_a_file = name.lower().endswith((".json", ".jsonl", *_WEIGHT_SUFFIXES))
    if is_a_file or not _HUB_NAME.fullmatch(name):
        raise ValueError(mistake)
    try:
        from huggingface_hub import hf_hub_download

        config = hf_hub_download(name, "config.json")
    except Exception as error:  # an ImportError, or one of the hub's and its HTTP client's many classes
        reason = " ".join(str(error).split())
        raise ValueError(f"{mistake}, and its config.json cannot be had from the Hugging Face hub: {reason}") from None
    return _path(Path(config))


def _path(path: Path) -> Found:
    if trace := traces.root_of(path):
        return traces.read(trace, None if path.is_dir() else path.stem)
    if path.is_dir():
        if not (path / "config.json").exists():
            raise ValueError(f"{path} has neither a model's config.json nor a trace's definitions folder")
        path /= "config.json"
    if path.suffix in _WEIGHT_SUFFIXES:
        raise ValueError(f"{path} holds weights; give the model's config.json")
    config = _json_files.read_object(path)
    if "axes" in config:
        raise ValueError(f"{path}: a definition is read in its trace's definitions folder, with workloads beside that")
    try:
        products = meta_model.products(config)
        return _model(products), products.notes
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
