"""The JSON object that FlashInfer-Bench calls a Solution."""

from typing import Any

from ..._ops import capi
from . import sources
from .definition import Definition

_WRAPPER = """\
import hotgemm


def run(A, B):
    return hotgemm.linear(A, B)
"""


def cuda(definition: Definition, author: str, unproven: bool = False) -> dict[str, Any]:
    spec = {"language": "cuda", "entry_point": sources.ENTRY_POINT, "binding": "torch", "dependencies": []}
    advice = "Build it with TORCH_CUDA_ARCH_LIST=9.0a on Hopper. Any other target leaves most products to cuBLAS."
    if unproven:
        advice += " With 10.0a, a B200 takes up to 256 tokens on tcgen05 kernels that their authors have not run."
    return _record(definition, author, spec, sources.cuda(definition, unproven), advice)


def python(definition: Definition, author: str) -> dict[str, Any]:
    spec = {"language": "python", "entry_point": "main.py::run", "dependencies": ["hotgemm"]}
    return _record(definition, author, spec, {"main.py": _WRAPPER}, "It calls the installed package.")


def _record(
    definition: Definition, author: str, spec: dict[str, Any], files: dict[str, str], advice: str
) -> dict[str, Any]:
    return {
        "name": f"hotgemm_{spec['language']}_{definition.name}",
        "definition": definition.name,
        "author": author,
        "description": f"hotgemm {capi.build_info()['version']} for N = {definition.n}, K = {definition.k}. {advice}",
        "spec": spec
        | {"target_hardware": ["NVIDIA H100", "NVIDIA H200", "NVIDIA B200"], "destination_passing_style": False},
        "sources": [{"path": path, "content": content} for path, content in files.items()],
    }
