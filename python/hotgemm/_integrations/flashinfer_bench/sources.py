"""The source files of a CUDA solution: the library's own, and a few that instantiate its kernels."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from ..._ops import libraries
from . import selection
from .definition import Definition

ENTRY_POINT = "solution/binding.cpp::run"

_HOST_FOLDERS = ("families", "plan", "launch", "solution")
_COMPILED = (".cpp", ".cu")
_KERNELS_IN_A_FILE = 4  # files compile in parallel, but each one first costs as much as a kernel or two
# FlashInfer-Bench counts the host's time, and passes the host compiler no -O.
_OPTIMIZE = '#pragma GCC optimize("O2,inline")\n'
_INCLUDE = re.compile(r'^#include (?:"(.+)"|<(hotgemm/.+)>)', re.MULTILINE)


def cuda(definition: Definition, unproven: bool = False) -> dict[str, str]:
    """Contents by path. FlashInfer-Bench compiles every .cpp and .cu file, with the top folder on the include path."""
    root = libraries.find("source")
    library = (path for folder in _HOST_FOLDERS for path in sorted((root / folder).iterdir()))
    files = {path.relative_to(root).as_posix(): _read(path) for path in library if path.suffix in _COMPILED}
    files |= {path: _OPTIMIZE + text for path, text in files.items() if path.endswith(".cpp")}
    files["solution/definition.h"] = _filled_in(_read(root / "solution/definition.h"), definition)
    files |= _instances(definition, root, unproven)
    _add_headers(files, root)
    return _in_own_namespace(files)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _filled_in(header: str, definition: Definition) -> str:
    dtype = {"torch.float16": "F16", "torch.bfloat16": "BF16", "torch.float32": "F32"}[str(definition.dtype)]
    for name, value in {"kN": definition.n, "kK": definition.k, "kDtype": f"HOTGEMM_{dtype}"}.items():
        header = re.sub(rf"(?<= {name} = )\w+", str(value), header)
    return header


def _instances(definition: Definition, root: Path, unproven: bool) -> Iterator[tuple[str, str]]:
    plans = selection.plans(definition, unproven)
    families: dict[str, dict[str, str]] = {}
    for kernel in sorted({plan["kernel"] for plan in plans}):
        family, operand_format, numbers = kernel.split("_")
        sizes = [] if family == "tcgen05" else numbers.split("x")
        families.setdefault(family, {})[kernel] = ", ".join([operand_format.capitalize(), *sizes])
    if any(plan["packs"] for plan in plans):
        families["relayout"] = {"relayout": "F32" if definition.dtype.itemsize == 4 else "F16"}

    for family, kernels in families.items():
        header = next(root.glob(f"kernels/*/{family}.cuh")).relative_to(root).as_posix()
        lines = [f'const Shipped {name}_entry("{name}", &{family}<{given}>);\n' for name, given in kernels.items()]
        parts = -(-len(set(kernels.values())) // _KERNELS_IN_A_FILE)
        for part in range(parts):
            yield (
                f"solution/{family}_{part}.cu",
                f'#include "{header}"\n#include "solution/shipped.h"\n\n'
                f"namespace hotgemm {{\n\n{''.join(lines[part::parts])}\n}}  // namespace hotgemm\n",
            )


def _add_headers(files: dict[str, str], root: Path) -> None:
    unread = list(files.values())
    while unread:
        for header in map("".join, _INCLUDE.findall(unread.pop())):
            if header not in files:
                files[header] = _read(root / header)
                unread.append(files[header])


def _in_own_namespace(files: dict[str, str]) -> dict[str, str]:
    """The loader merges inline variables across modules, and a process may hold solutions of several versions."""
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:8]
    renaming = f"#define hotgemm hotgemm_{digest}\n"
    return {path: renaming + text if path.endswith(_COMPILED) else text for path, text in files.items()}
